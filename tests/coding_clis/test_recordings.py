"""Recorded telemetry of the three CLIs, each with the provider's bill."""

import json
import random

import pytest

from tailstop_collector.otlp.decoding import decode
from tailstop_collector.otlp.spans import Batch
from tests.collector.normalize.building import JSON, PROTOBUF
from tests.collector.normalize.conftest import Receiver
from tests.collector.normalize.test_captures import FIGURES
from tests.support import needs

FOLDERS = sorted((needs.SHARED / "coding-clis").glob("*/"))


@pytest.mark.parametrize("shuffled", [False, True])
@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_a_recording_gives_one_run_its_bill_and_its_loop(home, folder, shuffled):
    expected = json.loads((folder / "expected.json").read_text())
    batches = [
        decode((folder / name).read_bytes(), JSON if name.endswith(".json") else PROTOBUF, signal)
        for name, signal in expected["routes"].items()
    ]
    if shuffled:
        batches = [Batch(batch.spans[first::4], logs=batch.logs) for batch in batches for first in range(4)]
        random.Random(0).shuffle(batches)
    receiver = Receiver(home)
    try:
        for batch in batches:
            receiver.ingest.submit(batch).result()
        [run] = [receiver.run(run.id) for run in receiver.runs()]
    finally:
        receiver.close()
    assert {name: getattr(run, name) for name in FIGURES} == pytest.approx({name: expected[name] for name in FIGURES})
    assert (run.looped, run.cost_estimated) == (expected["loop"], False)
