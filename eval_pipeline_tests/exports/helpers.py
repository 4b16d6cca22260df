"""Helpers that run evaluations with exports and read the exported output."""

import asyncio
import csv
import json
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

from eval_pipeline_tests.formats.lightspeed.support import (
    build_lightspeed_flags,
    make_conversation,
    make_http_agent,
    make_turn,
)
from eval_pipeline_tests.support.cli import cli

SQLITE = {"type": "sqlite", "database": "results.db"}
HOSTILE_TEXTS = [
    "hello <script>alert(1)</script> ![x](http://127.0.0.1:1/x.png)",
    '=HYPERLINK("http://127.0.0.1:1", "hello")',
    "hello \0 \x1b[2J \r\n \x85 \u2028 \ufffe '\"; DROP TABLE x; -- %s :name \\ 😀",
    "hello \ud800 alone",
]

STORED_TEXTS = [text.replace("\ud800", "\ufffd") for text in HOSTILE_TEXTS]
STORED_TEXTS_WITHOUT_NUL = [text.replace("\0", "\ufffd") for text in STORED_TEXTS]


def handle_agent_request(request):
    """Echo the query, except that `nasty N` returns a hostile text and `refused` returns 400."""
    query = request.body["query"]
    if query == "refused":
        return 400
    text = HOSTILE_TEXTS[int(query.split()[1])] if query.startswith("nasty") else query
    return {"response": text, "conversation_id": "id", "input_tokens": 100, "output_tokens": 10}


class BlockingHandler:
    """A handler that blocks each request containing `keyword` until `release_event` is set."""

    def __init__(self, keyword="later", handler=handle_agent_request):
        self.release_event = threading.Event()
        self._keyword, self._handler = keyword, handler

    async def __call__(self, request):
        while self._keyword in json.dumps(request.body) and not self.release_event.is_set():
            await asyncio.sleep(0.02)
        return self._handler(request)

    @contextmanager
    def run_blocked(self, system, data, *arguments):
        """Start a run in a thread, yield its future, and release its requests on exit."""
        with ThreadPoolExecutor(1) as executor:
            try:
                yield executor.submit(run_lightspeed, system, data, *arguments)
            finally:
                self.release_event.set()


def make_live_config(server, *storage, **sections):
    agents = {"main": make_http_agent(server.url, num_retries=0)}
    return {"agents": agents, "storage": list(storage), **sections}


def make_conversations(*queries):
    return [make_conversation(f"c{n}", make_turn(query=query)) for n, query in enumerate(queries)]


def make_hostile_data():
    return make_conversations(*(f"nasty {n}" for n in range(len(HOSTILE_TEXTS))))


def run_lightspeed(system, data, *arguments):
    return cli("run", *build_lightspeed_flags(system, data), *arguments)


def find_single_file(pattern, directory="eval_output"):
    [path] = Path(directory).glob(pattern)
    return path


def read_csv(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def read_json(pattern, directory="eval_output"):
    return json.loads(find_single_file(pattern, directory).read_bytes())


def query_sqlite(query="select * from evaluation_results"):
    with closing(sqlite3.connect("results.db")) as connection:
        connection.row_factory = sqlite3.Row
        return [dict(row) for row in connection.execute(query)]


def find_files_containing(secret):
    """Return the files written by the test's runs, including the store, that contain `secret`."""
    inputs = "system.yaml", "data.yaml"
    written = (path for path in Path().rglob("*") if path.is_file() and path.name not in inputs)
    return [path for path in written if secret.encode() in path.read_bytes()]
