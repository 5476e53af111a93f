import json
import random

import msgspec
import pytest

from tailstop.core.config import Config
from tailstop.core.prices import Prices
from tailstop_collector.normalize.conventions import DIALECTS
from tailstop_collector.normalize.reading import read, texts
from tailstop_collector.normalize.record import Record
from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import BadRequest, Batch
from tailstop_collector.runs.assemble import Assembly
from tests.collector.normalize.building import (
    JSON,
    PROTOBUF,
    as_json,
    as_protobuf,
    chat,
    log,
    new_trace,
    pairs,
    request,
)
from tests.collector.normalize.test_captures import FOLDERS, spans_in

EVERY_TYPE = {
    "text": "é",
    "empty": "",
    "zero": 0,
    "no": False,
    "real": 0.5,
    "list": [1, ["a"]],
    "map": {"a": {"b": -1}},
}
ODD_VALUES = [None, True, -1, 2**63, 1e300, "", '"', "x", "[]", "{}", "null", [], {}, [[]], {"type": []}, [{"a": None}]]


def plain(batch):
    return [(*msgspec.structs.astuple(span)[:-1], span.source.resource, span.source.scope) for span in batch.spans]


@pytest.mark.parametrize("count", [1, 100])
def test_protobuf_and_json_give_the_same_spans(count):
    spans = [chat(new_trace(), 0, 1, more=EVERY_TYPE, failed=n % 2, resource=EVERY_TYPE) for n in range(count)]
    spans[0] |= {"events": [{"name": "e", "timeUnixNano": "5", "attributes": pairs(EVERY_TYPE)}], "parentSpanId": ""}
    spans[-1]["status"]["message"] = "broke"
    batch = decode(as_protobuf(spans), PROTOBUF)
    assert plain(batch) == plain(decode(as_json(spans), JSON))
    assert len(batch.spans) == count and batch.spans[0].attributes.items() >= EVERY_TYPE.items()


def test_a_log_record_has_one_id_in_both_encodings():
    logs = [log(0, {"event.name": "codex.tool_result", **EVERY_TYPE})]
    assert plain(decode(as_protobuf(logs), PROTOBUF, "logs")) == plain(decode(as_json(logs), JSON, "logs")) != []


def test_json_takes_either_case_numbers_as_strings_and_unknown_keys():
    sent = chat("AB" * 16, 0, 1) | {"future": {"a": 1}, "status": {"code": "STATUS_CODE_ERROR"}, "endTimeUnixNano": 7}
    sent["attributes"] = [{"key": "n", "value": {"intValue": "12"}}, {"key": "r", "value": {"doubleValue": "Infinity"}}]
    [span] = decode(as_json([sent]), JSON).spans
    assert (span.trace_id, span.failed, span.end_ns, span.attributes) == (
        "ab" * 16,
        True,
        7,
        {"n": 12, "r": float("inf")},
    )


@pytest.mark.parametrize("count", [3, 100])
def test_one_bad_string_costs_no_span(count):
    spans = [chat(new_trace(), 0, 1, more={"text": text}) for text in ["a\0b", "HALF", *["😀\\ud83d"] * (count - 2)]]
    for content_type, body in (
        (JSON, as_json(spans).replace(b"HALF", rb"\ud83d")),
        (JSON, as_json(spans).replace(b"HALF", b"\xed\xa0\xbd")),
        (PROTOBUF, as_protobuf(spans).replace(b"HALF", b"\xed\xa0\xbd!")),
    ):
        found = [span.attributes["text"] for span in decode(body, content_type).spans]
        assert len(found) == count and found[1].startswith("\ufffd") and found[::2][:2] == ["a\0b", "😀\\ud83d"]


@pytest.mark.parametrize("count", [1, 100])
def test_one_bad_span_is_rejected_alone(count):
    good = [chat(new_trace(), 0, 1) for _ in range(count)]
    no_ids = [chat("0" * 32, 0, 1), chat("abcd", 0, 1), chat(new_trace(), 0, 1) | {"spanId": ""}]
    misshapen = chat(new_trace(), 0, 1) | {"startTimeUnixNano": "noon"}
    batch = decode(as_json([*no_ids, misshapen, *good]), JSON)
    assert (len(batch.spans), batch.rejected) == (count, 4)
    cut = as_protobuf([*good, *no_ids, chat(new_trace(), 0, 1, more={"k": "CUT"})]).replace(b"\x03CUT", b"\x7fCUT")
    batch = decode(cut, PROTOBUF)
    assert (len(batch.spans), batch.rejected) == (count, 4)


def mutated(value, chance):
    if chance.random() < 0.03:
        return chance.choice(ODD_VALUES)
    if isinstance(value, dict):
        return {key: mutated(item, chance) for key, item in value.items() if chance.random() > 0.01}
    if isinstance(value, list):
        return [mutated(item, chance) for item in value]
    if isinstance(value, str) and value[:1] in ("[", "{") and chance.random() < 0.7:
        try:
            return json.dumps(mutated(json.loads(value), chance))
        except ValueError:
            return value[: chance.randrange(len(value))]
    return value


def take(batch):
    """Raises our own faults, and checks that the records can be stored."""
    records, details = read(batch, Config(), Prices())
    assert msgspec.msgpack.decode(msgspec.msgpack.encode(records), type=list[Record]) == records
    assert all(0 < record.start_ns <= record.end_ns < 2**63 for record in records)
    assert all(isinstance(text, str) for detail in details for text in texts(json.loads(detail)))
    Assembly().add(records)
    return len(records)


def test_damaged_requests_are_read_or_refused_with_a_cause():
    chance, taken = random.Random(1), 0
    spans = [chat(new_trace(), 0, 1, more=EVERY_TYPE) for _ in range(40)]
    small, wire = request(spans[:2]), as_protobuf(spans)
    for _ in range(300):
        damaged = bytearray(wire)
        for _ in range(3):
            damaged[chance.randrange(len(wire))] = chance.randrange(256)
        for body, content_type in ((json.dumps(mutated(small, chance)).encode(), JSON), (bytes(damaged), PROTOBUF)):
            try:
                taken += take(decode(body, content_type))
            except BadRequest as error:
                assert "OTLP" in str(error)
    assert taken > 1000


@pytest.mark.parametrize("seed", range(4))
def test_attributes_of_any_type_and_shape_are_read(seed):
    chance = random.Random(seed)
    keys = sorted({key for dialect in DIALECTS for names in msgspec.structs.astuple(dialect.keys) for key in names})
    keys += ["otel.events", "tailstop.guard", "tailstop.run.id", "tailstop.mark", "tailstop.cost.nanos", "error.type"]
    spans = [span for folder in FOLDERS.values() for span in spans_in(folder)]
    for span in spans:
        span.attributes = {key: mutated(value, chance) for key, value in span.attributes.items()}
        span.attributes |= {key: chance.choice(ODD_VALUES) for key in chance.sample(keys, 6)}
    assert take(Batch(spans)) == len(spans)
