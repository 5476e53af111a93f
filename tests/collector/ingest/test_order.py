"""A run's figures are a function of its set of spans."""

import random

import pytest
from msgspec import structs

from tailstop_collector.analytics.history import stored_events
from tailstop_collector.ingest import changeset, write_queue
from tests.support.agent_spans import run_spans
from tests.support.span_changes import child_of, http_call, shifted, unnamed

NO_KILLS = 'rules: [{name: loop, when: "steps < 0", then: alert}]'


def mixed_spans(rng):
    spans = []
    for number in range(8):
        run = list(run_spans(f"run-{number}", rng.randint(1, 12), loop=rng.random() < 0.4, ended=number != 0))
        steps = run[:-1:2]
        extra = [child_of(step) for step in steps if number % 2] + [http_call(rng.choice(run))]
        if number % 4 == 1:
            run, extra = unnamed(run), unnamed(extra)
        elif number % 4 == 2:  # only the root names the run
            run = [*unnamed(run[:-1]), run[-1]]
        spans += run + extra
    for minutes in (0, 8, 16):
        call = unnamed(run_spans("", 1, age_seconds=3000, **{"session.id": "chat"}))[0]
        spans.append(shifted({**call, "parentSpanId": ""}, 60 * minutes))
    return spans


def everything(pipeline):
    runs = pipeline.store.runs(order="id")
    return {
        "runs": [structs.replace(run, flags=[], looped=False) for run in runs],
        "trajectories": [pipeline.store.trajectory(run.id, 1000) for run in runs],
        "uses": pipeline.rows("SELECT id, model_use, tool_use, repeats FROM runs ORDER BY id"),
        "events": sorted((run.id, events) for run, events in stored_events(pipeline.store)),
        "spans": pipeline.rows("SELECT run_id, span_id, counted FROM spans ORDER BY 1, 2"),
    }


def send_in_pieces(pipeline, rng, spans, restarts):
    while spans:
        size = rng.randint(1, 25)
        piece, spans = spans[:size], spans[size:]
        pipeline.send(piece)
        if restarts and rng.random() < 0.2:
            restarts -= 1
            pipeline.restart()


@pytest.mark.parametrize("seed", range(4))
def test_figures_do_not_depend_on_order_batching_resends_or_restarts(pipeline, home, new_store, monkeypatch, seed):
    rng = random.Random(seed)
    spans = mixed_spans(rng)
    pipeline.restart(NO_KILLS)
    pipeline.send(spans)
    expected = everything(pipeline)
    assert len(expected["runs"]) == 9

    pipeline.close()
    (home / "store").rename(home / "first")
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    monkeypatch.setattr(changeset, "MAX_OPEN_WEIGHT", rng.choice([1, 60, 10_000]))
    pipeline.open()
    again = spans + rng.sample(spans, len(spans) // 4)
    rng.shuffle(again)
    send_in_pieces(pipeline, rng, again, restarts=2)
    assert everything(pipeline) == expected


def test_long_open_runs_that_do_not_fit_in_memory_give_the_same_figures(pipeline, home, new_store, monkeypatch):
    rng = random.Random(0)
    runs = [list(run_spans(f"run-{number}", 90, loop=number == 1, ended=number != 0)) for number in range(3)]
    runs[2] += [child_of(runs[2][2]), runs[2][4]]  # a late copy of an early call, and a resend
    pipeline.restart(NO_KILLS)
    pipeline.send([span for run in runs for span in run])
    expected = everything(pipeline)

    pipeline.close()
    (home / "store").rename(home / "first")
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    monkeypatch.setattr(changeset, "MAX_OPEN_WEIGHT", 220)
    pipeline.open()
    for first in range(0, 190, 14):
        piece = [span for run in runs for span in run[first : first + 14]]
        pipeline.send(rng.sample(piece, len(piece)))
    assert everything(pipeline) == expected


def test_a_request_of_very_many_runs_is_stored_in_parts_with_the_same_result(pipeline, home, new_store, monkeypatch):
    def with_text():
        spans = pipeline.rows("SELECT run_id, span_id FROM spans ORDER BY 1, 2")
        return everything(pipeline), [pipeline.store.span(*span) for span in spans[::10]]

    spans = mixed_spans(random.Random(0))
    pipeline.restart(NO_KILLS)
    pipeline.send(spans)
    expected = with_text()

    pipeline.close()
    (home / "store").rename(home / "first")
    monkeypatch.setenv("TAILSTOP_STORE", new_store())
    monkeypatch.setattr(write_queue, "RUNS_AT_ONCE", 8)
    pipeline.open()
    pipeline.send(spans)
    assert with_text() == expected


@pytest.mark.parametrize("seed", range(2))
def test_verdicts_do_not_depend_on_batching_or_restarts(pipeline, seed):
    pipeline.send(run_spans("whole", 30, loop=True, ended=False))
    send_in_pieces(pipeline, random.Random(seed), list(run_spans("pieces", 30, loop=True, ended=False)), restarts=0)
    spans = list(run_spans("restarted", 30, loop=True, ended=False))
    for part in (spans[: 3 + seed], spans[3 + seed : 7], spans[7:]):
        pipeline.send(part)
        pipeline.restart()

    whole, *others = (pipeline.run(run_id) for run_id in ("whole", "pieces", "restarted"))
    assert whole.kill and whole.flags
    assert [(run.kill, run.flags, run.story) for run in others] == [(whole.kill, whole.flags, whole.story)] * 2
