"""Run one conversation with an agent through the real engine."""

import asyncio

from eval_pipeline.engine.pipeline import run_evaluation
from eval_pipeline.engine.selection import open_records
from eval_pipeline.model import Case, Check, Suite, Turn
from eval_pipeline.store import Store

ANSWERED = (Check("assert:answered"),)


def start_evaluation(agent, *turns):
    """Return the record of a new one-conversation evaluation. A str turn is its query."""
    turns = [Turn(f"t{n}", t, ANSWERED) if isinstance(t, str) else t for n, t in enumerate(turns)]
    suite = Suite("suite", (Case("case", tuple(turns)),), (agent,))
    [record] = open_records(Store("store"), [suite], "api")
    return record


def run_conversation(agent, *turns):
    record = start_evaluation(agent, *turns)
    asyncio.run(run_evaluation(record))
    [transcript] = record.get_chunk(0).work_log.iter_transcripts()
    return transcript
