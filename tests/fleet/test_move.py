from contextlib import closing

from click.testing import CliRunner

from tailstop.ledger import BudgetUse, GetRuns
from tailstop_cli.main import main
from tests.collector.ingest.test_order import everything
from tests.support.agent_spans import run_spans
from tests.support.pipeline import Pipeline
from tests.support.span_changes import unnamed

CONFIG = "budgets: [{name: daily, per: team, every: day, max_usd: 200}]"
BLUE = {"tailstop.label.team": "blue"}


def move(env):
    return CliRunner().invoke(main, ["move"], env=env, catch_exceptions=False)


def test_runs_budgets_and_kills_reach_the_fleet_once_however_often_they_are_moved(home, databases, join):
    going, done = list(run_spans("going", 4, **BLUE)), list(run_spans("done", 3, **BLUE))
    with closing(Pipeline(home, CONFIG)) as machine:
        machine.send(done, going[:2], run_spans("stuck", 20, loop=True, ended=False))
        expected = everything(machine)
        assert "stop it" in move(databases).stderr

    assert move(databases).stdout.split()[:4] == ["runs", "3", "spans", "49"]
    assert move(databases).exit_code == 0
    fleet = join(CONFIG)
    assert everything(fleet) == expected
    assert fleet.store.span("done", done[3]["spanId"]).output == "page 1"
    assert fleet.ledger.do(GetRuns(["stuck"]))["stuck"].kill.rule == "loop"
    assert fleet.ledger.do(BudgetUse())[0].steps == 4

    fleet.send(unnamed(going[4:6]))
    fleet.writer.set_outcome("done", "failure")
    with closing(Pipeline(home, CONFIG)) as machine:
        machine.send(going[2:4])
    assert move(databases).exit_code == 0
    assert (fleet.run("going").steps, fleet.run("done").outcome, fleet.store.count()) == (3, "failure", 3)


def test_move_says_what_it_lacks(home, databases):
    assert "say where to" in move({}).stderr
    assert "nothing to move" in move(databases).stderr
