import os
from unittest import mock

import pytest
from click.testing import CliRunner

from tailstop.ledger import Ceilings, Resume
from tailstop.sdk.runs import RunEntry
from tailstop_cli.drill import checks
from tailstop_cli.main import main
from tailstop_cli.supervisor import routing, supervising, tree
from tests.support.collector import Collector
from tests.support.commands import tailstop


def test_it_passes_marks_its_webhook_and_leaves_the_figures_alone(home, receiver):
    shared = "budgets: [{name: all, per: run, every: day, max_usd: 5}]\n"
    with Collector(home, receiver.config + shared) as collector:
        drill = tailstop("drill")
        assert drill.returncode == 0, drill.stdout + drill.stderr
        assert [line[:2] for line in drill.stdout.splitlines()] == ["ok"] * 5
        assert receiver.wait_for("run.killed")["drill"] is True
        assert collector.get("tail")["runs"] == 0
        assert collector.get("budgets")["budgets"] == []


def unhook(patch, receiver, home):
    patch.setattr(routing, "python_environment", lambda scope: {})


def spare_detached_workers(patch, receiver, home):
    patch.setattr(tree.ProcessTree, "end", lambda self: self._first.kill())
    patch.setattr(tree.ProcessTree, "add", lambda self, pid: setattr(self, "_first", tree.psutil.Process(pid)))


def keep_holds(patch, receiver, home):
    end = RunEntry.end
    patch.setattr(RunEntry, "end", lambda self, error, abandon_holds: end(self, error))
    patch.setattr(tree.ProcessTree, "end", lambda self: [member.kill() for member in self.follow()])


def forget_kills(patch, receiver, home):
    restart = checks.Drill._restart_is_refused

    def forgetful(self, command):
        self._ledger.do(Resume(self._run.id, by="a fault", ceilings=Ceilings(max_steps=6)))
        return restart(self, command)

    patch.setattr(checks.Drill, "_restart_is_refused", forgetful)


def refuse_webhooks(patch, receiver, home):
    receiver.status = 500
    (home / "tailstop.yaml").write_text(receiver.config)


@pytest.mark.parametrize(
    ("breakage", "check"),
    [
        (unhook, "retries stop"),
        (spare_detached_workers, "workers end"),
        (keep_holds, "holds settle"),
        (forget_kills, "a restart does not revive the run"),
        (refuse_webhooks, "the webhook arrives"),
    ],
)
def test_each_check_fails_when_its_part_is_broken(home, receiver, monkeypatch, breakage, check):
    monkeypatch.setattr(tree, "TERMINATE_SECONDS", 0.3)
    monkeypatch.setattr(supervising, "WIND_UP_SECONDS", 0)
    breakage(monkeypatch, receiver, home)
    with mock.patch.dict(os.environ):
        drill = CliRunner().invoke(main, ["drill"])
    assert drill.exit_code == 1
    assert f"FAILED {check}" in drill.output
