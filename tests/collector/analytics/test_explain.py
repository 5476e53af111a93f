"""Planted causes, from plain OTLP spans. A cause's true dollars are the difference that it makes to the same runs."""

import csv
import random
from datetime import UTC, datetime

import pytest

from tailstop.errors import TailstopError
from tailstop_collector.analytics.breakdown import over_time, statement
from tailstop_collector.analytics.explain import explain, sample
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.store.exports import export_table
from tests.collector.analytics.test_spend import FRESH, OUTPUT, READ, Trace
from tests.support.pipeline import Pipeline

DAY = 86_400
PRICES = {"gpt-4.1": 1, "gpt-4.1-mini": 0.2}


def make_run(seed, task, is_late, labels, *, steps=1, prompt=3000, result=1, output=1, cache=True, **more):
    rng, model = random.Random(seed), more.get("model", "gpt-4.1-mini")
    named = {f"tailstop.label.{name}": value for name, value in labels.items()}
    trace = Trace(f"run-{seed}", task, int(DAY * (rng.uniform(0.1, 0.9) + (not is_late))), **named)
    calls = [(rng.choice(["search", "read"]), rng.randint(100, 300)) for _ in range(rng.randint(2, 4) * steps)]
    if more.get("fails"):
        calls[1:1] = [("failing", 10)] * more["fails"]
    tokens, cached, usd = prompt, 0, 0
    for tool, size in [*calls, *[("poll", 40)] * more.get("polls", 0), (None, 0)]:
        size *= result if tool == "read" else 1
        trace.step(tokens, cached if cache else more.get("no_cache", 0), 50 * output, model)
        usd += ((tokens - cached * cache) * FRESH + cached * cache * READ + 50 * output * OUTPUT) * PRICES[model]
        if tool == "poll":
            trace.tool(tool, **{"gen_ai.tool.call.arguments": "{}", "gen_ai.tool.call.result": "not yet " * 20})
        elif tool:
            trace.tool(tool, size, **({"error.type": "Timeout"} if tool == "failing" else {}))
        tokens, cached = tokens + size + 50 * output, tokens
    return trace.spans, usd


def history(pipeline, change=lambda task, labels: {}, *, earlier=None, runs=None, seed=0):
    """Most later runs are of a harmless release. Gives the dollars that `change` adds to them."""
    rng, spans, added = random.Random(seed), [], 0
    for task, counts in (runs or {"a": (60, 60), "b": (30, 30)}).items():
        for is_late in [False] * counts[0] + [True] * counts[1]:
            release = "v2" if is_late and rng.random() < 0.6 else "v1"
            labels = {"release": release, "region": rng.choice(["eu", "us", "apac"]), "user": f"u{rng.randrange(20)}"}
            run = rng.getrandbits(40), task, is_late, labels
            usual = earlier or {}
            made, usd = make_run(*run, **usual | (change(task, labels) if is_late else {}))
            spans.append(made)
            added += usd - make_run(*run, **usual)[1]
    pipeline.send(*spans)
    return added


def causes(pipeline, versus=None, **filters):
    found = explain(pipeline.store, Selection(**filters or {"since": "1d"}), versus)
    total = sum(cause.usd for cause in found.causes) + found.other_usd
    assert total == pytest.approx(found.after_usd - found.before_usd)
    return found.causes


def named(found):
    return [(one.kind, one.where.task, one.where.tool or one.where.model, one.where.labels) for one in found]


@pytest.fixture
def local(home):
    """The search is the same on both stores, so most cases need only one."""
    opened = Pipeline(home)
    yield opened
    opened.close()


@pytest.mark.parametrize(
    ("change", "kind", "tool"),
    [
        ({"steps": 3}, "steps", None),
        ({"prompt": 9000}, "prompt", None),
        ({"result": 20}, "tool_results", "read"),
        ({"fails": 4}, "tool_errors", "failing"),
        ({"polls": 12}, "loops", None),
        ({"cache": False}, "cache", None),
        ({"cache": False, "no_cache": None}, "cache", None),
        ({"output": 10}, "output", None),
        ({"model": "gpt-4.1"}, "price", None),
    ],
)
def test_each_mechanism_is_named_with_its_place_and_dollars(local, change, kind, tool):
    usd = history(local, lambda task, labels: change if (task, labels["region"]) == ("a", "eu") else {})
    found = causes(local)
    assert named(found) == [(kind, "a", tool, {"region": "eu"})]
    assert found[0].usd == pytest.approx(usd, rel=0.2)


def test_two_causes_in_one_task(pipeline, monkeypatch):
    def change(task, labels):
        return {"cache": labels["release"] != "v2", "steps": 3 if labels["region"] == "eu" else 1}

    usd = history(pipeline, change, runs={"a": (90, 90)})
    expected = [("cache", "a", None, {"release": "v2"}), ("steps", "a", None, {"region": "eu"})]
    found = causes(pipeline)
    assert sorted(named(found)) == expected
    assert sum(cause.usd for cause in found) == pytest.approx(usd, rel=0.1)
    assert [one for one in named(causes(pipeline, "release=v1", label=["release=v2"])) if one[0] == "cache"] == [
        ("cache", "a", None, {})
    ]
    monkeypatch.setattr(sample, "SAMPLE_RUNS", 160)
    sampled = causes(pipeline)
    assert sorted(named(sampled)) == expected
    assert sum(cause.usd for cause in sampled) == pytest.approx(usd, rel=0.25)


def test_a_cause_across_tasks_names_none(local):
    runs = dict.fromkeys("abc", (30, 30))
    usd = history(local, lambda task, labels: {"prompt": 8000} if labels["release"] == "v2" else {}, runs=runs)
    [cause] = found = causes(local)
    assert named(found) == [("prompt", None, None, {"release": "v2"})]
    assert cause.usd == pytest.approx(usd, rel=0.05)
    assert cause.story == "In all tasks with release `v2`, the prompt rose from 3k to 8k tokens."


