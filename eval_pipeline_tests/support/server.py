"""A loopback HTTP stub server for paid agents and judges."""

import asyncio
import inspect
import threading
import time
from dataclasses import dataclass

from aiohttp import web


@dataclass
class RecordedRequest:
    path: str
    headers: dict
    body: dict
    at: float
    raw: web.Request

    @property
    def query(self):
        return self.body["messages"][-1]["content"]


def make_openai_reply(text, model="gpt-4o-mini", finish="stop", **message):
    return {
        "model": model,
        "choices": [
            {"message": {"role": "assistant", "content": text, **message}, "finish_reason": finish}
        ],
        "usage": {"prompt_tokens": 100, "completion_tokens": 10},
    }


def make_anthropic_reply(text, model="claude-sonnet-4-6", stop="end_turn"):
    return {
        "model": model,
        "content": [{"type": "text", "text": text}],
        "stop_reason": stop,
        "usage": {"input_tokens": 100, "output_tokens": 10},
    }


def make_ollama_reply(text, model="llama3"):
    counts = {"prompt_eval_count": 100, "eval_count": 10}
    return {"model": model, "message": {"content": text}, "done_reason": "stop", **counts}


def make_chat_reply(path, text, model="gpt-4o-mini"):
    """Return a reply in the API format that `path` belongs to."""
    if path.endswith("/messages"):
        return make_anthropic_reply(text)
    return (make_ollama_reply if path.endswith("/api/chat") else make_openai_reply)(text, model)


class StubServer:
    """Set `handler` to a sync or async function that takes a `RecordedRequest`.

    It may return text (sent as a chat reply in the API format of the request path), a status
    code, a JSON value or an aiohttp response. By default the server echoes the query.
    """

    def __init__(self, ssl_context=None):
        self.handler = lambda recorded: recorded.query
        self.requests = []
        self.in_flight = self.max_in_flight = 0
        self._ssl = ssl_context

    @property
    def queries(self):
        return [recorded.query for recorded in self.requests]

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()
        asyncio.run_coroutine_threadsafe(self._start_site(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self._runner.cleanup(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _start_site(self):
        app = web.Application(client_max_size=2**26)
        app.router.add_route("*", "/{path:.*}", self._handle_request)
        self._runner = web.AppRunner(
            app, access_log=None, shutdown_timeout=0.05, handler_cancellation=True
        )
        await self._runner.setup()
        await web.TCPSite(self._runner, "127.0.0.1", 0, backlog=1024, ssl_context=self._ssl).start()
        self.port = self._runner.addresses[0][1]
        self.url = f"{'https' if self._ssl else 'http'}://127.0.0.1:{self.port}"

    async def _handle_request(self, request):
        is_json = request.can_read_body and "json" in request.content_type
        body = await request.json() if is_json else {}
        headers = {name.lower(): value for name, value in request.headers.items()}
        recorded = RecordedRequest(request.path, headers, body, time.monotonic(), request)
        self.requests.append(recorded)
        self.in_flight += 1
        self.max_in_flight = max(self.max_in_flight, self.in_flight)
        try:
            reply = self.handler(recorded)
            reply = await reply if inspect.isawaitable(reply) else reply
        finally:
            self.in_flight -= 1
        if isinstance(reply, web.StreamResponse):
            return reply
        if isinstance(reply, int):
            return web.json_response({"error": "simulated error"}, status=reply)
        if isinstance(reply, str):
            reply = make_chat_reply(recorded.path, reply)
        return web.json_response(reply)
