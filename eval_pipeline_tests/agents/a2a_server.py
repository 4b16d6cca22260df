"""An agent on the official A2A SDK's server. A message's first word selects its behaviour."""

import asyncio
import contextlib
import socket
import threading

import uvicorn
from a2a import helpers, types
from a2a.server import routes
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from starlette.applications import Starlette

from eval_pipeline_tests.support.cli import wait_until


class ScriptedExecutor(AgentExecutor):
    def __init__(self):
        self.contexts, self.cancelled_task_ids = [], []

    async def execute(self, context, event_queue):
        self.contexts.append(context)
        text, ids = context.get_user_input(), (context.task_id, context.context_id)
        if text.startswith("echo"):
            await event_queue.enqueue_event(helpers.new_text_message(text, context_id=ids[1]))
            return
        if not context.current_task:
            await event_queue.enqueue_event(helpers.new_task_from_user_message(context.message))
        updater = TaskUpdater(event_queue, *ids)
        message = updater.new_agent_message([helpers.new_text_part(f"status of {text}")])
        await updater.start_work()
        if text in ("slow", "hang"):
            await asyncio.sleep(0.1 if text == "slow" else 60)
        if text == "data":
            await updater.add_artifact([helpers.new_data_part({"city": "Zürich"})])
        elif text != "reject":
            await updater.add_artifact([helpers.new_text_part(f"artifact of {text}")])
        endings = {
            "fail": updater.failed,
            "reject": updater.reject,
            "ask": updater.requires_input,
            "login": updater.requires_auth,
        }
        await endings.get(text, updater.complete)(message)

    async def cancel(self, context, event_queue):
        self.cancelled_task_ids.append(context.task_id)
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


class RequestHandler(DefaultRequestHandler):
    async def on_message_send(self, params, context):
        """Return a slow task while it is still working, so that the client must poll."""
        params.configuration.return_immediately = params.message.parts[0].text in ("slow", "hang")
        return await super().on_message_send(params, context)


@contextlib.contextmanager
def serve_a2a_agent():
    """Yield the base URL and the executor. `/rpc`, `/rest` and `/legacy` each have a card."""
    listener = socket.create_server(("127.0.0.1", 0))
    url, executor, all_routes = (
        f"http://127.0.0.1:{listener.getsockname()[1]}",
        ScriptedExecutor(),
        [],
    )
    interfaces = {
        "rpc": ("JSONRPC", "1.0"),
        "legacy": ("JSONRPC", "0.3"),
        "rest": ("HTTP+JSON", "1.0"),
    }
    for name, (binding, version) in interfaces.items():
        interface = types.AgentInterface(
            url=f"{url}/{name}/api", protocol_binding=binding, protocol_version=version
        )
        card = types.AgentCard(
            name=name,
            description="Test",
            version="1",
            supported_interfaces=[interface],
            capabilities={"streaming": False},
            default_input_modes=["text/plain"],
            default_output_modes=["text/plain"],
            skills=[{"id": "s", "name": "s", "description": "Test", "tags": ["test"]}],
        )
        handler = RequestHandler(executor, InMemoryTaskStore(), card)
        card_url = f"/{name}/.well-known/agent-card.json"
        all_routes += routes.create_agent_card_routes(card, card_url=card_url)
        if name == "rest":
            all_routes += routes.create_rest_routes(handler, path_prefix="/rest/api")
        else:
            all_routes += routes.create_jsonrpc_routes(
                handler, f"/{name}/api", enable_v0_3_compat=name == "legacy"
            )
    server = uvicorn.Server(
        uvicorn.Config(Starlette(routes=all_routes), log_config=None, ws="none")
    )
    thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
    thread.start()
    try:
        wait_until(lambda: server.started, "the A2A server")
        yield url, executor
    finally:
        server.should_exit = True
        thread.join()
