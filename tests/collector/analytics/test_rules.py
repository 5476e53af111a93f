"""Rules, backtests and suggestions, through a real collector and the command line."""

import json
import random

import pytest
from click.testing import CliRunner

from tailstop.config.file import parse
from tailstop_cli.main import main
from tests.support.agent_spans import STEP_USD, run_spans, send
from tests.support.collector import Collector
from tests.support.waiting import eventually

CONFIG = """\
# The team's own rules.
capture_content: true
budgets:
  - {name: short, task: replayed, max_steps: 25}
  - {name: daily, per: team, every: day, max_usd: 200}
rules:
  - {name: tail, task: "based*", when: "steps > 1.5 * p99(steps)", then: kill}
  - {name: trial, task: replayed, when: "steps > 10", then: kill, shadow: true}
  - {name: hasty, task: undone, when: "steps > 2", then: kill}
  - {name: loops-rising, task: "watched-*", over: 15m, when: "loop_rate > 0.5 and runs >= 2", then: alert}
  - name: team-spend
    over: 1h
    per: team
    labels: {env: "prod*"}
    when: spend_usd > 0.02 and p95(steps) >= 5 and cost_variance >= 0
    then: alert
"""
SUCCESS, FAILURE = ({"tailstop.run.outcome": outcome} for outcome in ("success", "failure"))


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("rules"), CONFIG) as started:
        yield started


@pytest.fixture
def tailstop(collector, monkeypatch):
    monkeypatch.setenv("TAILSTOP_HOME", str(collector.home))
    monkeypatch.chdir(collector.home)
    return lambda *arguments: CliRunner().invoke(main, arguments)


@pytest.fixture(scope="module")
def replayed(collector):
    runs = {
        "quick": (3, SUCCESS),
        "unmarked": (12, {}),
        "long": (30, SUCCESS),
        "lost": (40, FAILURE),
        "stuck": (28, {"loop": True, **FAILURE}),
    }
    send(collector, *(run_spans(name, steps, task="replayed", **more) for name, (steps, more) in runs.items()))


def kill_of(collector, run_id, steps, **more):
    send(collector, run_spans(run_id, steps, ended=False, **more))
    return collector.get(f"runs/{run_id}")["kill"]


def alerts_of(collector, rule):
    alerts = [alert for alert in collector.get("alerts")["alerts"] if alert["rule"] == rule]
    return sorted((alert["group"], alert["resolved_at"] is None) for alert in alerts)


def test_a_baseline_needs_history_and_leaves_out_killed_runs(collector, tailstop):
    send(collector, *(run_spans(f"based-{n}", 4, task="based") for n in range(19)))
    assert kill_of(collector, "early", 40, task="based") is None
    assert "needs 20 ended runs; based has 19" in collector.get("rules/status")["silent"]["tail"]
    assert "tail is silent for a task with too little history" in tailstop("rules", "check").stdout

    collector.post("runs/early/kill")
    send(collector, run_spans("early", 0, task="based"), run_spans("based-20", 6, task="based"))
    attempts = iter(range(10_000))
    kill = eventually(lambda: kill_of(collector, f"late-{next(attempts)}", 12, task="based"))

    assert (kill["rule"], kill["step"]) == ("tail", 10)
    assert collector.get("rules/status")["silent"] == {}
    found = collector.get("runs", task="based", where="steps > 2 * p99(steps) and repeats < 2")["runs"]
    assert [run["id"] for run in found] == ["early"]


def test_a_window_rule_fires_once_resolves_and_fires_again(collector):
    def watch(count, batch, **more):
        send(collector, *(run_spans(f"{batch}-{n}", 6, task="watched-a", **more) for n in range(count)))

    send(collector, *(run_spans(f"old-{n}", 6, task="watched-b", loop=True, age_seconds=1000) for n in range(3)))
    watch(3, "first", loop=True)
    eventually(lambda: alerts_of(collector, "loops-rising") == [("watched-a", True)])
    watch(4, "calm")
    eventually(lambda: alerts_of(collector, "loops-rising") == [("watched-a", False)])
    watch(4, "second", loop=True)
    eventually(lambda: alerts_of(collector, "loops-rising") == [("watched-a", False), ("watched-a", True)])


