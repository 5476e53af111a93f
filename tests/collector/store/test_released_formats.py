"""A home that was written in format 1. It is never made again: a later format has to migrate it."""

import tarfile
from contextlib import closing
from pathlib import Path

import pytest

from tailstop.ledger import BudgetUse, GetRuns
from tests.support.agent_spans import STEP_USD, run_spans
from tests.support.pipeline import Pipeline


def test_format_1_opens_whole_and_its_runs_go_on(home):
    with tarfile.open(Path(__file__).with_name("home-format-1.tar.xz")) as archive:
        archive.extractall(home, filter="data")
    with closing(Pipeline(home, (home / "tailstop.yaml").read_text())) as pipeline:
        sound = pipeline.run("sound")
        assert (sound.steps, sound.outcome, sound.labels) == (3, "success", {"team": "blue"})
        assert sound.cost_usd == pytest.approx(3 * STEP_USD)
        tool = next(entry for entry in pipeline.store.trajectory("sound") if entry.kind == "tool")
        assert pipeline.store.span("sound", tool.span_id).attributes["gen_ai.tool.call.result"] == "page 0"
        assert (pipeline.run("stuck").kill.rule, pipeline.run("stuck").kill.step) == ("loop", 5)

        guarded = pipeline.ledger.do(GetRuns(["guarded"]))["guarded"]
        assert (guarded.spent.nanos, guarded.ceilings.max_usd, guarded.kill.reason) == (10**8, 1, "enough")
        (team,) = pipeline.ledger.do(BudgetUse())
        assert team.cost_usd == pytest.approx(0.1 + 3 * STEP_USD)

        pipeline.send(run_spans("open", 2, loop=True, ended=False))
        assert pipeline.run("open").steps == 5
