"""A stub agent, judge and embedding service for benchmarks. Loopback only.

    python -m benchmarks.stub --port 8900 --agent-ms 200 --judge-ms 300

Replies are a pure function of the request, so repeated runs get the same scores.
`GET /stats` reports the traffic seen since start-up or the last `POST /reset`.
"""

import argparse
import asyncio
import hashlib
import json
import random
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web

Json = dict[str, Any]

PASS_RATE = 0.8
SLOW_TAIL_FACTOR = 10
EMBEDDING_SIZE = 64
FACTS = [
    "Check the rollout status before changing anything else.",
    "The controller recreates pods whenever their template changes.",
    "Recent events usually name the resource that is failing.",
    "A quota on the namespace can keep new pods from being scheduled.",
    "Readiness probes decide when a pod starts to receive traffic.",
    "Apply the manifest again once the configuration is corrected.",
]
SCHEMA_START = re.compile(r'\{\s*"(?:\$defs|\$schema|properties|description|title|type)"')


def make_rng(text: str) -> random.Random:
    return random.Random(hashlib.blake2b(text.encode(), digest_size=8).digest())


def count_tokens(text: str) -> int:
    return max(1, len(text) // 4)


def make_agent_answer(query: str) -> str:
    return f"About your question, {query} " + " ".join(make_rng(query).sample(FACTS, 4))


def generate_instance(schema: Json, root: Json, rng: random.Random) -> Any:
    """Build a value that satisfies `schema`, leaning towards favourable verdicts."""
    if "$ref" in schema:
        _, section, name = schema["$ref"].split("/")
        return generate_instance(root[section][name], root, rng)
    if options := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return generate_instance(options[0], root, rng)
    if "const" in schema:
        return schema["const"]
    is_negated = schema.get("title", "").lower().startswith("non")  # e.g. "Noncommittal"
    favourable = (rng.random() < PASS_RATE) != is_negated
    if "enum" in schema:
        return schema["enum"][0] if favourable else rng.choice(schema["enum"])
    kind = schema.get("type", "object")
    low, high = schema.get("minimum", 0), schema.get("maximum", 1)
    match kind[0] if isinstance(kind, list) else kind:
        case "object":
            fields = schema.get("properties", {})
            return {name: generate_instance(sub, root, rng) for name, sub in fields.items()}
        case "array":
            size = min(max(3, schema.get("minItems", 0)), schema.get("maxItems", 1000))
            return [generate_instance(schema.get("items", {}), root, rng) for _ in range(size)]
        case "boolean":
            return favourable
        case "integer":
            return int(high if favourable else low)
        case "number":
            return round(low + (high - low) * draw_score(favourable, rng), 2)
        case "null":
            return None
    return f"{rng.choice(FACTS)} (note {rng.randrange(10**6)})"


def draw_score(favourable: bool, rng: random.Random) -> float:
    return round(rng.uniform(0.8, 1.0) if favourable else rng.uniform(0.0, 0.5), 2)


def find_requested_schema(body: Json, prompt: str) -> Json | None:
    """Find the JSON schema a judge was asked for: as a format, a tool or prompt text."""
    if declared := (body.get("response_format") or {}).get("json_schema"):
        return dict(declared["schema"])
    if tools := body.get("tools"):
        return dict(tools[0]["function"]["parameters"])
    for start in SCHEMA_START.finditer(prompt):
        try:
            candidate, _ = json.JSONDecoder().raw_decode(prompt, start.start())
        except ValueError:
            continue
        if "properties" in candidate:
            return dict(candidate)
    return None


def make_judge_answer(body: Json, prompt: str) -> str:
    """Grade in whichever format the prompt asks for. The grade depends on the model name."""
    rng = make_rng(body["model"] + prompt)
    if schema := find_requested_schema(body, prompt):
        return json.dumps(generate_instance(schema, schema, rng))
    passed = rng.random() < PASS_RATE
    score = draw_score(passed, rng)
    reason = "It agrees with the reference." if passed else "It misses a key step."
    if "GRADE:" in prompt:
        return f"{reason}\nGRADE: {'C' if passed else 'I'}"
    if '"pass"' in prompt:
        return json.dumps({"reason": reason, "pass": passed, "score": score})
    if '"steps"' in prompt:
        return json.dumps({"steps": rng.sample(FACTS, 3)})
    if '"score"' in prompt:
        return json.dumps({"reason": reason, "score": round(score * 10)})
    return f"Score: {score}\nReason: {reason}"


def get_prompt(body: Json) -> str:
    texts: list[str] = []
    for message in body["messages"]:
        content = message.get("content") or ""
        texts += [content] if isinstance(content, str) else [p.get("text", "") for p in content]
    return "\n".join(texts)


def make_completion(body: Json, prompt: str, answer: str) -> Json:
    choice: Json = {"index": 0, "finish_reason": "stop"}
    choice["message"] = {"role": "assistant", "content": answer}
    if body.get("tools") and not body["model"].startswith("agent"):
        function = {"name": body["tools"][0]["function"]["name"], "arguments": answer}
        call = {"id": "call-0", "type": "function", "function": function}
        choice["message"] |= {"content": None, "tool_calls": [call]}
        choice["finish_reason"] = "tool_calls"
    prompt_tokens, completion_tokens = count_tokens(prompt), count_tokens(answer)
    usage = {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
    }
    header = {"id": "stub", "object": "chat.completion", "created": 0, "model": body["model"]}
    return header | {"choices": [choice], "usage": usage}


@dataclass
class Stats:
    """`requests` and `prompt_chars` count every arrival, refused and failed included."""

    requests: Counter[str] = field(default_factory=Counter)
    prompt_chars: Counter[str] = field(default_factory=Counter)
    rate_limited: int = 0
    failed: int = 0
    peak_in_flight: int = 0
    first_request_at: float | None = None
    last_request_at: float | None = None


class Stub:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options = options
        self.in_flight = 0
        self.stats = Stats()
        self.faults = random.Random(options.seed)

    async def serve_reply(
        self, route: str, prompt: str, delay_ms: float, reply: Callable[[], Json]
    ) -> web.Response:
        """Count the request, apply the limits and faults, wait, then reply."""
        stats, options = self.stats, self.options
        stats.requests[route] += 1
        stats.prompt_chars[route] += len(prompt)
        stats.last_request_at = time.time()
        stats.first_request_at = stats.first_request_at or stats.last_request_at
        if options.max_in_flight and self.in_flight >= options.max_in_flight:
            stats.rate_limited += 1
            error = {"error": {"message": "Too many requests", "type": "rate_limit_error"}}
            return web.json_response(error, status=429, headers={"Retry-After": "1"})
        if self.faults.random() < options.fail_rate:
            stats.failed += 1
            error = {"error": {"message": "Injected failure", "type": "server_error"}}
            return web.json_response(error, status=self.faults.choice([500, 502, 503]))
        if options.slow_tail and make_rng("tail" + prompt).random() < options.slow_tail:
            delay_ms *= SLOW_TAIL_FACTOR
        self.in_flight += 1
        stats.peak_in_flight = max(stats.peak_in_flight, self.in_flight)
        try:
            await asyncio.sleep(delay_ms / 1000)
        finally:
            self.in_flight -= 1
        return web.json_response(reply())

    async def handle_query(self, request: web.Request) -> web.Response:
        body = await request.json()
        query = body["query"]
        rng, answer = make_rng(query), make_agent_answer(query) * self.options.reply_length
        reply = {
            "response": answer,
            "rag_chunks": [{"content": " ".join(rng.sample(FACTS, 3))} for _ in range(3)],
            "conversation_id": body.get("conversation_id") or f"{rng.getrandbits(64):016x}",
            "input_tokens": count_tokens(query),
            "output_tokens": count_tokens(answer),
        }
        return await self.serve_reply("agent", query, self.options.agent_ms, lambda: reply)

    async def handle_streaming_query(self, request: web.Request) -> web.Response:
        """The same reply as `handle_query`, as an event for each word."""
        response = await self.handle_query(request)
        if response.status != 200:
            return response
        reply = json.loads(response.text or "")
        words = [("token", {"token": word}) for word in reply["response"].split()]
        final_events = [("turn_complete", {"token": reply["response"]}), ("end", reply)]
        events = [
            {"event": name, "data": data}
            for name, data in [("start", reply), *words, *final_events]
        ]
        text = "".join(f"data: {json.dumps(event)}\n\n" for event in events)
        return web.Response(text=text, content_type="text/event-stream")

    async def handle_chat(self, request: web.Request) -> web.Response:
        body = await request.json()
        prompt = get_prompt(body)
        is_agent = body["model"].startswith("agent")

        def make_reply() -> Json:
            if is_agent:
                return make_completion(
                    body, prompt, make_agent_answer(prompt) * self.options.reply_length
                )
            return make_completion(body, prompt, make_judge_answer(body, prompt))

        if is_agent:
            return await self.serve_reply("agent", prompt, self.options.agent_ms, make_reply)
        return await self.serve_reply("judge", prompt, self.options.judge_ms, make_reply)

    async def handle_embeddings(self, request: web.Request) -> web.Response:
        body = await request.json()
        texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
        data = []
        for index, text in enumerate(texts):
            rng = make_rng(str(text))
            vector = [round(rng.random(), 4) for _ in range(EMBEDDING_SIZE)]
            data.append({"object": "embedding", "index": index, "embedding": vector})
        prompt = "".join(map(str, texts))
        usage = {"prompt_tokens": count_tokens(prompt), "total_tokens": count_tokens(prompt)}
        reply = {"object": "list", "model": body["model"], "data": data, "usage": usage}
        return await self.serve_reply(
            "embeddings", prompt, self.options.embedding_ms, lambda: reply
        )

    async def handle_stats(self, _: web.Request) -> web.Response:
        return web.json_response(vars(self.stats))

    async def handle_reset(self, request: web.Request) -> web.Response:
        self.stats, self.faults = Stats(), random.Random(self.options.seed)
        return await self.handle_stats(request)


def main() -> None:
    parser = argparse.ArgumentParser(description="Stub agent and judge for benchmarks.")
    add = parser.add_argument
    add("--port", type=int, default=8900)
    add("--agent-ms", type=float, default=200, help="latency of an agent reply")
    add("--judge-ms", type=float, default=300, help="latency of a judge reply")
    add("--embedding-ms", type=float, default=20, help="latency of an embedding reply")
    add("--slow-tail", type=float, default=0, help="fraction of replies ten times slower")
    add("--max-in-flight", type=int, default=0, help="answer 429 beyond this many (0: never)")
    add("--fail-rate", type=float, default=0, help="fraction of requests answered with a 5xx")
    add("--reply-length", type=int, default=1, help="times the default length of an agent reply")
    add("--seed", type=int, default=0, help="seed for --fail-rate")
    stub = Stub(parser.parse_args())
    app = web.Application()
    app.router.add_post("/v1/query", stub.handle_query)
    app.router.add_post("/v1/streaming_query", stub.handle_streaming_query)
    app.router.add_post("/v1/chat/completions", stub.handle_chat)
    app.router.add_post("/v1/embeddings", stub.handle_embeddings)
    app.router.add_get("/stats", stub.handle_stats)
    app.router.add_post("/reset", stub.handle_reset)
    web.run_app(app, host="127.0.0.1", port=stub.options.port, access_log=None, backlog=2048)


if __name__ == "__main__":
    main()
