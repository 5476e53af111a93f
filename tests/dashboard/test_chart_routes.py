import json
import math
from datetime import datetime

import pytest

from tailstop.core import attributes
from tests.dashboard.conftest import STEPS, scripted
from tests.support.agent_spans import MODEL, STEP_USD, run_spans, send

TODAY = {"task": "job", "since": "24h"}
ALL_STEPS = sorted([*STEPS, 60])


@pytest.mark.parametrize("fact", ["steps", "cost_usd"])
def test_each_bin_holds_the_runs_that_its_edges_select(filled, fact):
    bins = filled.get("charts/distribution", of=fact, **TODAY)["bins"]

    assert sum(each["runs"] for each in bins) == len(ALL_STEPS)
    assert [each["runaways"] for each in bins] == [0] * (len(bins) - 1) + [1]
    for each in bins:
        where = f"{fact} >= {each['low']} and {fact} < {each['high']}"
        assert filled.get("runs", where=where, limit=0, **TODAY)["total"] == each["runs"]


def test_runs_at_zero_are_counted_beside_the_bins(filled):
    send(filled, run_spans("idle", 0, task="idle"))

    assert filled.get("charts/distribution", task="idle") == {"zero": 1, "bins": []}


def test_the_share_of_spend_is_that_of_the_sorted_runs_despite_ties(filled):
    for share in filled.get("charts/spend", **TODAY)["shares"]:
        worst = math.ceil(len(ALL_STEPS) * share["worst_percent"] / 100)
        assert share["runs"] == worst
        assert share["cost_usd"] == pytest.approx(sum(ALL_STEPS[-worst:]) * STEP_USD)


def test_a_bucket_of_the_trend_has_the_tail_of_its_period(filled):
    buckets = filled.get("charts/trend", **TODAY)["buckets"]

    assert 6 < len(buckets) <= 14
    assert sum(bucket["runs"] for bucket in buckets) == len(ALL_STEPS)
    for bucket in buckets[0], buckets[-1]:
        tail = filled.get("tail", task="job", since=bucket["start"], until=bucket["end"])
        assert bucket["steps"] == [tail["steps"][name] for name in ("p50", "p95", "p99")]


def test_the_period_before_is_as_long_and_ends_where_this_one_starts(filled):
    before = filled.get("charts/period-before", since="2026-03-10T00:00Z", until="2026-03-12T00:00Z")

    assert [datetime.fromisoformat(before[end]).day for end in ("since", "until")] == [8, 10]
    assert filled.get("charts/period-before") is None


def test_tables_by_model_and_tool(filled):
    [model] = filled.get("charts/models", **TODAY)["models"]
    tools = {row["tool"]: row for row in filled.get("charts/tools", **TODAY)["tools"]}

    assert (model["model"], model["calls"], model["p99_steps"]) == (MODEL, sum(ALL_STEPS), 30)
    assert model["cost_usd"] == pytest.approx(sum(ALL_STEPS) * STEP_USD)
    assert (tools["read"]["runs"], tools["read"]["calls"]) == (len(ALL_STEPS), sum(STEPS) + 5)
    assert (tools["lookup_account"]["most_calls"], tools["lookup_account"]["loop_rate"]) == (55, 1)


def test_choices(filled):
    choices = filled.get("charts/choices")

    assert "job" in choices["tasks"]
    assert (choices["models"], choices["labels"]) == ([MODEL], ["release=v1", "release=v2"])


@pytest.mark.parametrize("route", ["distribution", "trend", "spend", "models", "tools"])
def test_a_selection_with_no_runs_gives_nothing(filled, route):
    assert not any(filled.get(f"charts/{route}", task="unheard of").values())


def test_a_loop_is_one_colour_in_the_strip(filled):
    drawn = filled.get("charts/run", id="worst")

    assert [(cell["lane"], cell["call"]) for cell in drawn["strip"]] == [("read", 0)] * 5 + [("lookup_account", 1)] * 55
    assert drawn["series"][-1]["cost_usd"] == pytest.approx(60 * STEP_USD)


def test_a_run_is_measured_against_the_other_runs_of_its_task_if_there_are_enough(filled):
    send(filled, run_spans("lonely", 3, task="rare"))

    assert filled.get("charts/yardstick", id="worst")["p99_steps"] == 12
    assert filled.get("charts/yardstick", id="lonely") is None


def test_rules_are_counted_once_a_run(filled):
    trips = {row["rule"]: row["runs"] for row in filled.get("charts/rules", **TODAY)["rules"]}

    assert trips["loop"] == trips["loop-nudge"] == 1


def test_a_cycle_between_agents_folds_and_its_moves_are_counted(filled):
    turn = [("planner", "ask", {"to": "coder"}, "over to you"), ("coder", "answer", {"to": "planner"}, "back to you")]
    send(filled, scripted("a/cycle", turn * 4, ended=False))
    drawn = filled.get("charts/run", id="a/cycle")

    rows = filled.get("runs/a/cycle/transcript")["rows"]
    assert [(row["step"], row["last_step"]) for row in rows] == [(1, 1), (2, 2), (3, 8)]
    assert drawn["moves"]["agents"] == [
        {"source": "planner", "target": "coder", "times": 4},
        {"source": "coder", "target": "planner", "times": 3},
    ]
    assert {bar["lane"] for bar in drawn["waterfall"]} == {"planner", "coder"}


def test_moves_between_states_are_counted(filled):
    spans = list(run_spans("staged", 5, task="staged"))
    for span, state in zip(spans[1::2], ["plan", "act", "plan", "act", "done"], strict=True):
        mark = {attributes.GUARD: "sdk", attributes.MARK: "state", attributes.MARK_NAME: state}
        span["attributes"] += [{"key": key, "value": {"stringValue": text}} for key, text in mark.items()]
    send(filled, spans)

    moves = filled.get("charts/run", id="staged")["moves"]["states"]
    assert [tuple(move.values()) for move in moves] == [("plan", "act", 2), ("act", "plan", 1), ("act", "done", 1)]


def test_calls_without_content_are_never_repeats(filled):
    send(filled, scripted("blind", [("agent", "read", None, None)] * 5))
    drawn = filled.get("charts/run", id="blind")

    assert len(filled.get("runs/blind/transcript")["rows"]) == 5
    assert {cell["call"] for cell in drawn["strip"]} == {0}


def test_a_long_run_gives_a_small_answer_that_leaves_no_call_out(filled):
    moves = [(f"agent-{n % 40}", f"tool-{n % 30}", {"n": n}, "ok") for n in range(900)]
    send(filled, scripted("long", moves, task="long"))
    drawn = filled.get("charts/run", id="long")

    assert len(json.dumps(drawn)) < 400_000
    assert sum(cell["calls"] for cell in drawn["strip"]) == 900
    assert sum(bar["calls"] for bar in drawn["waterfall"]) == 1800
    assert len(drawn["series"]) <= 120
    zoomed = filled.get("charts/run", id="long", first=500, last=520)["strip"]
    assert sorted(cell["first"] for cell in zoomed) == list(range(500, 521))


def test_an_unknown_run_is_not_found(filled):
    assert filled.get("charts/run", id="nobody") is None