def test_a_change_too_slight_for_any_one_task_is_found_in_all(local):
    usd = history(local, lambda task, labels: {"steps": 2}, runs={f"t{number}": (4, 4) for number in range(20)})
    found = causes(local)
    assert named(found) == [("steps", None, None, {})]
    assert found[0].usd == pytest.approx(usd, rel=0.25)


@pytest.mark.parametrize(("earlier", "fix"), [({"cache": False}, {"cache": True}), ({"fails": 4}, {"fails": 0})])
def test_a_fall_does_not_blame_the_release_that_came_with_it(local, earlier, fix):
    usd = history(local, lambda task, labels: fix if task == "a" else {}, earlier=earlier)
    [cause] = causes(local)
    assert (cause.where.task, cause.where.labels) == ("a", {})
    assert cause.usd == pytest.approx(usd, rel=0.2)


def test_tasks_that_come_go_and_grow(local):
    history(local, runs={"new": (0, 20), "gone": (10, 0), "grown": (20, 80), "same": (30, 33)})
    found = causes(local)
    assert named(found) == [("runs", task, None, {}) for task in ("grown", "new", "gone")]
    assert found[1].usd == pytest.approx(local.rows("SELECT sum(cost_usd) FROM runs WHERE task = 'new'")[0][0])
    assert found[2].usd < 0


def test_more_runs_of_a_costly_customer_are_not_longer_runs(local):
    history(local, runs={"a": (60, 60)})
    local.send(*(make_run(seed, "a", seed > 5, {"user": "big"}, steps=4)[0] for seed in range(50)))
    assert named(causes(local)) == [("runs", "a", None, {"user": "big"})]


def test_one_runaway_is_a_cause(local):
    history(local)
    spans, usd = make_run(1, "a", True, {}, polls=150)
    local.send(spans)
    [cause] = causes(local)
    assert (cause.kind, cause.usd) == ("loops", pytest.approx(usd, rel=0.05))
    assert "`run-1`" in cause.story


@pytest.mark.parametrize("runs", [(1, 1), (2, 5), (8, 6), (80, 90)])
def test_noise_is_no_cause(local, runs):
    history(local, runs={"a": runs, "b": runs}, seed=runs[0])
    assert causes(local) == []


def test_an_empty_side_and_bad_questions(pipeline):
    assert causes(pipeline) == []
    history(pipeline, runs={"a": (0, 2)})
    found = explain(pipeline.store, Selection())
    assert (named(found.causes), found.other_usd) == ([("runs", "a", None, {})], pytest.approx(0))
    assert found.not_known == ["There are no earlier runs to compare with."]
    for filters, versus, message in [
        ({}, "v1", "label=value"),
        ({"label": ["release=v1"]}, "release=v1", "both sides"),
        ({"since": "1d", "until": "2d"}, None, "the period is empty"),
    ]:
        with pytest.raises(TailstopError, match=message):
            explain(pipeline.store, Selection(**filters), versus)


def test_groups_add_up_and_labels_stay_text_in_csv(pipeline, tmp_path):
    teams = ["=1+1", *(f"team {number}" for number in range(8))]
    runs = [Trace(team, age_seconds=0, **{"tailstop.label.team": team}).step(1000) for team in teams]
    pipeline.send(*(run.spans for run in runs), Trace("x", age_seconds=0).step(9000).step(500, model="o3").spans)
    [(total,)] = pipeline.rows("SELECT sum(cost_usd) FROM runs")
    for by, groups in {"task": ["job"], "model": ["gpt-4.1", "o3"], "label:team": ["", *teams[:6]]}.items():
        found = over_time(pipeline.store, Selection(), by)
        assert (found.groups, sum(stack.usd for stack in found.stacks)) == (groups, pytest.approx(total))
    export_table(statement(pipeline.store, Selection(), ["label:team", "model"], None), tmp_path / "a.csv", "csv")
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text().splitlines()))
    assert sum(float(row["cost_usd"]) for row in rows) == pytest.approx(total)
    assert (rows[1]["month"], rows[1]["label:team"], rows[1]["runs"]) == (f"{datetime.now(UTC):%Y-%m}", "'=1+1", "1")
    with pytest.raises(TailstopError, match="label:NAME"):
        statement(pipeline.store, Selection(), ["team"], None)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_any_mix_of_incomplete_runs_gives_causes_that_add_up(local):
    rng, traces = random.Random(3), []
    shapes = [
        lambda run, size: run.tool("read", 50),
        lambda run, size: run.step(None, output=None),
        lambda run, size: run.step(size, model="not-priced"),
        lambda run, size: run.step(size, model=None),
        lambda run, size: run.step(size, output=0).step(2 * size).step(3 * size),
        lambda run, size: run.step(size, size).tool("a").tool("b").step(4 * size, 0).step(size // 2, 0),
        lambda run, size: run.step(None, output=None, **{"gen_ai.usage.cost": str(size / 1e5)}),
    ]
    for task in range(30):
        for age in (3600, DAY + 3600):
            shape, size = rng.choice(shapes), rng.choice([1000, 30_000])
            for _ in range(rng.choice([0, 1, 12, 12])):
                traces.append(shape(Trace(f"run-{len(traces)}", f"t{task}", age), size + rng.randrange(99)))
    local.send(*(trace.spans for trace in traces))
    assert causes(local)
    for task in range(30):
        assert all(cause.where.task == f"t{task}" for cause in causes(local, task=f"t{task}", since="1d"))
