"""Reads `--agent FILE.yaml`, which configures requests to an agent behind any JSON API."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlencode

import jmespath
from jmespath.exceptions import JMESPathError
from jmespath.functions import Functions
from pydantic import AfterValidator, Field

from eval_pipeline.agents.templated import LIST_VALUES, PLACEHOLDER, TEXT_VALUES
from eval_pipeline.formats.documents import Document, KeyPath, read_document
from eval_pipeline.formats.settings import Settings
from eval_pipeline.formats.validation import (
    ErrorCollector,
    FreeForm,
    NonEmptyString,
    StrictModel,
    Url,
    format_suggestion,
    validate,
)
from eval_pipeline.model import Agent, Credential, Endpoint
from eval_pipeline.transport.secrets import conceal_secrets

_FROM_ENVIRONMENT = re.compile(r"([^$]*)\$\{(\w+)\}")
_HEADER_NAME = re.compile(r"[A-Za-z0-9_-]+")
_SECRET_NAME = re.compile(
    "auth|key|token|secret|passw|cookie|credential|^sig|^code$", re.IGNORECASE
)
_ONLY_IN_HEADERS = "environment variables can be used only in `headers`"


def _validate_expression(text: str) -> str:
    try:
        nodes = [jmespath.compile(text).parsed]
    except JMESPathError, RecursionError:
        raise ValueError("must be a JMESPath expression, such as choices[0].text") from None
    # jmespath validates function calls only during a search, which is after a paid agent call.
    for node in nodes:
        nodes += (child for child in node["children"] if isinstance(child, dict))
        if node["type"] == "function_expression":
            _validate_function_call(node["value"], len(node["children"]))
    return text


def _validate_function_call(name: str, argument_count: int) -> None:
    functions = Functions.FUNCTION_TABLE
    if name not in functions:
        raise ValueError(f"JMESPath has no function {name!r}{format_suggestion(name, functions)}")
    signature = functions[name]["signature"]
    if argument_count < len(signature) or (
        argument_count > len(signature) and not signature[-1].get("variadic")
    ):
        raise ValueError(
            f"{name}() cannot take {argument_count} argument{'s' * (argument_count != 1)}"
        )


Expression = Annotated[str, AfterValidator(_validate_expression)]


class _ReplyPaths(StrictModel):
    text: Expression
    reasoning: Expression | None = None
    contexts: Expression | None = None
    tool_calls: Expression | None = None
    state: Expression | None = None
    conversation_id: Expression | None = None
    model: Expression | None = None
    input_tokens: Expression | None = None
    output_tokens: Expression | None = None


class _HttpAgentConfig(StrictModel):
    url: Url
    body: FreeForm
    reply: _ReplyPaths
    name: NonEmptyString | None = None
    model: NonEmptyString | None = None
    query: dict[str, str] = {}
    headers: dict[str, str] = {}
    timeout: Annotated[float, Field(gt=0, le=86_400)] | None = None
    retries: Annotated[int, Field(ge=0)] | None = None
    requests_per_minute: Annotated[float, Field(gt=0)] | None = None


def read_http_agent(path: str, settings: Settings, has_conversations: bool) -> Agent:
    """Return the agent that the file at `path` defines. Raises InputError if it is invalid."""
    document = read_document(path)
    spec = validate(document, _HttpAgentConfig)
    ErrorCollector(_find_config_errors(document, spec, has_conversations)).raise_if_any()
    secret_headers = {
        h: m for h, text in spec.headers.items() if (m := _FROM_ENVIRONMENT.fullmatch(text))
    }
    name, base_url = spec.name or Path(path).stem, spec.url.rstrip("/")
    endpoint = Endpoint(
        base_url,
        name,
        spec.timeout or settings.timeout,
        settings.retries if spec.retries is None else spec.retries,
        spec.requests_per_minute,
        credentials=tuple(Credential(header, m[1], m[2]) for header, m in secret_headers.items()),
    )
    driver_settings = {
        "path": spec.url[len(base_url) :] + (f"?{urlencode(spec.query)}" if spec.query else ""),
        "headers": {h.lower(): text for h, text in spec.headers.items() if h not in secret_headers},
        "body": conceal_secrets(spec.body, f"{path}: body"),
        "reply": spec.reply.model_dump(exclude_none=True),
    }
    return Agent(name, "http", endpoint, model=spec.model, settings=driver_settings)


def _find_config_errors(
    document: Document, spec: _HttpAgentConfig, has_conversations: bool
) -> Iterator[str]:
    for header, text in spec.headers.items():
        key_path = "headers", header
        if not (_HEADER_NAME.fullmatch(header) and text.isascii() and text.isprintable()):
            yield document.format_error(key_path, "has characters that cannot be sent in a header")
        elif not _FROM_ENVIRONMENT.fullmatch(text) and ("$" in text or _SECRET_NAME.search(header)):
            yield document.format_error(
                key_path, "must end with a variable, as in `Bearer ${AGENT_TOKEN}`"
            )
    for name, text in spec.query.items():
        if _SECRET_NAME.search(name) or "${" in text:
            yield document.format_error(
                ("query", name), "would be stored; send a secret in `headers`"
            )
    if "${" in spec.url:
        yield document.format_error(["url"], _ONLY_IN_HEADERS)
    for key_path, text in _iter_strings(
        {"url": spec.url, "query": spec.query, "headers": spec.headers}
    ):
        if PLACEHOLDER.search(text):
            yield document.format_error(key_path, "placeholders can be used only in `body`")

    used_placeholders = set()
    for key_path, text in _iter_strings(spec.body, ("body",)):
        if re.search(r"\$\{\w+\}", text):
            yield document.format_error(key_path, _ONLY_IN_HEADERS)
        for name in PLACEHOLDER.findall(text):
            used_placeholders.add(name)
            if name not in TEXT_VALUES + LIST_VALUES:
                placeholders = ", ".join(TEXT_VALUES + LIST_VALUES)
                yield document.format_error(
                    key_path, f"no placeholder {name!r}; there are {placeholders}"
                )
            elif name in LIST_VALUES and not PLACEHOLDER.fullmatch(text):
                yield document.format_error(
                    key_path, f"{name} is a list, so it must be the whole value"
                )
    if not used_placeholders & {"input", "messages"}:
        yield document.format_error(["body"], 'never sends the question; add "{{input}}"')
    if "returned_conversation_id" in used_placeholders and not spec.reply.conversation_id:
        yield document.format_error(
            ["reply"], "needs `conversation_id`, since the body sends it back"
        )
    if has_conversations and not used_placeholders - {"input"}:
        hint = 'send "{{history}}", "{{messages}}" or "{{conversation_id}}"'
        yield document.format_error(["body"], f"the table has conversations, so it must {hint}")


def _iter_strings(value: Any, key_path: KeyPath = ()) -> Iterator[tuple[Any, str]]:
    if isinstance(value, str):
        yield key_path, value
    elif isinstance(value, dict | list):
        for segment, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _iter_strings(item, (*key_path, segment))
