"""Replies over the size limit are rejected within a fixed memory limit."""

import asyncio
import json
import subprocess
import sys
import zlib

import pytest
from aiohttp import web

from eval_pipeline import evaluate
from eval_pipeline.model import Endpoint, Suite
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.session import CallSession
from eval_pipeline_tests.support.server import make_openai_reply
from eval_pipeline_tests.support.suites import make_echo_cases, write_evalsuite

MIB = 2**20

# The memory limit is relative to the size after the imports, which depends on the machine.
MEMORY_LIMITED_SCRIPT = """
import asyncio, pathlib, resource, sys
from eval_pipeline.agents.lightspeed_streams import QueryStream
from eval_pipeline.transport import http
from eval_pipeline.transport.errors import CallError
from eval_pipeline.transport.session import CallSession
from eval_pipeline.model import Endpoint, Suite

async def main():
    endpoint = Endpoint(sys.argv[1], retries=0)
    async with CallSession(Suite("s", (), ())) as calls:
        post = lambda: calls.post(endpoint, "", {})
        for call in (post, lambda: calls.post_streaming(endpoint, "", {}, QueryStream)):
            try:
                await call()
            except CallError as error:
                print(error.failure.kind)

if (statm := pathlib.Path("/proc/self/statm")).exists():
    cap = int(statm.read_text().split()[0]) * resource.getpagesize() + 96 * 2**20
    resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
asyncio.run(main())
"""


async def post_once(url):
    async with CallSession(Suite("suite", (), ())) as calls:
        return await calls.post(Endpoint(url, retries=0), "", {})


def compress_gzip(*pieces):
    compressor = zlib.compressobj(1, wbits=31)
    return b"".join(map(compressor.compress, pieces)) + compressor.flush()


def make_endless_handler(piece, status=200, **headers):
    async def handle_request(seen):
        response = web.StreamResponse(status=status, headers=headers)
        await response.prepare(seen.raw)
        while True:
            await response.write(piece)

    return handle_request


def make_bomb_handler(layers, status=200):
    def handle_request(seen):
        body = compress_gzip(*[b" " * MIB] * 200)
        headers = {"Content-Encoding": ", ".join(["gzip"] * layers)}
        return web.Response(
            body=compress_gzip(body) if layers > 1 else body, status=status, headers=headers
        )

    return handle_request


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        pytest.param(make_endless_handler(b" " * MIB), "TooLarge", id="endless line"),
        pytest.param(
            make_endless_handler(b"data: %s\n" % (b"x" * 999) * 999), "TooLarge", id="endless event"
        ),
        pytest.param(
            make_endless_handler(b" " * MIB, **{"Content-Length": str(2**40)}),
            "TooLarge",
            id="huge",
        ),
        pytest.param(make_endless_handler(b" " * MIB, 500), "Server", id="endless error"),
        pytest.param(make_bomb_handler(1), "TooLarge", id="gzip"),
        pytest.param(make_bomb_handler(2), "Malformed", id="gzip twice"),
        pytest.param(make_bomb_handler(2, 503), "Overloaded", id="gzipped error"),
    ],
)
def test_oversized_reply_is_rejected_within_memory_limit(server, handler, kind):
    server.handler = handler
    process = subprocess.run(
        [sys.executable, "-c", MEMORY_LIMITED_SCRIPT, server.url], capture_output=True, text=True
    )
    assert process.stdout.split() == [kind, kind], process.stderr


def test_oversized_reply_fails_case_and_names_limit(server):
    server.handler = make_endless_handler(b" " * MIB)
    evaluated = evaluate(write_evalsuite(server.url, make_echo_cases(1)))
    assert evaluated.cases.failed == 1 and "larger than 8 MiB" in evaluated.results.reason[0]


def test_corrupt_gzip_leaves_case_unknown(server):
    server.handler = lambda seen: web.Response(body=b"plain", headers={"Content-Encoding": "gzip"})
    with pytest.raises(CallError, match="invalid gzip data") as raised:
        asyncio.run(post_once(server.url))
    assert not raised.value.failure.unusable


def test_unrequested_gzip_is_decompressed(server):
    body = compress_gzip(json.dumps(make_openai_reply("say 0" + " and more" * 100_000)).encode())
    server.handler = lambda seen: web.Response(body=body, headers={"Content-Encoding": "gzip"})
    assert evaluate(write_evalsuite(server.url, make_echo_cases(1)))
