"""People hear of a problem, and not of each of its runs."""

from collections import Counter

import msgspec

from tailstop.core.pauses import Pause
from tailstop.core.webhooks import Notice
from tailstop.ledger import Alerts, Deliveries, End, SetProblem, Start, StartPause
from tailstop.webhooks import slack_message
from tests.ledger.world import numbers, run


def hooks(receiver):
    address = f"url: '{receiver.url}', secret_env: ONCALL_SECRET"
    return f"webhooks: [{{name: chat, {address}, format: slack}}, {{name: hook, {address}}}]"


def sent(world):
    return Counter((delivery.webhook, delivery.type) for delivery in world.do(Deliveries(1000)))


def overspend(world, times):
    for _ in range(times):
        info = run(f"run{next(numbers)}", max_usd=1)
        assert world.call(info, 2).refusal.killed
    return world.state(info.id).problem.id


def crash(world, times, error=1):
    for _ in range(times):
        info = run(f"run{next(numbers)}")
        world.do(Start(info, "block"))
        world.call(info)
        world.do(End(info.id, "block", error=error))


def test_slack_hears_of_the_first_kill_and_the_tenth(receiver, world):
    world.configure(hooks(receiver))
    overspend(world, 12)
    assert sent(world) == {("chat", "run.killed"): 2, ("hook", "run.killed"): 12}


def test_a_problem_comes_back_after_a_mute_and_after_it_was_resolved(receiver, local):
    local.configure(hooks(receiver))
    problem = overspend(local, 1)
    local.do(SetProblem(problem, "muted", "ada"))
    overspend(local, 12)
    assert sent(local)["chat", "run.killed"] == 1
    for told, status in enumerate(["open", "resolved"], 2):
        local.do(SetProblem(problem, status, "ada"))
        overspend(local, 3)
        assert sent(local)["chat", "run.killed"] == told


def test_runs_that_fail_alike_alert_once_until_an_hour_is_quiet(receiver, world):
    world.configure(hooks(receiver))
    for error in range(2, 5):
        crash(world, 2, error)
    assert world.do(Alerts()) == []
    for _ in range(2):
        crash(world, 6)
        world.pass_time(3000)
    assert [(alert.rule, alert.group, alert.resolved_at) for alert in world.do(Alerts())] == [
        ("repeated-failure", "task", None)
    ]
    world.pass_time(601)
    assert {kind: times for (name, kind), times in sent(world).items() if name == "hook"} == {
        "alert.firing": 1,
        "alert.resolved": 1,
    }
    assert (sent(world)["chat", "problem.opened"], sent(world)["chat", "problem.grew"]) == (4, 1)


def test_runs_that_a_pause_refused_are_no_failures(local):
    local.do(StartPause(Pause()))
    crash(local, 6)
    assert local.do(Alerts()) == []


def test_a_slack_message_names_the_labels_as_text_within_slacks_limits():
    labels = {"customer": "<!channel>", **{f"label{number}": "x" for number in range(30)}}
    problem = {"id": "id", "title": "Loops on <@U1>", "runs": 10, "usd": 1.5}
    message = slack_message(Notice("run.killed", "", {"session": "s1", "labels": labels, "problem": problem}))
    text = msgspec.json.encode(message).decode()
    assert "<" not in text
    assert all(part in text for part in ("customer: &lt;!channel&gt;", "Session: s1", "10 runs and $1.50"))
    assert max(len(block.get("fields", [])) for block in message["blocks"]) == 10
