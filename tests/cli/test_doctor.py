import json

import pytest

from tests.support.collector import Collector
from tests.support.commands import tailstop
from tests.support.waiting import free_port


@pytest.fixture
def doctor(home, tmp_path):
    """The exit status, and the findings that are not `ok`, as text."""
    home.chmod(0o700)

    def examine(**env):
        done = tailstop("doctor", "--json", env={"HOME": str(tmp_path), **env}, cwd=tmp_path)
        findings = json.loads(done.stdout)["findings"]
        return done.returncode, ["{check}: {text} {advice}".format(**one) for one in findings if one["level"] != "ok"]

    return examine


def test_a_new_machine_lacks_only_a_collector(doctor, tmp_path):
    status, [warning] = doctor(TAILSTOP_HOME=str(tmp_path / "new"))
    assert status == 0
    assert "tailstop up" in warning
    assert not (tmp_path / "new").exists()


def test_each_fault_is_named_with_what_to_do(doctor, home, tmp_path):
    (home / "tailstop.yaml").write_text("rules: [{name: long, when: step > 5, then: kill}]")
    (tmp_path / "file").touch()
    assert 'did you mean "steps"' in doctor()[1][0]
    assert "Set TAILSTOP_HOME" in doctor(TAILSTOP_HOME=str(tmp_path / "file" / "home"))[1][0]
    status, findings = doctor(TAILSTOP_URL=f"http://127.0.0.1:{free_port()}")
    assert status == 1
    assert any(finding.startswith("collector") and "does not answer" in finding for finding in findings)


def test_tokens_and_webhooks_of_a_running_collector(doctor, home, receiver):
    admin, agent = "a-token-for-the-admin", "a-token-for-the-agents"
    tokens = {"TAILSTOP_ADMIN_TOKEN": admin, "TAILSTOP_AGENT_TOKEN": agent}
    as_admin = {"TAILSTOP_TOKEN": admin}
    with Collector(home, receiver.config, env=tokens) as collector:
        assert doctor(**as_admin) == (0, [])
        assert doctor(TAILSTOP_URL=collector.url, TAILSTOP_TOKEN=agent) == (0, [])
        assert "not known" in doctor(TAILSTOP_TOKEN="wrong")[1][0]
        assert "24 bytes" in doctor(**as_admin, ONCALL_SECRET="short")[1][0]
        receiver.status = 500
        tailstop("webhooks", "test")
        status, [finding] = doctor(**as_admin)
    assert status == 1
    assert "answered 500" in finding
    assert "tailstop webhooks retry" in finding


def test_a_coding_clis_hook_that_was_lost_or_points_elsewhere(doctor, home, tmp_path, monkeypatch):
    monkeypatch.setenv("CLAUDE_CONFIG_DIR", str(tmp_path / "claude"))
    assert tailstop("connect", "claude", "--write").returncode == 0
    with Collector(home):
        assert "does not report to" in doctor()[1][0]
        tailstop("connect", "claude", "--write")
        assert doctor() == (0, [])
        (tmp_path / "claude" / "settings.json").write_text("{}")
        status, [finding] = doctor()
    assert status == 1
    assert "its hook is gone Run: tailstop connect claude --write" in finding
