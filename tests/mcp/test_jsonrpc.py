import json

import pytest

from tailstop.mcp import jsonrpc


def test_an_error_for_an_unreadable_message_has_no_id():
    with pytest.raises(jsonrpc.BadMessage) as raised:
        jsonrpc.from_client(b"{")
    assert json.loads(raised.value.answer).keys() == {"jsonrpc", "error"}


def test_a_call_that_expects_a_task_is_refused_by_an_error():
    call = {"id": 1, "method": "tools/call", "params": {"name": "refund", "task": {}}}
    refusal = jsonrpc.refusal(jsonrpc.from_client(jsonrpc.encode(call)), "Spent.")
    assert (refusal["id"], refusal["error"]["message"]) == (1, "Spent.")


def test_a_nudge_that_the_output_schema_forbids_comes_as_an_error_that_keeps_the_result():
    response = {"id": 1, "result": {"content": [], "structuredContent": {"rows": 3}}}
    text, failed = jsonrpc.outcome(jsonrpc.with_note(response, "Stop repeating.", lambda value: False))
    assert failed and text.startswith('{"rows": 3}') and "succeeded" in text and text.endswith("Stop repeating.")
