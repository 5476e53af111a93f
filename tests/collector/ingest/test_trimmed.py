"""A trimmed run either gives what the whole run gives, or asks for the whole run."""

import random

import pytest
from msgspec import structs

from tailstop.core.config import Config
from tailstop.core.identity import OWNER_LABEL
from tailstop.core.runs import KillRecord
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.judging import Judging
from tailstop_collector.runs.state import Tracked, pack_memo
from tailstop_collector.runs.trimmed import NeedsWholeRun

SECOND = 10**9
CONFIG = Config()
JUDGING = Judging(CONFIG, {}, ledger=None)  # runs that are not live ask nothing of it


def span(name, kind, second, parent="root", seconds=1, trace="t", **more):
    times = second * SECOND, (second + seconds) * SECOND
    return Record(trace, name, parent, kind, *times, False, kind, "run", "task", {}, "", **{"library": "a", **more})


def step(number, **more):
    counts = {"input_tokens": 100 + number, "output_tokens": 5, "cost_nanos": number, "metered": True}
    return span(**{"name": f"s{number}", "kind": "step", "second": 2 * number, "model": "m", **counts, **more})


def random_run(rng):
    """Spans in about the order of their ends, with a few that come much later."""
    tools, content, ids, copies, logs, turns = (rng.random() < 0.5 for _ in range(6))
    bare, spans, parent, trace, began = rng.random() < 0.3, [], "root", "t", 0
    for number in range(200):
        where = {"parent": parent, "trace": trace}
        told = {"asked": (("read", number % 7 + 1),), "tools_asked": 1, "answers": (number % 5 + 1,)} if content else {}
        response_id = f"r{rng.randrange(number + 1) if rng.random() < 0.02 else number}" if ids else ""
        worker = f"w{rng.randrange(3)}" if rng.random() < 0.1 else ""
        spans.append(step(number, response_id=response_id, worker=worker, **where, **({} if logs else told)))
        if logs:
            spans.append(span(f"m{number}", "other", 2 * number, f"s{number}", trace=trace, message="choice", **told))
        if copies and rng.random() < 0.5:
            above = rng.choice([parent, f"s{number}"])
            spans.append(step(number, name=f"c{number}", library="b", parent=above, trace=trace))
        if tools:
            known = {} if bare else {"arguments": number % 7 + 1, "result": number % 5 + 1}
            spans.append(span(f"t{number}", "tool", 2 * number + 1, tool="read", **where, **known))
        if turns and rng.random() < 0.1:
            if rng.random() < 0.9:
                kind, above = rng.choice(["agent", "other"]), rng.choice(["", "root"])
                spans.append(span(parent, kind, 2 * began, above, 2 * (number - began) + 2, trace, agent="a"))
            parent, trace, began = f"p{number}", rng.choice(["t", f"t{number}"]), number + 1
    spans += rng.sample(spans, 3)
    delays = [rng.choice([rng.random() * 4] * 60 + [rng.random() * 300, -rng.random() * 60]) for _ in spans]
    return [spans[place] for place in sorted(range(len(spans)), key=lambda place: place + delays[place])]


def add(run, records):
    recounted = run.add([structs.replace(one) for one in records if (one.trace_id, one.span_id) not in run.assembly])
    JUDGING.catch_up(run)
    return sorted((one.span_id, one.counted) for one in recounted), run.row(CONFIG, 0)


def new_run():
    run = Tracked("run", 0)
    run.memo.kill = KillRecord("rule", "", 70, False)
    return run


@pytest.mark.parametrize("seed", range(24))
def test_trimming_changes_no_row(seed):
    rng = random.Random(seed)
    spans, whole, trimmed = random_run(rng), new_run(), new_run()
    while spans:
        size = rng.randint(1, 8)
        piece, spans = list({one.span_id: one for one in spans[:size]}.values()), spans[size:]
        stored, memo = list(map(structs.replace, whole.records)), pack_memo(trimmed.memo, ended=False)
        expected = add(whole, piece)
        try:
            found = add(trimmed, piece)
        except NeedsWholeRun:
            trimmed = Tracked("run", 0, memo=memo)
            trimmed.restore(stored)
            found = add(trimmed, piece)
        assert found == expected
        trimmed.trim()


@pytest.mark.parametrize("own_traces", [False, True])
def test_a_run_whose_spans_come_nearly_in_order_stays_small_and_is_never_read_again(own_traces):
    run = new_run()
    for first in range(0, 1000, 2):
        for number in (first + 1, first):
            add(run, [step(number, response_id=f"r{number}", trace=f"t{number}" if own_traces else "t")])
        run.trim()
    assert run.summary.steps == run.spans == 1000
    assert run.assembly.held_spans < 50 and len(run.assembly.events) < 120 and len(run.records) < 20


def test_an_unguarded_call_that_was_trimmed_still_makes_the_spans_charge_the_run():
    run, guarded = new_run(), {"guard": "sdk", "naming": "named", "labels": {OWNER_LABEL: "ann"}}
    add(run, [structs.replace(step(number), **({} if number == 1 else guarded)) for number in range(100)])
    run.trim()
    run.memo.live = True
    assert run.assembly.trimmed and run.summary.guarded and run.is_charged_by_spans
