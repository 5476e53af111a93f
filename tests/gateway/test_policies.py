"""Headers say to a policy what code would."""

import pytest

from tests.support.gateway import chat_body

ASK = {"contents": [{"role": "user", "parts": [{"text": "Where is my refund?"}]}]}


def test_the_state_decides_which_tools_are_offered(gateway, provider, run_id):
    tools = [{"type": "function", "function": {"name": name}} for name in ("find", "refund")]
    for state in ("lookup", "billing"):
        gateway.chat(chat_body(tools=tools), run=run_id, task="routed", state=state)
    assert [request.json["tools"] for request in provider.requests] == [tools[:1], tools[1:]]


@pytest.mark.parametrize(
    ("said", "model"),
    [({}, "flash"), ({"agent": "clerk"}, "flash-lite"), ({"blocker": "The invoice does not add up"}, "pro")],
)
def test_routing_changes_a_model_that_the_path_names(gateway, provider, run_id, said, model):
    gateway.chat(ASK, path="/gemini/v1beta/models/any:generateContent?a=b", run=run_id, task="routed", **said)
    assert provider.requests[0].path == f"/v1beta/models/gemini-2.5-{model}:generateContent?a=b"


def test_a_subagents_subagent_is_too_deep(gateway, provider, run_id):
    child = {"X-Claude-Code-Session-Id": run_id, "X-Claude-Code-Agent-Id": "a1"}
    grandchild = child | {"X-Claude-Code-Agent-Id": "a2", "X-Claude-Code-Parent-Agent-Id": "a1"}
    assert [gateway.chat(headers=headers, task="routed").status for headers in (child, grandchild)] == [200, 429]
