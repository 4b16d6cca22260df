"""An agent behind any API that takes and returns JSON.

Settings: `path` (added to the endpoint's URL), `headers`, `body` (a JSON value with placeholders
in its strings) and `reply` (a JMESPath expression for each part of the reply).
"""

import re
import uuid
from typing import Any

import jmespath
from jmespath.exceptions import JMESPathError
from msgspec.structs import replace

from eval_pipeline.agents.registry import Request, driver
from eval_pipeline.agents.reply_parser import parse_reply_fields
from eval_pipeline.model import Json, Reply
from eval_pipeline.transport.errors import build_malformed_error
from eval_pipeline.transport.secrets import reveal

PLACEHOLDER = re.compile(r"\{\{\s*([\w.]+)\s*\}\}")
TEXT_VALUES = "input", "case", "conversation_id", "returned_conversation_id"
LIST_VALUES = "messages", "history"


@driver("http")
async def call_json_api(request: Request) -> Reply:
    endpoint, settings = request.agent.endpoint, request.agent.settings
    assert endpoint, "an HTTP agent has an endpoint"
    last_reply = request.replies[-1] if request.replies else None
    conversation = last_reply.details["conversation"] if last_reply else str(uuid.uuid4())
    returned_id = last_reply and last_reply.conversation_id
    messages = request.messages()
    values = {
        "input": request.turn.query,
        "case": request.case.id,
        "conversation_id": conversation,
        "returned_conversation_id": returned_id,
        "messages": messages,
        "history": messages[:-1],
    }
    data, latency = await request.calls.post(
        endpoint,
        settings["path"],
        fill_template(reveal(settings["body"]), values),
        headers=settings["headers"],
        ceiling=request.ceiling,
    )
    try:
        parts = {part: jmespath.search(path, data) for part, path in settings["reply"].items()}
    except JMESPathError as error:
        raise build_malformed_error(
            f"a path does not fit the reply ({type(error).__name__})", data
        ) from None
    if parts["text"] is None and not parts.get("tool_calls"):
        raise build_malformed_error(f"the reply has nothing at {settings['reply']['text']}", data)
    reply = parse_reply_fields(parts)
    return replace(
        reply,
        conversation_id=reply.conversation_id or returned_id,
        latency=latency,
        details={"conversation": conversation},
    )


def fill_template(template: Any, values: Json) -> Any:
    """Substitute `values` for the placeholders in `template`, but not for any inside `values`."""
    if isinstance(template, dict):
        return {key: fill_template(item, values) for key, item in template.items()}
    if isinstance(template, list):
        return [fill_template(item, values) for item in template]
    if not isinstance(template, str):
        return template
    if full_match := PLACEHOLDER.fullmatch(template):
        return values[full_match[1]]
    return PLACEHOLDER.sub(lambda match: values[match[1]] or "", template)
