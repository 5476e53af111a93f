from datetime import UTC, datetime

import pytest

from tailstop.config.file import ConfigError, parse
from tailstop.core.budgets import window
from tailstop.core.events import Mark
from tailstop.core.tool_dedupe import Report
from tailstop.ledger import (
    Admitted,
    Agent,
    Alerts,
    Allowance,
    Amount,
    BudgetUse,
    Ceilings,
    Charge,
    Observe,
    Rejected,
    RunInfo,
    Settle,
    Start,
    Total,
)
from tests.ledger.world import fixed, run, step, tool_call, usd

BLUE, RED = {"team": "blue"}, {"team": "red"}


@pytest.mark.parametrize("ceiling", [{"max_steps": 5}, {"max_usd": 0.5}, {"max_tokens": 5e2}])
def test_a_ceiling_kills_however_often_the_loop_tries_again(world, ceiling):
    assert world.calls_that_pass(12, run(**ceiling), 0.1, 100) == 5
    kill = world.state().kill
    assert (kill.rule, kill.step, kill.enforced, world.state().hit_ceiling) == ("ceiling", 5, True, True)


def test_budgets_select_by_task_and_labels_and_the_tightest_decides(local):
    local.configure("""budgets:
      - {name: ticket, task: "support-*", max_steps: 4}
      - {name: trial, labels: {plan: "free*"}, max_steps: 2}""")
    assert local.calls_that_pass(6, run("a", "support-billing", max_steps=9)) == 4
    assert local.calls_that_pass(6, run("b", "support-billing", labels={"plan": "free"})) == 2
    assert local.calls_that_pass(6, run("c", "sales")) == 6
    assert [local.state(id).kill.rule for id in "ab"] == ["ticket", "trial"]


def test_the_backstop_is_for_runs_with_no_ceiling_of_their_own(local):
    assert local.calls_that_pass(8, run("bare"), 5) == 5
    assert local.state("bare").kill.rule == "backstop"
    assert local.calls_that_pass(8, run("chosen", max_usd=30), 5) == 6
    assert local.calls_that_pass(8, RunInfo("header", "t", ceilings=Ceilings(max_usd=999), lower_only=True), 5) == 5
    local.configure("budgets: [{name: backstop, max_usd: 35}, {name: watch, max_usd: 1, then: alert}]")
    assert local.calls_that_pass(8, run("replaced"), 5) == 7


def test_each_of_many_shared_budgets_is_charged(world):
    budgets = ", ".join(f"{{name: b{n}, per: team, max_usd: {122 - n}}}" for n in range(120))
    world.configure(f"budgets: [{budgets}]")
    assert world.calls_that_pass(5, run(labels=BLUE), 1) == 3
    assert [use.cost_usd for use in world.do(BudgetUse())] == [3] * 120


def test_a_shared_budget_refuses_alerts_once_and_lifts_at_local_midnight(world):
    world.configure("budgets: [{name: daily, per: team, every: day, time_zone: Asia/Tokyo, max_usd: 100}]")
    world.set_time("2027-03-10T23:00:00+09:00")
    for n in range(5):
        world.call(run(f"r{n}", labels=BLUE), 20)
    stops = [world.call(run(labels=BLUE), 1).refusal for _ in range(3)]
    assert {(stop.rule, stop.killed) for stop in stops} == {("daily", False)}
    assert stops[0].reason.endswith("it renews at 2027-03-10 15:00 UTC")
    assert world.calls_that_pass(1, run("red", labels=RED), 1) + world.calls_that_pass(1, run("none"), 1) == 2
    assert [(use.value, use.cost_usd, use.used) for use in world.do(BudgetUse())] == [
        ("blue", 100, 1),
        ("red", 1, 0.01),
    ]
    assert [(alert.group, alert.resolved_at) for alert in world.do(Alerts())] == [("blue", None)]
    world.set_time("2027-03-11T00:00:01+09:00")
    assert isinstance(world.call(run(labels=BLUE), 1), Admitted)
    world.pass_time(0)
    assert world.do(Alerts())[0].resolved_at


def test_a_call_is_settled_in_the_window_that_admitted_it(local):
    local.configure("budgets: [{name: hourly, per: all, every: hour, max_usd: 1}]")
    local.set_time("2027-03-10T12:59:59Z")
    local.admit(run(), fixed(1), "late")
    local.pass_time(2)
    local.do(Settle("run", "late", step(1)))
    assert local.calls_that_pass(2, run(), 1) == 1


