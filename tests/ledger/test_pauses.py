"""A pause refuses calls, kills nothing, and outlasts an outage."""

from datetime import UTC, datetime

import pytest

from tailstop.config.file import ConfigError, parse
from tailstop.core.pauses import Pause, PauseRequest
from tailstop.ledger import (
    Admitted,
    Alerts,
    Check,
    Deliveries,
    EndPause,
    Erase,
    ForGuards,
    Pauses,
    Rejected,
    Start,
    StartPause,
    copy,
)
from tests.ledger.world import World, run

NOON = datetime(2027, 3, 10, 12, tzinfo=UTC)
ACME = run("a", labels={"customer": "acme"})


def pause(world, **asked):
    return world.do(StartPause(PauseRequest(by="ada", **asked).pause(NOON)))


def test_the_next_call_of_another_process_is_refused_until_the_pause_is_ended(world):
    agent = world.process()
    assert world.calls_that_pass(3, ACME, ledger=agent) == 3
    made = pause(world, labels={"customer": "acme"}, reason="looping")
    refusal = world.call(ACME, ledger=agent).refusal
    assert (refusal.kind, refusal.killed) == ("pause", False)
    assert all(word in refusal.reason for word in (made.id, "ada", "looping", "customer=acme"))
    assert isinstance(world.call(ACME, ledger=agent, tool="search"), Rejected)
    assert agent.do(Check("a")).refusal == refusal
    assert agent.do(Check("a", under_way=True)).refusal is None
    assert world.calls_that_pass(1, run("b", labels={"customer": "other"}), ledger=agent) == 1
    assert [flag.action for flag in world.state("a").flags] == ["pause"]
    assert world.do(EndPause(made.id, "bo")).ended_by == "bo"
    assert world.calls_that_pass(2, ACME, ledger=agent) == 2
    assert world.state("a").kill is None


def test_it_ends_on_time_and_each_end_is_told_once(receiver, world):
    world.configure(receiver.config)
    pause(world, all=True, length="30m")
    world.pass_time(1799)
    assert isinstance(world.call(run()), Rejected)
    world.now_ns += 10**9
    assert isinstance(world.call(run()), Admitted)
    assert world.do(Pauses()) == []
    world.pass_time(1)
    world.pass_time(1)
    assert [delivery.type for delivery in world.do(Deliveries())] == ["pause.ended", "pause.started"]


@pytest.mark.parametrize(
    ("asked", "refused"),
    [
        ({"task": "batch-*"}, ["outer", "inner"]),
        ({"task": "a [b]"}, ["odd"]),
        ({"session": "s"}, ["chat"]),
        ({"session": "s", "task": "other"}, []),
        ({"labels": {"customer": "*"}}, ["a"]),
    ],
)
def test_what_it_selects(local, asked, refused):
    runs = [
        run("outer", "batch-1"),
        run("inner", parent_id="outer"),
        run("odd", "a [b]"),
        run("chat", session="s"),
        ACME,
    ]
    pause(local, **asked)
    assert [info.id for info in runs if isinstance(local.call(info), Rejected)] == refused


def test_a_call_cannot_leave_a_pause_by_changing_its_labels(local):
    local.call(ACME)
    pause(local, labels={"customer": "acme"})
    assert isinstance(local.call(run("a", labels={"customer": "other"})), Rejected)
    local.call(run("b", labels={"customer": "other"}))
    assert isinstance(local.call(run("b", labels={"customer": "acme"})), Rejected)


def test_an_outage_lifts_no_pause_even_for_a_new_process(remote):
    agent = remote.process()
    agent.do(ForGuards())
    agent.do(Start(ACME))
    remote.server.ledger.do(StartPause(Pause(labels={"customer": "acme"})))
    assert isinstance(remote.call(ACME, ledger=agent), Rejected)
    remote.server.down = True
    for process in agent, remote.process(), remote.ledger:
        assert remote.call(ACME, ledger=process).refusal.kind == "pause"
        assert isinstance(remote.call(run("free"), ledger=process), Admitted)
    assert remote.call(run("inner", parent_id="a"), ledger=agent).refusal.kind == "pause"
    assert agent.do(Check("a")).refusal.kind == "pause"


def test_a_pause_moves_to_another_ledger(local, postgres):
    postgres.execute("DROP SCHEMA IF EXISTS tailstop CASCADE")
    target = World(local.folder, postgres.url())
    assert isinstance(target.call(run()), Admitted)
    pause(local, all=True)
    list(copy(local.ledger, target.ledger))
    assert isinstance(target.call(run()), Rejected)
    target.close()


def test_erasing_a_customer_keeps_only_the_pause_in_force(local):
    local.do(EndPause(pause(local, labels={"customer": "acme"}).id))
    kept = pause(local, labels={"customer": "acme"})
    local.do(Erase(labels={"customer": "acme"}))
    assert local.do(Pauses(ended=True)) == [kept]


def test_a_shared_budget_warns_once_at_each_share(world):
    world.configure("budgets: [{name: plan, per: customer, every: day, max_usd: 10, warn_at: [80%, 0.95]}]")
    firing = []
    for number in range(10):
        assert isinstance(world.call(run(str(number), labels={"customer": "acme"}), 1), Admitted)
        firing.append(len(world.do(Alerts())))
    assert firing == [0] * 7 + [1, 1, 2]
    first = next(alert for alert in world.do(Alerts()) if alert.rule == "plan.80%")
    assert first.reason.endswith("has used $8.00, which is 80% or more of its budget of $10.00")
    assert world.call(ACME, 1).refusal.kind == "budget"
    world.pass_time(86400)
    assert all(alert.resolved_at for alert in world.do(Alerts()))


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("budgets: [{name: b, max_usd: 1, warn_at: 80}]", '"80"'),
        ("budgets: [{name: b, max_usd: 1, warn_at: [most]}]", '"most"'),
        ("rules: [{name: r, when: runs > 1, over: 1h, then: pause, for: soon}]", "soon"),
        ("rules: [{name: r, when: runs > 1, over: 1h, then: alert, for: 1h}]", "then: pause"),
        ("rules: [{name: r, when: steps > 1, then: pause}]", "needs a window"),
    ],
)
def test_a_bad_setting_is_named(text, named):
    with pytest.raises(ConfigError, match=named):
        parse(text)
