"""A `StubServer` handler that simulates paid judges and embedding models."""

import json
import random
import zlib

from eval_pipeline_tests.support.server import make_chat_reply


def get_response_schema(request):
    """Return the JSON Schema in a judge request, or None for any other request."""
    if request.path.endswith("/api/chat"):
        return request.body.get("format")
    openai = request.body.get("response_format", {}).get("json_schema", {})
    return (openai or request.body.get("output_config", {}).get("format", {})).get("schema")


def is_judge_request(request):
    return request.path.endswith("/embeddings") or get_response_schema(request) is not None


def make_judge_handler(score=1.0, fallback=None):
    """Return a handler that answers judge requests in their schema and embeds texts.

    `score` is a number from 0 to 1, or a function from the request to one. Numeric fields are
    scaled to their range, and yes-or-no verdicts are favourable from 0.5. Other requests go to the
    `fallback` handler, so one server can also be the agent.
    """

    def handle_request(request):
        if request.path.endswith("/embeddings"):
            return make_embeddings_reply(request.body["input"], request.body["model"])
        schema = get_response_schema(request)
        if schema is None:
            return fallback(request) if fallback else 400
        value = score(request) if callable(score) else score
        text = json.dumps(generate_instance(schema, lambda: value))
        return make_chat_reply(request.path, text, request.body["model"])

    return handle_request


def generate_instance(schema, score, root=None, name=""):
    """Return a value that matches `schema`, calling `score` for each number or verdict."""
    root = root or schema
    if "$ref" in schema:
        return generate_instance(
            root["$defs"][schema["$ref"].rpartition("/")[2]], score, root, name
        )
    if "anyOf" in schema:
        return generate_instance(schema["anyOf"][0], score, root, name)
    if "enum" in schema:
        # For knowledge retention, `yes` means that something was forgotten.
        inverted = root.get("title") == "KnowledgeRetentionVerdict"
        return schema["enum"][(score() >= 0.5) == inverted]
    json_type = schema["type"]
    if json_type == "object":
        fields = schema.get("properties", {"fact": {"type": "string"}})
        return {key: generate_instance(field, score, root, key) for key, field in fields.items()}
    if json_type == "array":
        return [generate_instance(schema["items"], score, root, name) for _ in range(3)]
    if json_type == "string":
        return f"stub {name}"
    if json_type == "boolean":
        return score() >= 0.5
    if name == "noncommittal":
        return int(score() < 0.5)
    low, high = schema.get("minimum", 0), schema.get("maximum", 2 if name == "rating" else 1)
    value = low + (high - low) * score()
    return int(value + 0.5) if json_type == "integer" else value


def make_embedding(text):
    """Return a deterministic vector. Any two have a cosine similarity of about 0.98."""
    rng = random.Random(zlib.crc32(text.encode()))
    return [1 + rng.random() / 2 for _ in range(8)]


def make_embeddings_reply(texts, model="text-embedding-3-small"):
    texts = [texts] if isinstance(texts, str) else texts
    data = [
        {"object": "embedding", "index": n, "embedding": make_embedding(text)}
        for n, text in enumerate(texts)
    ]
    usage = {"prompt_tokens": 5 * len(texts), "total_tokens": 5 * len(texts)}
    return {"object": "list", "model": model, "data": data, "usage": usage}
