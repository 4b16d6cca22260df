"""A stub streaming agent and two stub judges whose replies depend only on the request."""

import asyncio
import json
import zlib
from pathlib import Path

import yaml
from aiohttp import web

from eval_pipeline_tests.support.judge import is_judge_request, make_judge_handler

CASE_COUNT = 40
COMPARED_COLUMNS = ["agent", "case", "turn", "metric", "status", "score", "response"]
AGENT_CALLS, JUDGE_CALLS = CASE_COUNT * 2, CASE_COUNT * 2 * 2


def write_files(url, cases=CASE_COUNT, agent=None, **conversation):
    """Write a system config and a dataset, and return the `evaluate` options for them.

    Half of the cases pass and the threshold is 0.51, so any `passed` verdict is wrong.
    """
    models = {name: {"provider": "hosted_vllm", "api_base": url} for name in ("one", "two")}
    system = {
        "core": {"cache_enabled": False},
        "api": {"api_base": url, "endpoint_type": "streaming", **(agent or {})},
        "llm_pool": {"models": models},
        "judge_panel": {"judges": list(models), "aggregation_strategy": "average"},
    }
    metrics = ["custom:keywords_eval", "custom:answer_correctness"]
    data = [
        {
            "conversation_group_id": f"case-{n}",
            **conversation,
            "turns": [
                {
                    "turn_id": f"turn-{turn}",
                    "query": f"{'odd' if n % 2 else 'even'} question {n}.{turn}",
                    "expected_response": "an answer",
                    "expected_keywords": [["even"]],
                    "turn_metrics": metrics,
                }
                for turn in (1, 2)
            ],
        }
        for n in range(cases)
    ]
    paths = {"system_config": Path("system.yaml"), "eval_data": Path("data.yaml")}
    for path, document in zip(paths.values(), (system, data), strict=True):
        path.write_text(yaml.dump(document, Dumper=yaml.CSafeDumper))
    return {name: str(path.absolute()) for name, path in paths.items()} | {"pass_threshold": "0.51"}


def encode_event(name, **data):
    return f"data: {json.dumps({'event': name, 'data': data})}\n\n".encode()


async def start_stream(request):
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(request.raw)
    await stream.write(
        encode_event("start", conversation_id="c") + encode_event("token", token="even")
    )
    return stream


async def respond_normally(request, delay_seconds=0.0):
    await asyncio.sleep(delay_seconds)
    if is_judge_request(request):
        return make_judge_handler(0.6 + zlib.crc32(request.body["model"].encode()) % 4 / 10)(
            request
        )
    stream = await start_stream(request)
    await stream.write(encode_event("turn_complete", token=f"On the {request.body['query']}."))
    await stream.write(encode_event("end", input_tokens=5, output_tokens=5))
    return stream