@pytest.mark.parametrize(
    ("every", "zone", "now", "start", "hours"),
    [
        ("day", "Europe/Berlin", "2027-03-28T12:00Z", "2027-03-27T23:00Z", 23),
        ("day", "America/New_York", "2027-11-07T06:30Z", "2027-11-07T04:00Z", 25),
        ("hour", "America/New_York", "2027-11-07T06:30Z", "2027-11-07T06:00Z", 1),
        ("hour", "Asia/Kolkata", "2027-01-01T00:10Z", "2026-12-31T23:30Z", 1),
        ("month", "UTC", "2028-02-29T23:59Z", "2028-02-01T00:00Z", 29 * 24),
        ("month", "Asia/Tokyo", "2027-12-31T15:00Z", "2027-12-31T15:00Z", 31 * 24),
    ],
)
def test_windows_follow_the_local_calendar(every, zone, now, start, hours):
    began, ended = window(every, zone, int(datetime.fromisoformat(now).timestamp()) * 10**9)
    assert (datetime.fromtimestamp(began // 10**9, UTC), (ended - began) / 3.6e12) == (
        datetime.fromisoformat(start),
        hours,
    )


def test_a_session_budget_spans_its_runs_and_a_raised_one_resolves_its_alert(world):
    world.configure("budgets: [{name: chat, per: session, max_tokens: 300}]")
    assert [world.calls_that_pass(2, run(id, session="s"), 0, 100) for id in "abc"] == [2, 1, 0]
    world.configure("budgets: [{name: chat, per: session, max_tokens: 400}]")
    assert world.calls_that_pass(1, run("c", session="s"), 0, 100) == 1
    assert world.do(Alerts())[0].resolved_at


def test_an_agents_ceiling_kills_the_run_and_covers_the_agents_inside_it(world):
    lead = Agent("lead", "1", Ceilings(max_steps=3))
    assert world.calls_that_pass(2, run(), agents=[Agent("lead", "2", lead.ceilings)]) == 2
    assert world.calls_that_pass(2, run(), agents=[lead]) == 2
    assert world.calls_that_pass(2, run(), agents=[lead, Agent("helper")]) == 1
    assert world.state().kill.reason == 'the agent "lead" has used 3 steps of its budget of 3 steps'


def test_handing_off_does_not_reset_an_agents_budget(local):
    local.configure("budgets: [{name: each, per: agent, agent: 'tri*', max_steps: 2}]")
    agents = [Agent(name, str(turn)) for turn, name in enumerate(["triage", "billing"] * 3)]
    assert [local.calls_that_pass(1, run(), agents=[agent]) for agent in agents] == [1, 1, 1, 1, 0, 0]


def test_a_tools_budget_refuses_that_tool_in_that_run_and_kills_nothing(world):
    world.configure("budgets: [{name: searches, per: tool, tool: 'search*', max_steps: 2}]")
    assert world.calls_that_pass(4, run(), tool="search") == 2
    assert world.calls_that_pass(3, run(), tool="read") + world.calls_that_pass(3, run()) == 6
    assert world.calls_that_pass(4, run("next"), tool="search") == 2
    state = world.state()
    assert (state.kill, state.spent.steps, [flag.rule for flag in state.flags]) == (None, 3, ["searches"])


def test_a_tools_seconds_are_the_time_inside_its_calls(local):
    local.configure("budgets: [{name: slow, per: tool, every: day, max_seconds: 10}]")
    answers = [local.call(run(id), tool="build", event=tool_call("build", end_ns=6 * 10**9)) for id in "abc"]
    assert [answers[0].seconds_left, answers[1].seconds_left, answers[2].refusal.killed] == [10, 4, False]
    assert (local.settled.refusal.rule, local.settled.refusal.killed) == ("slow", False)


def test_a_tool_seen_only_in_the_transcript_can_alert(local):
    local.configure("budgets: [{name: searches, per: tool, max_steps: 2}]")
    for key in range(5):
        assert isinstance(local.call(run(), reports=[Report(tool_call(), key + 1, "transcript")]), Admitted)
    assert [flag.reason for flag in local.state().flags] == [
        'the tool "search" has used 3 tool calls of its budget of 2 tool calls'
    ]


def test_tool_calls_in_the_transcript_count_toward_the_runs_ceiling(local):
    answers = [local.call(run(max_tool_calls=2), reports=[Report(tool_call(), key, "transcript")]) for key in (1, 2, 3)]
    assert [isinstance(answer, Admitted) for answer in answers] == [True, True, False]
    assert local.state().kill.reason == "the run has used 3 tool calls of its budget of 2 tool calls"


def test_an_allowance_refuses_only_the_calls_that_draw_on_it(local):
    stronger = Allowance("escalation", Ceilings(max_steps=2))
    assert local.calls_that_pass(4, run(max_usd=1), 0.1, allowance=stronger) == 2
    assert local.calls_that_pass(10, run(max_usd=1), 0.1) == 8


def test_a_run_inside_a_run_is_also_charged_to_the_outer_one(world):
    world.do(Start(run("outer", max_usd=40)))
    assert world.calls_that_pass(9, run("a", parent_id="outer", max_usd=10), 5) == 2
    assert world.state("outer").kill is None
    assert world.calls_that_pass(9, run("b", parent_id="outer"), 5) == 6
    assert world.call(run("c", parent_id="b")).refusal.run_id == "outer"
    assert [world.state(id).spent.nanos for id in ("outer", "a", "b")] == [usd(40), usd(10), usd(30)]


def test_a_budget_that_only_alerts_flags_once_and_stops_nothing(world):
    world.configure("""budgets:
      - {name: soft, max_usd: 0.25, expected_steps: 4, then: alert}
      - {name: team, per: team, max_usd: 0.35, then: alert}""")
    assert world.calls_that_pass(8, run(labels=BLUE), 0.1) == 8
    assert [(flag.rule, flag.step) for flag in world.state().flags] == [("soft", 3), ("soft.expected", 5)]
    assert [alert.reason for alert in world.do(Alerts())] == ['the team "blue" has used $0.40 of its budget of $0.35']


def test_a_deliverable_is_found_by_its_label_else_by_its_task(local):
    local.configure("budgets: [{name: row, deliverable: 'D[1]', max_steps: 1}]")
    runs = [run("a", "D[1]"), run("b", labels={"deliverable": "D[1]"}), run("c", "D[1]", labels={"deliverable": "D2"})]
    assert [local.calls_that_pass(3, info) for info in runs] == [1, 1, 3]


def test_require_ceiling_turns_away_a_run_without_a_dollar_ceiling(world):
    world.configure("require_ceiling: true\nbudgets: [{name: paid, task: known, max_usd: 1}]")
    assert world.do(Start(run(max_steps=3))).refusal.rule == "require_ceiling"
    assert world.call(run()).refusal.killed is False
    for info in run("a", "known"), run("b", max_usd=1), run("c", parent_id="b"):
        assert world.do(Start(info)).refusal is None


def test_a_process_own_file_can_only_add_limits(world):
    world.configure("budgets: [{name: ticket, max_steps: 3}]")
    looser = world.process("budgets: [{name: ticket, max_steps: 9}]")
    tighter = world.process("budgets: [{name: ticket, max_steps: 2}]")
    assert world.calls_that_pass(9, run("a"), ledger=looser) == 3
    assert world.calls_that_pass(9, run("b"), ledger=tighter) == 2
    assert world.calls_that_pass(9, run("c")) == 3


def test_a_file_edited_since_its_collector_stopped_counts_as_it_is_now(local):
    agent = local.process("budgets: [{name: ticket, max_steps: 5}]")
    local.configure("budgets: [{name: ticket, max_steps: 3}]", path=str(next(local.folder.glob("own*.yaml"))))
    assert local.calls_that_pass(9, run(), ledger=agent) == 5


@pytest.mark.parametrize(
    ("ceiling", "first", "left"), [({"max_steps": 8}, 7, "2 steps"), ({"max_usd": 1}, 8, "$0.30 left")]
)
def test_the_model_is_asked_to_finish_shortly_before_a_limit(local, ceiling, first, left):
    texts = [local.call(run(**ceiling), 0.1).pressure for _ in range(8)]
    assert texts[: first - 1] == [None] * (first - 1)
    assert left in texts[first - 1]


def test_the_model_is_asked_to_finish_shortly_before_the_deadline(local):
    assert [local.call(run(max_seconds=100)).pressure for _ in range(2)] == [None, None]
    local.pass_time(85)
    assert "15 s left" in local.call(run()).pressure


def test_a_delegation_limit_refuses_the_spawn_and_records_nothing(world):
    def spawn(depth):
        return world.do(Observe(run(), [Mark(0, 0, "agent", depth=depth)], at_most={"depth": 2, "agents": 3})).refusal

    stops = [spawn(depth) for depth in (1, 2, 3, 1, 1)]
    assert [stop and stop.rule for stop in stops] == [None, None, "max_depth", None, "max_agents"]
    assert isinstance(world.call(run()), Admitted)


def test_unguarded_totals_replace_one_another(world):
    world.configure("budgets: [{name: daily, per: team, every: day, max_usd: 10}]")
    world.call(run("guarded", labels=BLUE), 1)
    for dollars in (4, 4, 12, 7):
        totals = [Total(run(id, labels=BLUE), Amount(usd(dollars)), world.now_ns) for id in ("traced", "guarded")]
        world.do(Charge(totals))
    assert [use.cost_usd for use in world.do(BudgetUse())] == [8]
    assert len(world.do(Alerts())) == 1
    assert isinstance(world.call(run(labels=BLUE), 3), Rejected)


def test_a_drill_stays_out_of_shared_budgets(local):
    local.configure("budgets: [{name: daily, per: all, every: day, max_usd: 1}]")
    assert local.calls_that_pass(3, run(labels={"tailstop.drill": "true"}), 1) == 3
    assert local.do(BudgetUse()) == []


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{name: a}", "limits nothing"),
        ("{name: a, max_usd: -1}", "max_usd"),
        ("{name: a, per: all, max_usd: 1, every: day, time_zone: Mars/Base}", "unknown time zone"),
        ("{name: a, max_usd: 1, tool: search}", "per: tool"),
    ],
)
def test_a_bad_budget_names_its_fault(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"budgets: [{entry}]")


@pytest.mark.parametrize(
    "ceiling", [{"max_usd": float("nan")}, {"max_usd": "5"}, {"max_steps": 1.5}, {"max_tokens": -1}]
)
def test_a_bad_ceiling_is_refused_where_it_is_given(ceiling):
    with pytest.raises(ValueError, match=next(iter(ceiling))):
        Ceilings(**ceiling)
