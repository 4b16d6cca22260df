"""Helpers that run simulated conversations through the CLI."""

import json
import os
from pathlib import Path

from eval_pipeline.model.events import AssistantMessage, UserMessage
from eval_pipeline.store import Store

SIMULATOR = "--simulator", "openai/gpt-4o-mini"
GOAL = "Cancel order 7"


def write_cases(*cases):
    Path("cases.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))
    return "cases.jsonl"


def is_simulator_request(request):
    return "messages" in request.body and "The person's goal" in request.query


def serve_user(server, *messages, agent=lambda request: f"Heard {request.query}"):
    """Make `server` a user who sends `messages` in order, and an agent for other requests."""
    os.environ.update(OPENAI_API_KEY="sk-simulator-key-1234", OPENAI_BASE_URL=server.url)

    def handle_request(request):
        if not is_simulator_request(request):
            return agent(request)
        return messages[min(request.query.count("</person-"), len(messages) - 1)]

    server.handler = handle_request


def list_prompts(server):
    return [request.query for request in server.requests if is_simulator_request(request)]


def load_transcripts():
    chunks = Store().find("last").iter_chunks()
    return [transcript for chunk in chunks for transcript in chunk.work_log.iter_transcripts()]


def list_texts(transcript):
    events = transcript.replies[0].events
    return [event.text for event in events if isinstance(event, UserMessage | AssistantMessage)]
