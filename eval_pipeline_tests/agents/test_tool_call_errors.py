"""Which tool calls of a function agent, a JSON API or a table count as failed."""

import pytest

from eval_pipeline.agents.reply_parser import parse_reply_fields


@pytest.mark.parametrize(
    ("fields", "expected_error"),
    [
        ({"error": "timeout"}, "timeout"),
        ({"is_error": True, "result": "denied"}, "denied"),
        ({"isError": True}, "error"),
        ({"status": "Failed", "error": ""}, "error"),
        ({"error": ""}, None),
        ({"error": False}, None),
        ({"status": "success", "is_error": False}, None),
    ],
)
def test_tool_call_error_is_parsed(fields, expected_error):
    [[call]] = parse_reply_fields({"tool_calls": [{"name": "search"} | fields]}).tool_calls
    assert call.error == expected_error
