from contextlib import closing

import pytest

from tailstop_collector.ingest.reprice import reprice
from tests.collector.store.test_released_formats import unpack
from tests.support.agent_spans import MODEL, STEP_USD, run_spans
from tests.support.pipeline import Pipeline
from tests.support.span_changes import with_attributes

DEAR = f"prices: [{{model: {MODEL}, input_mtok: 1000, output_mtok: 0}}]"  # a step of 1,000 tokens costs $1


def again(pipeline, where="true", dry_run=False):
    return reprice(pipeline.store, pipeline.writer, where, {}, dry_run=dry_run)


def test_stored_runs_take_the_new_price_and_keep_it(pipeline):
    pipeline.send(run_spans("a", 3), run_spans("b", 2))
    pipeline.restart(DEAR)

    foreseen = again(pipeline, "id = 'a'", dry_run=True)
    assert pipeline.run("a").cost_usd == pytest.approx(3 * STEP_USD)
    done = again(pipeline, "id = 'a'")
    assert done == foreseen
    assert (done.runs, done.steps, done.before_usd, done.after_usd) == (1, 3, pytest.approx(3 * STEP_USD), 3)

    pipeline.restart()
    pipeline.writer.rebuild()
    assert (pipeline.run("a").cost_usd, pipeline.run("b").cost_usd) == (3, pytest.approx(2 * STEP_USD))
    assert [entry.cost_usd for entry in pipeline.store.trajectory("a") if entry.kind == "step"] == [1, 1, 1]
    assert pipeline.rows("SELECT model_cost_usd FROM run_models WHERE id = 'a'") == [(3,)]
    assert (again(pipeline).runs, again(pipeline).runs) == (1, 0)


def test_a_new_price_kills_no_run_for_its_past(pipeline):
    pipeline.send(run_spans("open", 3, ended=False))
    pipeline.restart(DEAR + "\nrules: [{name: dear, when: cost_usd > 2, then: kill}]")
    again(pipeline)

    assert (pipeline.run("open").cost_usd, pipeline.run("open").status) == (3, "running")


def test_a_guess_becomes_exact_and_the_tier_that_was_served_still_counts(pipeline):
    step, *rest = run_spans("a", 1)
    names = {"gen_ai__request__model": "blue", "gen_ai__response__model": "blue"}
    pipeline.send([with_attributes(step, gen_ai__response__service_tier="priority", **names), *rest])
    assert pipeline.run("a").cost_estimated
    pipeline.restart("prices: [{model: blue, same_as: gpt-5.4}]")
    again(pipeline)

    run = pipeline.run("a")
    assert (run.cost_usd, run.cost_estimated) == (pytest.approx((1000 * 5 + 100 * 30) / 1e6), False)


def test_a_step_of_format_1_changes_only_when_the_user_prices_its_model(home):
    unpack("home-format-1.tar.xz", home)
    with closing(Pipeline(home)) as pipeline:
        assert again(pipeline, "id = 'sound'").runs == 0
        pipeline.restart(DEAR)
        assert again(pipeline, "id = 'sound'").runs == 1
        assert pipeline.run("sound").cost_usd == 3
