from typing import Literal

import anthropic
import pytest

import tailstop
from tailstop import Policy, State
from tests.policies.people import actions
from tests.sdk.harness import QUESTION
from tests.sdk.scripts import calling

STATES = """
policies:
  - states:
      lookup: {tools: [find*], next: [billing], max_visits: 2}
      billing: {tools: [pay], next: [lookup, closed]}
      closed: {tools: [], next: []}
"""
SCHEMA = {"type": "object", "properties": {"usd": {"type": "number", "maximum": 100}}, "required": ["usd"]}


@tailstop.tool
def pay(usd: float, currency: Literal["USD", "EUR"] = "USD", connection=None):
    return "paid"


def refusal_of(call, *arguments, **more):
    with pytest.raises(tailstop.Refused) as raised:
        call(*arguments, **more)
    return raised.value.reason


def test_a_tool_runs_only_in_its_state(guarded):
    guarded.configure(STATES)
    with tailstop.run("support") as run:
        assert refusal_of(pay, 5) == "pay cannot be used in the state lookup; its tools are find*"
        tailstop.tool(lambda: run.enter("billing"), name="find_billing")()
        assert pay(5) == "paid"
    assert guarded.marks("state") == ["lookup", "billing"]
    assert [span["failed"] for span in guarded.tools()] == [True, False, False]


def test_a_refused_move_tells_the_model_why_and_the_third_kills(guarded, provider, ask):
    guarded.configure(STATES)
    with pytest.raises(tailstop.RunKilled, match=r"3 refused moves.*2 visits") as raised, tailstop.run("a") as run:
        assert "lookup leads only to billing" in refusal_of(run.enter, "closed")
        ask()
        assert "lookup leads only to billing" in str(provider.requests[-1].messages)
        assert "no such state" in refusal_of(run.enter, "biling")
        for state in ("lookup", "billing", "billing", "lookup", "billing", "lookup"):
            run.enter(state)
    assert raised.value.rule == "max_refused_moves"
    assert sum(action.startswith("state: ") for action in actions(guarded)) == 3


def test_conditions_decide_on_the_data_that_they_are_given(guarded):
    def identified(ticket):
        """The customer must be identified."""
        return ticket["customer"]

    open_hours = [False]
    states = {"lookup": State(postcondition=identified), "billing": State(precondition=lambda: open_hours[0])}
    with tailstop.run("support", policy=Policy(states=states, max_refused_moves=9)) as run:
        assert "not finished (The customer must be identified)" in refusal_of(run.enter, "billing", {"customer": None})
        assert "raised KeyError" in refusal_of(run.enter, "billing", {})
        assert "precondition" in refusal_of(run.enter, "billing", {"customer": 7})
        open_hours[0] = True
        run.enter("billing", {"customer": 7})


def test_a_run_starts_again_in_the_state_of_its_checkpoint(guarded):
    guarded.configure(STATES)
    with tailstop.run("support", id="one") as run:
        run.enter("billing"), run.checkpoint({}), run.enter("closed")
    with tailstop.run("support", id="one"):
        assert pay(5) == "paid"


def test_with_no_policy_a_state_is_only_a_name(guarded):
    with tailstop.run("support") as run:
        run.enter("anything"), pay("five")
    assert guarded.tools()[0]["tailstop.state"] == "anything"


def test_arguments_must_fit_the_signature(guarded):
    with tailstop.run("support", policy=Policy(states={"any": State()})):
        for wrong in {}, {"usd": "5"}, {"usd": 5, "currency": "GBP"}, {"usd": 5, "tip": 1}:
            assert "do not fit its schema" in refusal_of(pay, **wrong)
        assert pay(5, "EUR", connection=object()) == "paid"


@pytest.mark.parametrize("api", ["chat", "responses", "anthropic"])
def test_arguments_must_fit_the_schema_that_the_model_was_offered(api, guarded, provider, client, ask):
    function = {"name": "pay", "parameters": SCHEMA}
    calls = {
        "chat": lambda: ask(tools=[{"type": "function", "function": function}]),
        "responses": lambda: client.responses.create(model="o3", input="Hi", tools=[{"type": "function", **function}]),
        "anthropic": lambda: anthropic.Anthropic().messages.create(
            model="claude-haiku-4-5", max_tokens=99, messages=QUESTION, tools=[{"name": "pay", "input_schema": SCHEMA}]
        ),
    }
    provider.script = calling("pay", usd=4321)
    with tailstop.run("support", policy=Policy(states={"any": State()})):
        calls[api]()
        assert "4321 is greater than the maximum of 100 at $.usd" in refusal_of(pay, 4321, connection=object())
    assert "4321" not in str(actions(guarded))
