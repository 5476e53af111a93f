import json

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tests.support.agent_spans import run_spans, send
from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.span_changes import with_attributes

HOSTILE_TASK = "[bold]x[/bold]\x1b[2J"


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    with Collector(tmp_path_factory.mktemp("home")) as collector:
        loops = [run_spans(f"stuck-{number}", 12, loop=True, ended=False) for number in range(2)]
        send(collector, run_spans("sound", 3), run_spans("odd", 1, task=HOSTILE_TASK, ended=False), *loops)
        yield collector


@pytest.fixture
def ask(filled, monkeypatch):
    monkeypatch.setenv("TAILSTOP_HOME", str(filled.home))
    return lambda *arguments: CliRunner().invoke(main, arguments, catch_exceptions=False).output


def test_runs_show_and_report_give_tables_and_json(ask):
    assert "kill requested (loop)" in ask("runs", "--where", "steps > 10")
    assert json.loads(ask("runs", "--order=-steps", "--limit=1", "--json"))["runs"][0]["steps"] == 12
    assert "`read` with the same arguments and result" in ask("show", "stuck-0")
    assert len(json.loads(ask("show", "sound", "--json"))["trajectory"]) == 7
    assert ask("report", "--task=job").splitlines()[1].split()[:6] == ["(all)", "3", "12", "12", "12", "12"]
    assert json.loads(ask("report", "--json"))["loop_rate"] == 0.5
    assert ask("show", "nobody") == 'Error: there is no run "nobody"\n'


def test_text_from_traces_reaches_the_terminal_as_text(ask):
    for printed in (ask("runs"), ask("report"), ask("show", "odd")):
        assert r"[bold]x[/bold]\x1b[2J" in printed


def test_kills_are_made_and_lifted_by_run_and_by_rule(ask, filled):
    assert "only the webhook can stop it" in ask("kill", "odd", "--by=ops", "--reason=too slow")
    assert ask("resume", "odd", "--by=ops", "--reason=my mistake") == "Resumed odd.\n"
    (resumed,) = filled.get("ceilings", id="odd")["odd"]["resumes"]
    assert (resumed["by"], resumed["reason"]) == ("ops", "my mistake")
    assert ask("resume", "--rule=loop") == "Resumed 2 runs.\n"
    assert filled.get("runs", status="killed")["total"] == 0


def test_kill_and_resume_need_no_collector(home):
    start = ("run", "--id=job", "--max-usd=1", "--", "true")
    assert tailstop(*start).returncode == 0
    assert "tailstop up" in tailstop("runs").stderr
    assert tailstop("kill", "job").returncode == 0
    assert tailstop(*start).returncode == 3
    assert tailstop("resume", "job").returncode == 0
    assert tailstop(*start).returncode == 0


@pytest.mark.parametrize("ceiling", ["--max-usd=nan", "--max-steps=-1", "--max-seconds=1e10"])
def test_an_impossible_ceiling_is_named(home, ceiling):
    result = CliRunner().invoke(main, ["resume", "job", ceiling])
    assert result.exit_code == 2
    assert f"Invalid value for '{ceiling.partition('=')[0]}'" in result.stderr


def test_reprice_says_what_a_new_price_changes_and_report_marks_estimates(home):
    with Collector(home) as collector:
        send(
            collector,
            [
                with_attributes(one, gen_ai__request__model="blue", gen_ai__response__model="blue")
                for one in run_spans("a", 2)
            ],
        )
        assert "The cost of 1 run is partly an estimate" in CliRunner().invoke(main, ["report"]).output
    (home / "tailstop.yaml").write_text("prices: [{model: blue, input_mtok: 1000, output_mtok: 0}]")
    with Collector(home):
        printed = [CliRunner().invoke(main, ["reprice", *more]).output for more in (["--dry-run"], ["--task=job"], [])]
        assert "~" not in CliRunner().invoke(main, ["report"]).output
    change = "2 steps in 1 run, from $0.015 to $2.00.\n"
    assert printed == [f"Would reprice {change}", f"Repriced {change}", "No cost changes.\n"]
