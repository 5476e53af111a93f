"""`tailstop connect`, always in a home of the test's own."""

import json
import tomllib

import pytest
from click.testing import CliRunner

from tailstop_cli.main import main
from tailstop_cli.settings_files import SettingsFile

URL, TOKEN = "http://collector.test:4318", "agent-0123456789abcdef"
OWN_HOOK = {"matcher": "Bash", "hooks": [{"type": "command", "command": "./check.sh"}]}
CLAUDE = {"model": "opus", "env": {"NAME": "Zoë", "OTEL_LOGS_EXPORTER": "console"}, "hooks": {"PreToolUse": [OWN_HOOK]}}
FILES = {"claude": ".claude/settings.json", "codex": ".codex/config.toml", "gemini": ".gemini/settings.json"}
SETTINGS = [
    ("claude", json.dumps(CLAUDE)),
    ("claude", json.dumps(CLAUDE, indent="\t", ensure_ascii=False)),
    ("claude", "\ufeff" + json.dumps(CLAUDE, indent=2).replace("\n", "\r\n")),
    ("claude", '{"env": null, "hooks": {}}'),
    ("claude", ""),
    (
        "gemini",
        '// mine\n{\n  "ui": {"theme": "a//b"}, /* mine */\n  "telemetry": {\n    "enabled": false // mine\n  }\n}',
    ),
    ("gemini", "// mine"),
    ("codex", '# mine\nmodel = "o3"\n\n[mcp_servers.docs]\ncommand = "docs" # mine'),
    ("codex", 'otel.metrics_exporter = "none" # mine\nmodel = "o3"\n\n[tui]\nanimations = false\n'),
    (
        "codex",
        '[otel]\nenvironment = "dev"\n\n[otel.exporter.otlp-grpc]\nendpoint = "http://old.test"\n\n[tui]\na = 1\n',
    ),
    ("codex", 'otel = { exporter = "none", environment = "dev" }\r\n'),
]


@pytest.fixture
def user(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(folder := tmp_path / "a user"))
    monkeypatch.setenv("TAILSTOP_URL", URL)
    for name in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "TAILSTOP_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    return folder


def connect(*arguments, status=0):
    result = CliRunner().invoke(main, ["connect", *arguments])
    assert result.exit_code == status, (result.output, result.exception)
    return result


def saved(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode())
    return path


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", FILES)
def test_printing_writes_nothing_and_hides_the_token(user, monkeypatch, name):
    monkeypatch.setenv("TAILSTOP_TOKEN", TOKEN)
    shown = connect(name).output
    assert f" hook {name} --url {URL}" in shown
    assert TOKEN not in shown
    assert not user.exists()


@pytest.mark.parametrize(("name", "text"), SETTINGS)
def test_writing_keeps_the_rest_and_undo_restores_each_byte(user, name, text):
    path = saved(user / FILES[name], text)
    before, old = files_in(user), SettingsFile(path).values()
    connect(name, "--write")
    written, new = files_in(user), SettingsFile(path).values()
    assert URL in json.dumps(new[{"claude": "env", "codex": "otel", "gemini": "telemetry"}[name]])
    assert all(new[key] == old[key] for key in old.keys() - {"env", "otel", "telemetry", "hooks"})
    assert path.read_text().count("mine") == text.count("mine")
    connect(name, "--write")
    assert files_in(user) == written
    connect(name, "--undo")
    assert files_in(user) == before


@pytest.mark.parametrize(("name", "text"), SETTINGS)
def test_undo_keeps_what_the_user_has_changed_since(user, name, text):
    path = saved(user / FILES[name], text)
    old = SettingsFile(path).values()
    connect(name, "--write")
    (file := SettingsFile(path)).set(("later", "choice"), "yes")
    saved(path, file.text)
    connect(name, "--undo")
    kept = {key: value for key, value in old.items() if value is not None}
    assert SettingsFile(path).values() == kept | {"later": {"choice": "yes"}}


def test_the_users_hooks_stay_and_replaced_values_are_named(user):
    path = saved(user / FILES["claude"], json.dumps(CLAUDE))
    assert "env.OTEL_LOGS_EXPORTER" in connect("claude", "--write").output
    settings = json.loads(path.read_text())
    assert (settings["hooks"]["PreToolUse"][0], settings["env"]["NAME"]) == (OWN_HOOK, "Zoë")


def test_a_token_goes_only_into_private_files_and_leaves_with_undo(user, monkeypatch):
    monkeypatch.setenv("TAILSTOP_TOKEN", TOKEN)
    linked = saved(user / "dotfiles/config.toml", "")
    (user / ".codex").mkdir()
    (user / FILES["codex"]).symlink_to(linked)
    connect("codex", "--write")
    assert TOKEN in tomllib.loads(linked.read_text())["otel"]["exporter"]["otlp-http"]["headers"]["Authorization"]
    assert {path.stat().st_mode & 0o77 for path, text in files_in(user).items() if TOKEN.encode() in text} == {0}
    assert TOKEN not in (user / ".codex/hooks.json").read_text()
    connect("codex", "--undo")
    assert set(files_in(user).values()) == {b""}


@pytest.mark.parametrize("text", ['{"a": 1,}', "[]", '{"env": "none"}', '{"hooks": {"PreToolUse": "x"}}', "{"])
def test_settings_that_cannot_be_merged_are_named_and_left(user, text):
    path = saved(user / FILES["claude"], text)
    assert str(path) in connect("claude", "--write", status=1).output
    assert files_in(user) == {path: text.encode()}
