"""Two small agents and their suites, which run with no key, cluster or network."""

import contextlib
import json
import sys
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.resources import files
from pathlib import Path

from eval_pipeline.demo.agent import FaqAgent
from eval_pipeline.demo.judge import grade_response
from eval_pipeline.demo.user import generate_user_message
from eval_pipeline.formats.inputs import Inputs

_SUITE_FILES = (
    "suites.yaml", "conversations.json", "system.yaml", "orders.yaml", "orders-system.yaml",
)  # fmt: skip


@contextlib.contextmanager
def serve_demo(directory: Path) -> Iterator[list[Inputs]]:
    """Serve the stub models on loopback, write suites to `directory`, and yield their inputs."""
    with _Server(("127.0.0.1", 0), _ChatCompletionsHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        try:
            url = f"http://127.0.0.1:{server.server_port}/v1"
            directory.mkdir(parents=True, exist_ok=True)
            for name in _SUITE_FILES:
                text = (files(__package__) / "files" / name).read_text("utf-8")
                (directory / name).write_text(text.replace("$url", url), "utf-8")
            yield _build_inputs(directory)
        finally:
            server.shutdown()


def _build_inputs(directory: Path) -> list[Inputs]:
    order_agent = files(__package__) / "order_agent.py"
    return [
        Inputs(
            files=[str(directory / "suites.yaml")], system_config=str(directory / "system.yaml")
        ),
        Inputs(
            name="bookshop-orders",
            files=[str(directory / "orders.yaml")],
            system_config=str(directory / "orders-system.yaml"),
            agent=f"{order_agent}:answer_customer",
            state=f"{order_agent}:get_state",
            agent_python=sys.executable,
            metrics=["assert:contains", "assert:tool_calls", "assert:state"],
            write_tools=["cancel_order", "change_address"],
        ),
    ]


class _Server(ThreadingHTTPServer):
    request_queue_size = 128


class _ChatCompletionsHandler(BaseHTTPRequestHandler):
    agent = FaqAgent()

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        model, prompt = request["model"], request["messages"][-1]["content"]
        is_stand_in = model.startswith("stand-in")
        if model == "stand-in-user":
            text = generate_user_message(prompt)
        else:
            text = (
                grade_response(model, prompt) if is_stand_in else self.agent.answer_question(prompt)
            )
        reply = {
            "model": model if is_stand_in else "faq-search",
            "choices": [
                {"message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
            ],
            "usage": {"prompt_tokens": len(prompt.split()), "completion_tokens": len(text.split())},
        }
        body = json.dumps(reply).encode()
        self.send_response(200)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, format: str, *args: object) -> None:
        """Suppress the access log, which would obscure the verdict."""
