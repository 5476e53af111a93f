import asyncio
import contextlib
import json
import pickle
import time
from pathlib import Path

import openai
import pytest
from opentelemetry.sdk.trace import TracerProvider

import tailstop
from tailstop.errors import TailstopError
from tests.sdk.clients import CHAT
from tests.sdk.harness import values
from tests.support.provider import Reply


def test_a_run_is_announced_at_once_and_names_its_steps(guarded, ask):
    with tailstop.run("refund", id=42, session="ticket-7", labels={"team": "blue", "tier": 2}) as run:
        assert values(guarded.spans(), "tailstop.run.boundary") == ["start"]
        assert tailstop.current_run().id == run.id == "42"
        ask()
        run.progress(3)
        run.escalate("needs a manager")
    run.outcome("success")
    assert tailstop.current_run() is None
    keys = ["tailstop.run.id", "tailstop.task", "gen_ai.conversation.id", "tailstop.label.tier"]
    assert {tuple(span[key] for key in keys) for span in guarded.spans()} == {("42", "refund", "ticket-7", "2")}
    assert guarded.spans("tailstop.run.outcome", "success")
    assert guarded.spans("tailstop.run.escalated", "needs a manager")
    assert guarded.spans("tailstop.mark", "progress")
    assert values(guarded.ends(), "failed") == [False]


@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_limit_holds_although_every_exception_is_caught(caught, guarded, provider, ask):
    provider.script = lambda request: Reply(f"Answer {request.number}")
    with pytest.raises(tailstop.RunKilled) as raised, tailstop.run("refund", max_steps=5) as run:
        for number in range(20):
            with contextlib.suppress(caught):
                ask(f"Question {number}")
    kill = pickle.loads(pickle.dumps(raised.value))
    assert provider.calls == 5
    assert (kill.run_id, kill.last_answer) == (run.id, "Answer 4")
    assert kill.rule and "5" in kill.reason
    assert json.loads(Path(kill.snapshot).read_text())["steps"] == 5


def test_a_run_that_uses_exactly_its_steps_finishes(guarded, ask):
    with tailstop.run("refund", max_steps=2) as run:
        ask(), ask()
    assert guarded.state(run.id).kill is None


def test_a_killed_run_does_not_start_again_even_with_a_higher_ceiling(guarded, ask):
    with pytest.raises(tailstop.RunKilled), tailstop.run("refund", id="job", max_steps=1):
        ask(), ask()
    with pytest.raises(tailstop.RunKilled), tailstop.run("refund", id="job", max_steps=100):
        pytest.fail("it started")


def test_a_run_without_a_ceiling_does_not_start_where_one_is_required(guarded):
    guarded.configure("require_ceiling: true")
    with pytest.raises(tailstop.RunKilled, match="ceiling"), tailstop.run("refund"):
        pytest.fail("it started")
    with tailstop.run("refund", max_usd=1):
        pass


def test_the_applications_own_errors_pass_and_fail_the_run(guarded):
    with pytest.raises(KeyError), tailstop.run("refund"):
        raise KeyError("a secret")
    with pytest.raises(KeyboardInterrupt), tailstop.run("refund") as run:
        guarded.kill(run.id)
        raise KeyboardInterrupt
    assert values(guarded.ends(), "failed") == [True, True]


def test_an_inner_run_is_its_own_and_is_charged_to_the_outer(guarded, provider, ask):
    inner_kills = 0
    with pytest.raises(tailstop.RunKilled) as raised, tailstop.run("batch", max_steps=5) as outer:
        for _ in range(10):
            try:
                with tailstop.run("item", max_steps=2):
                    ask(), ask(), ask()
            except tailstop.RunKilled:
                inner_kills += 1
    assert (provider.calls, inner_kills, raised.value.run_id) == (5, 2, outer.id)
    assert values(guarded.steps(), "tailstop.run.parent_id") == [outer.id] * 5


def test_each_call_of_a_decorated_function_is_a_run(guarded, ask):
    @tailstop.run("plain")
    def plain():
        return ask().id

    @tailstop.run("coroutine")
    async def coroutine():
        return await asyncio.to_thread(ask)

    @tailstop.run("generator")
    def generator():
        yield ask()
        yield ask()

    @tailstop.run("async generator")
    async def async_generator():
        yield ask()

    async def main():
        await asyncio.gather(coroutine(), coroutine())
        return [tailstop.current_run() async for _ in async_generator()]

    plain(), plain()
    assert [tailstop.current_run() for _ in generator()] == [None, None]
    assert asyncio.run(main()) == [None]
    tasks = ["plain", "plain", "generator", "coroutine", "coroutine", "async generator"]
    assert values(guarded.ends(), "tailstop.task") == tasks
    assert len(set(values(guarded.steps(), "tailstop.run.id"))) == 6


def test_an_async_generator_can_be_closed_by_another_task(guarded, ask, caplog):
    async def answers():
        async with tailstop.run("chat", max_seconds=60):
            for _ in range(3):
                yield ask()

    async def main():
        items = answers()
        await anext(items)
        await asyncio.create_task(items.aclose())
        assert tailstop.current_run() is None

    asyncio.run(main())
    assert values(guarded.ends(), "failed") == [False]
    assert not caplog.records


