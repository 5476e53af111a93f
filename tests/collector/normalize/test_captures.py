"""Real exports of instrumentation libraries, each with the figures that the scripted model really served."""

import itertools
import json
import random
from pathlib import Path

import pytest
from msgspec.structs import asdict, replace

from tailstop.core.config import Config
from tailstop.core.events import Step, ToolCall
from tailstop.core.prices import Prices
from tailstop_collector.normalize.reading import read, texts
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import Batch
from tailstop_collector.runs.assemble import Assembly
from tests.collector.normalize.building import JSON, PROTOBUF
from tests.support import needs

CAPTURES = Path(__file__).parent / "captures"
FOLDERS = {
    folder.name: folder
    for root in (needs.SHARED / "dialects", CAPTURES)
    for folder in sorted(root.glob("*/"))
    if (folder / "expected.json").exists()
}
FIGURES = (
    "steps",
    "tool_calls",
    "input_tokens",
    "cache_read_tokens",
    "cache_write_tokens",
    "output_tokens",
    "cost_usd",
)


def spans_in(folder):
    files = sorted(folder.glob("0*"))
    return [
        span for file in files for span in decode(file.read_bytes(), JSON if file.suffix == ".json" else PROTOBUF).spans
    ]


def expected_in(folder):
    expected = json.loads((folder / "expected.json").read_text())
    return {name: expected[name] for name in FIGURES if expected[name] is not None}


def assert_expected(ingest, spans_by_folder):
    assert len(ingest.runs()) == len(spans_by_folder)
    for name, spans in spans_by_folder.items():
        traces = [span.trace_id for span in spans]
        sql = "SELECT DISTINCT run_id FROM spans WHERE counted AND trace_id IN (SELECT unnest($traces))"
        [(run_id,)] = ingest.rows(sql, traces=traces)
        run, expected = ingest.run(run_id), expected_in(FOLDERS[name])
        assert {figure: getattr(run, figure) for figure in expected} == pytest.approx(expected), name
        assert run.cost_usd > 0 and run.task != "unknown" and not run.flags, name


@pytest.mark.parametrize("seed", range(3))
def test_every_capture_gives_its_figures_whatever_the_order_batching_resends_and_restarts(ingest, seed):
    by_folder, chance = {name: spans_in(folder) for name, folder in FOLDERS.items()}, random.Random(seed)
    spans = [span for each in by_folder.values() for span in each]
    if seed:
        spans += chance.sample(spans, len(spans) // 4)
        chance.shuffle(spans)
    restart_at = chance.randrange(len(spans))
    while spans:
        size = chance.randint(1, 40)
        ingest.ingest.submit(Batch(spans[:size])).result()
        spans = spans[size:]
        if len(spans) <= restart_at:
            ingest.restart()
            restart_at = -1
    assert_expected(ingest, by_folder)


@pytest.mark.parametrize("name", FOLDERS)
def test_events_do_not_depend_on_the_order_of_arrival(name):
    def events(records):
        assembly = Assembly()
        for record in records:
            assembly.add([record])
        return assembly.events, assembly.summary()

    records, _ = read(Batch(spans_in(FOLDERS[name])), Config(), Prices())
    first = events(records)
    for seed in range(10):
        assert events(random.Random(seed).sample(records, len(records))) == first


@pytest.mark.parametrize("name", [folder.name for folder in sorted(CAPTURES.glob("*/"))])
def test_tool_calls_reach_the_loop_facts_with_their_arguments_and_results(name):
    records, details = read(Batch(spans_in(FOLDERS[name])), Config(), Prices())
    assembly = Assembly()
    assembly.add(records)
    calls = [event for event in assembly.events if isinstance(event, ToolCall)]
    assert [call.tool for call in calls] == ["get_weather", "get_time"]
    assert len({0, *(call.arguments for call in calls), *(call.result for call in calls)}) == 5
    steps = [event for event in assembly.events if isinstance(event, Step)]
    assert [step.tools_asked for step in steps] == [1, 1, 0]
    assert steps[0].user_message and steps[2].reply
    last = max((record for record in records if record.counted), key=lambda record: record.start_ns)
    prompt, reply = texts(json.loads(details[records.index(last)]))
    assert "Paris" in prompt and "18 degrees" in reply


def calls_in(name):
    """The capture's spans, and those of them that count as its steps."""
    spans = spans_in(FOLDERS[name])
    records, _ = read(Batch(spans), Config(), Prices())
    Assembly().add(records)
    steps = {record.span_id for record in records if record.counted and record.kind == "step"}
    return spans, sorted((span for span in spans if span.span_id in steps), key=lambda span: span.start_ns)


def renamed(span, old_id, new_id):
    text = json.dumps(span.attributes)
    return json.loads(text.replace(old_id, new_id) if old_id and new_id else text)


@pytest.mark.parametrize("nested", [True, False])
def test_any_two_libraries_that_saw_the_same_calls_count_them_once(nested):
    """Lays the call spans of one capture over those of another that has the same model."""
    complete = {name: calls_in(name) for name in FOLDERS if len(expected_in(FOLDERS[name])) == len(FIGURES)}
    prices, pairs = Prices(), 0
    for (name, (spans, calls)), (other, (_, copies)) in itertools.permutations(complete.items(), 2):
        expected = expected_in(FOLDERS[name])
        if expected != expected_in(FOLDERS[other]) or (not nested and copies[0].source.scope in str(spans)):
            continue
        ids = [[record.response_id for record in read(Batch(each), Config(), prices)[0]] for each in (copies, calls)]
        laid = [
            replace(
                call,
                span_id=copy.span_id,
                parent_id=call.span_id if nested else call.parent_id,
                name=copy.name,
                source=copy.source,
                attributes=renamed(copy, *both),
            )
            for call, copy, *both in zip(calls, copies, *ids, strict=True)
        ]
        assembly = Assembly()
        assembly.add(read(Batch(spans + laid), Config(), prices)[0])
        run = asdict(assembly.summary()) | {"cost_usd": assembly.summary().cost_nanos / 1e9}
        assert {figure: run[figure] for figure in FIGURES} == pytest.approx(expected), (name, other)
        pairs += 1
    assert pairs >= 10
