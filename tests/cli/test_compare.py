import json

import numpy as np
import openai
import pytest

import tailstop as sdk
from tailstop.testing import ScriptedModel
from tailstop_collector.analytics.compare import Sample, figures_of
from tests.support.agent_spans import STEP_USD, run_spans, send
from tests.support.collector import Collector
from tests.support.commands import tailstop


def release(name, lengths, **options):
    return [
        run_spans(f"{name}-{n}", steps, **{"tailstop.label.release": name}, **options)
        for n, steps in enumerate(lengths)
    ]


@pytest.fixture(scope="module")
def collector(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home")) as started:
        usual = [2, 3, 4, 5] * 10
        send(started, *release("v1", usual), *release("same", usual), *release("v2", [2 * steps for steps in usual]))
        send(started, *release("few", [30] * 3, task="other"))
        yield started


def compare(collector, *arguments):
    return tailstop("compare", *arguments, env={"TAILSTOP_HOME": str(collector.home)})


def test_a_sure_regression_exits_with_3_and_names_its_figures(collector):
    done = compare(collector, "release=v2", "release=v1")

    assert done.returncode == 3
    assert "release=v2 is surely more than 10% worse than release=v1, in mean(steps), p50(steps)" in done.stdout


def test_the_figures_have_intervals_around_them(collector):
    found = json.loads(compare(collector, "release=same", "release=v1", "--json").stdout)

    figures = {figure["name"]: figure["first"] for figure in found["figures"]}
    assert (found["worse"], found["first"]["runs"]) == (False, 40)
    assert figures["p50(steps)"] == {"value": 3, "low": 3, "high": 4}
    assert figures["p99(steps)"]["high"] is None
    assert figures["mean(cost_usd)"]["value"] == pytest.approx(3.5 * STEP_USD)
    assert figures["success_rate"] == pytest.approx({"value": 1, "low": 0.9124, "high": 1}, abs=1e-4)


@pytest.mark.parametrize(("first", "second", "worse_by"), [("v1", "v2", 0), ("same", "v1", 0), ("v2", "v1", 1.5)])
def test_a_gain_no_change_or_a_loss_that_is_allowed_passes(collector, first, second, worse_by):
    assert not collector.get("compare", first=f"release={first}", second=f"release={second}", worse_by=worse_by)[
        "worse"
    ]


def test_too_few_runs_are_not_judged(collector):
    done = compare(collector, "release=few", "release=v1")

    assert done.returncode == 0 and "Too few runs" in done.stdout and "different mixes of tasks" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "named"),
    [(["release=v3", "release=v1"], '"release=v3"'), (["v2", "v1"], '"v2"'), (["a=b", "a=c", "--worse-by=10"], "10%")],
)
def test_bad_input_is_named_and_does_not_pass_the_gate(collector, arguments, named):
    done = compare(collector, *arguments)

    assert done.returncode in (1, 2) and named in done.stderr


def test_it_reads_a_home_with_no_collector(home):
    sdk.init()
    with ScriptedModel() as model, openai.OpenAI(base_url=model.base_url) as client:
        for name, steps in [("v1", 1), ("v2", 3)] * 12:
            with sdk.run("refund", labels={"release": name}):
                for number in range(steps):
                    client.responses.create(model="gpt-4.1", input=f"Question {number}")
    sdk.shutdown()

    assert tailstop("compare", "release=v2", "release=v1", "--task=refund").returncode == 3


@pytest.mark.parametrize("sizes", [(15, 15), (12, 300), (300, 12)])
def test_halves_of_one_heavy_tailed_set_seldom_raise_an_alarm(sizes):
    dice = np.random.default_rng(1)

    def sample(size):
        steps = np.ceil(dice.lognormal(1, 1.2, size))
        return Sample(
            steps, steps**2 * dice.lognormal(-6, 0.5, size), 1.0 * (steps > 20), 1.0 * (dice.random(size) < 0.3)
        )

    alarms = sum(any(figure.worse for figure in figures_of(*map(sample, sizes), worse_by=0)) for _ in range(100))

    assert alarms <= 5