def test_a_kill_inside_a_task_group_leaves_as_run_killed(guarded, provider):
    async def work(client):
        while True:
            with contextlib.suppress(Exception):
                await client.chat.completions.create(**CHAT)

    async def main():
        async with openai.AsyncOpenAI() as client, tailstop.run("fan-out", max_steps=6), asyncio.TaskGroup() as group:
            for _ in range(3):
                group.create_task(work(client))

    with pytest.raises(tailstop.RunKilled):
        asyncio.run(main())
    assert provider.calls <= 6


def test_a_deadline_cancels_whatever_an_async_block_awaits(guarded):
    async def main():
        with pytest.raises(tailstop.RunKilled, match=" s of its budget"):
            async with tailstop.run("hang", max_seconds=0.2):
                await asyncio.Future()
        with pytest.raises(tailstop.RunKilled, match=" s of its budget"):
            async with tailstop.run("hang"), tailstop.agent("slow", max_seconds=0.2):
                await asyncio.Future()
        assert not asyncio.current_task().cancelling()

    asyncio.run(main())


def test_agents_name_their_steps_and_an_agents_ceiling_kills_the_run(guarded, provider, ask):
    @tailstop.agent("reader")
    def read():
        ask()

    with pytest.raises(tailstop.RunKilled, match="planner"), tailstop.run("research"):
        ask()
        with tailstop.agent("planner", max_steps=3):
            ask(), read(), read(), read()
    steps = guarded.steps()
    assert values(steps, "gen_ai.agent.name") == [None, "planner", "reader", "reader"]
    assert values(steps, "tailstop.depth") == [None, 1, 2, 2]
    assert len(set(values(steps, "tailstop.worker"))) == 4


def test_a_spawn_past_the_depth_limit_is_refused_before_it_costs(guarded, provider, ask):
    guarded.configure("policies: [{delegation: {max_depth: 1}}]")
    with tailstop.run("research"), tailstop.agent("planner"), pytest.raises(tailstop.Refused, match="dep"):
        tailstop.agent("reader")(ask)()
    assert provider.calls == 0


def test_calls_outside_any_run_are_grouped_by_their_transcript(guarded, client):
    for topic in ("refunds", "orders"):
        messages = [{"role": "user", "content": topic}]
        for _ in range(2):
            reply = client.chat.completions.create(model="gpt-4.1", messages=messages).choices[0].message
            messages += [{"role": "assistant", "content": reply.content}, {"role": "user", "content": "Go on."}]
    first, second, third, fourth = values(guarded.steps(), "tailstop.run.id")
    assert first == second != third == fourth
    assert all(values(guarded.steps(), "tailstop.task"))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"max_usd": -1}, "max_usd"),
        ({"max_usd": float("nan")}, "max_usd"),
        ({"max_usd": "5"}, "max_usd"),
        ({"max_steps": 2.5}, "whole"),
        ({"id": ""}, "id"),
        ({"session": "x" * 1000}, "session"),
        ({"labels": ["team"]}, "labels"),
        ({"task": print}, "task"),
    ],
)
def test_a_bad_argument_is_named(options, cause):
    with pytest.raises(TailstopError, match=cause):
        tailstop.run(**options)


def test_a_bad_configuration_stops_init(home):
    (home / "tailstop.yaml").write_text("budgets: [{name: a, max_dollars: 1}]")
    try:
        with pytest.raises(TailstopError, match=r"tailstop.yaml:1.*max_dollars"):
            tailstop.init()
    finally:
        tailstop.shutdown()


def test_a_run_joins_the_trace_that_the_application_is_in(guarded, ask):
    with TracerProvider().get_tracer("app").start_as_current_span("POST /refunds") as request, tailstop.run("refund"):
        ask()
    assert set(values(guarded.spans(), "trace_id")) == {request.get_span_context().trace_id}


def test_a_run_ends_after_its_steps_although_the_clock_was_set_back(guarded, ask, monkeypatch):
    time_ns = time.time_ns
    with tailstop.run("refund"):
        ask()
        monkeypatch.setattr(time, "time_ns", lambda: time_ns() - 3600 * 10**9)
    assert guarded.ends()[0]["end_ns"] > guarded.steps()[0]["end_ns"] - 10**9


def test_an_error_that_is_thrown_into_a_decorated_generator_reaches_it(guarded):
    rolled_back = []

    @contextlib.contextmanager
    @tailstop.run("sync")
    def transaction():
        try:
            yield
        except KeyError:
            rolled_back.append(tailstop.current_run().task)

    @contextlib.asynccontextmanager
    @tailstop.run("async")
    async def async_transaction():
        try:
            yield
        except KeyError:
            rolled_back.append(tailstop.current_run().task)

    async def fail():
        async with async_transaction():
            raise KeyError

    with transaction():
        raise KeyError
    asyncio.run(fail())
    assert rolled_back == ["sync", "async"]


def test_a_lazy_map_that_a_decorated_function_returns_stays_in_the_run(guarded, provider, ask):
    @tailstop.run("support", max_steps=2)
    def answers():
        return map(ask, "abcdef")

    with pytest.raises(tailstop.RunKilled):
        list(answers())
    assert provider.calls == 2