def test_a_window_rule_groups_by_a_label_and_resolves_when_it_is_deleted(collector):
    for team, env, steps in ("red", "prod-eu", 10), ("blue", "prod-eu", 5), ("green", "test", 10):
        labels = {"tailstop.label.team": team, "tailstop.label.env": env}
        send(collector, run_spans(team, steps, task="spending", **labels))
    eventually(lambda: alerts_of(collector, "team-spend") == [("red", True)])

    collector.configure(CONFIG[: CONFIG.index("  - name: team-spend")])
    eventually(lambda: alerts_of(collector, "team-spend") == [("red", False)])


def test_a_shadow_rule_only_records_what_it_would_have_done(collector):
    assert kill_of(collector, "shadowed", 12, task="replayed") is None
    (flag,) = collector.get("runs/shadowed")["flags"]
    assert (flag["rule"], flag["action"], flag["step"], flag["shadow"]) == ("trial", "kill", 11, True)


def test_resuming_a_rule_undoes_all_of_its_kills(collector, tailstop):
    assert all(kill_of(collector, f"undone-{n}", 4, task="undone") for n in range(2))
    assert tailstop("resume", "--rule", "hasty").exit_code == 0

    eventually(lambda: collector.get("runs", task="undone", status="killed")["total"] == 0)
    assert kill_of(collector, "undone-0", 4, task="undone") is None


def test_a_backtest_counts_kills_successes_and_dollars(replayed, tailstop):
    report = json.loads(tailstop("rules", "backtest", "--task=replayed", "--status=finished", "--json").stdout)

    assert (report["runs"], report["successes"], report["assumed_successes"]) == (5, 3, 1)
    assert [(hit["id"], hit["rule"], hit["step"]) for hit in report["hits"]] == [
        ("long", "short", 26),
        ("stuck", "loop", 10),
        ("lost", "short", 26),
    ]
    assert report["killed"] == {
        "runs": 3,
        "successes": 1,
        "saved_usd": pytest.approx((18 + 14) * STEP_USD),
        "saved_tokens": (18 + 14) * 1100,
    }
    entries = {entry["name"]: entry for entry in report["entries"]}
    assert (entries["short"]["alone"]["runs"], entries["short"]["added"]["runs"]) == (3, 2)
    assert (entries["trial"]["alone"]["runs"], entries["trial"]["added"]["runs"]) == (4, 1)
    assert entries["trial"]["added"]["saved_usd"] == pytest.approx(15 * STEP_USD)
    assert not entries["daily"]["replayed"]


def test_a_backtest_predicts_the_live_kill(collector):
    live = [kill_of(collector, f"live-{loop}", 30, task="replayed", loop=loop) for loop in (True, False)]
    hits = collector.post("rules/backtest?task=replayed&status=killed")["hits"]

    for hit, kill in zip(hits, live, strict=True):
        assert (hit["rule"], hit["step"], hit["reason"]) == (kill["rule"], kill["step"], kill["reason"])


def test_a_backtest_takes_a_file_that_is_not_in_force(replayed, tailstop, tmp_path):
    draft = tmp_path / "draft.yaml"
    draft.write_text('rules: [{name: draft, when: "steps > 35", then: kill}]')
    output = tailstop("rules", "backtest", str(draft), "--task=replayed", "--status=finished", "--name=draft").stdout

    assert "Runs killed: 2\nSuccessful runs killed: 0 of 3" in output
    assert output.splitlines()[-1].split() == ["lost", "replayed", "draft", "36", "of", "40", "failure", "$0.011"]


