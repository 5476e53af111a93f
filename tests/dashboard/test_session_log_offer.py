import shlex

from click.testing import CliRunner

from tailstop.coding_clis import CLIS
from tailstop_cli.main import main
from tests.coding_clis.written_logs import claude_session, write
from tests.dashboard.test_pages import Page


def test_the_empty_dashboard_offers_a_command_that_imports_the_users_sessions(collector, tmp_path, monkeypatch):
    user = tmp_path / "Zoë's home"
    (user / ".codex/sessions").mkdir(parents=True)
    monkeypatch.setenv("HOME", str(user))
    monkeypatch.setenv("TAILSTOP_URL", collector.url)
    for cli in CLIS:
        monkeypatch.delenv(cli.folder_variable)
    assert not any("tailstop import" in code.value for code in Page().app.code)

    write(user / ".claude/projects/-shop/talk.jsonl", claude_session("talk", steps=2))
    about, command = Page().app.code[0].value.splitlines()
    assert "Claude Code" in about and "Codex" not in about
    assert CliRunner().invoke(main, shlex.split(command)[1:]).exit_code == 0
    assert collector.get("runs/talk")["steps"] == 2