def test_check_reports_each_fault_with_file_and_line(tailstop, tmp_path):
    draft = tmp_path / "draft.yaml"
    draft.write_text("rules:\n  - {name: a, when: step > 1, then: kill}\n  - {name: b, when: steps > 1, then: die}\n")
    result = tailstop("rules", "check", str(draft))

    assert result.exit_code == 1
    assert f"{draft}:2:" in result.stderr
    assert 'did you mean "steps"?' in result.stderr
    assert f"{draft}:3:" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "fault"),
    [
        (["backtest", "--name=nobody"], 'no rule or budget is named "nobody"'),
        (["backtest", "--where=steps >"], "the filter is not valid"),
        (["suggest", "--false-kills=5"], "a share from 0% to 50%"),
        (["suggest", "--task=unheard-of"], "no ended run to learn from"),
    ],
)
def test_a_bad_question_gets_its_cause(tailstop, arguments, fault):
    result = tailstop("rules", *arguments)
    assert result.exit_code != 0
    assert fault in result.stderr


def test_suggestions_stop_failures_early_spare_successes_and_keep_the_file(collector, tailstop, tmp_path):
    task, rng = "learnt [v2]", random.Random(1)
    good = [run_spans(f"good-{n}", rng.randint(3, 8), task=task, **SUCCESS) for n in range(100)]
    send(collector, *good, *(run_spans(f"bad-{n}", 40, task=task, **FAILURE) for n in range(10)))

    result = tailstop("rules", "suggest", "--false-kills", "1%", "--task", task)
    config = parse(result.stdout)
    assert result.stdout.startswith("# The team's own rules.")
    assert config.capture_content
    assert [budget.name for budget in config.budgets] == ["short", "daily", "suggested-learnt-v2-"]
    assert "Cross-validated on 110 runs: 0 of 100 successful runs killed" in result.stderr

    learnt = tmp_path / "learnt.yaml"
    learnt.write_text(result.stdout)
    killed = json.loads(tailstop("rules", "backtest", str(learnt), "--task", task, "--json").stdout)["killed"]
    assert (killed["runs"], killed["successes"]) == (10, 0)
    assert killed["saved_usd"] > 10 * 20 * STEP_USD
    assert tailstop("rules", "suggest", str(learnt), "--task", task).stdout == result.stdout


@pytest.mark.parametrize("runs", [1, 3])
def test_a_few_dry_runs_give_roomy_ceilings_and_a_warning(collector, tailstop, runs):
    send(collector, *(run_spans(f"dry-{runs}-{n}", 10 - n, task=f"dry-{runs}") for n in range(runs)))
    result = tailstop("rules", "suggest", f"--task=dry-{runs}")

    budget = parse(result.stdout).budgets[-1]
    assert 20 <= budget.max_steps <= 40
    assert 20 * STEP_USD <= budget.max_usd <= 81 * STEP_USD
    assert "Too little data" in result.stderr
    assert "with no outcome counted as successful" in result.stderr


def test_a_backtest_replays_every_limit_within_a_run_and_names_what_it_leaves_out(replayed, tailstop, tmp_path):
    draft = tmp_path / "draft.yaml"
    draft.write_text(
        "require_ceiling: true\n"
        "policies: [{context: {max_result_chars: 4000}}]\n"
        "budgets:\n"
        "  - {name: calls, max_tool_calls: 35, expected_steps: 35, max_concurrent: 2}\n"
        "  - {name: each-tool, per: tool, max_steps: 35}\n"
        "  - {name: short-replies, max_output_tokens: 100}\n"
    )
    output = tailstop("rules", "backtest", str(draft), "--task=replayed", "--status=finished", "--json").stdout
    entries = {entry["name"]: entry for entry in json.loads(output)["entries"]}

    assert [entries[name]["alone"]["runs"] for name in ("calls", "calls.expected", "each-tool")] == [1, 1, 1]
    assert "without max_concurrent" in entries["calls"]["note"]
    left_out = [name for name, entry in entries.items() if not entry["replayed"]]
    assert left_out == ["short-replies", "policies", "require_ceiling"]
