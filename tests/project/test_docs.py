"""The manual names everything that users can set or call, and its examples are real."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import click
import msgspec
import pytest
from click.testing import CliRunner

from tailstop.config.file import parse
from tailstop.core.config import Config
from tailstop_cli.main import main
from tests.support.collector import Collector
from tests.support.provider import Provider

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
MANUAL = "\n".join(page.read_text() for page in PAGES)
CODE_WORDS = set(re.findall(r"\w+", " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))))
BETWEEN_OUR_PROCESSES = {"CHILD_ENVIRONMENT", "DRILL_SECRET", "INSTRUMENTED_PID", "SCOPE", "SUPERVISORS"}


def examples(language):
    return [
        pytest.param(text, id=f"{page.name}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.S | re.M))
    ]


def commands(group=main, path=("tailstop",)):
    for name in group.list_commands(click.Context(group)):
        command = group.get_command(click.Context(group), name)
        yield (*path, name), command
        if isinstance(command, click.Group):
            yield from commands(command, (*path, name))


def test_every_setting_is_documented():
    _, sections = msgspec.json.schema_components([Config])
    settings = {f"{name}.{key}" for name, section in sections.items() for key in section["properties"]}
    assert [setting for setting in settings if setting.split(".")[1] not in CODE_WORDS] == []


def test_every_variable_is_documented():
    sources = [file for folder in ROOT.glob("*/tailstop*/") for file in folder.rglob("*.py")]
    names = {name for file in sources for name in re.findall(r"TAILSTOP_([A-Z_]+)", file.read_text())}
    table = (ROOT / "docs/configuration.md").read_text()
    assert [name for name in names - BETWEEN_OUR_PROCESSES if f"`TAILSTOP_{name}`" not in table] == []


def test_every_command_is_documented():
    table = (ROOT / "docs/commands.md").read_text()
    missing = [path for path, _ in commands() if " ".join(path) not in (table if len(path) == 2 else MANUAL)]
    assert missing == []


def test_help_lists_each_command_whole_and_gives_it_an_example():
    listing = " ".join(CliRunner().invoke(main, ["--help"]).output.split())
    assert "..." not in listing.partition("Options:")[2]
    for path, command in commands():
        example = CliRunner().invoke(main, [*path[1:], "--help"]).output.rpartition("Example:")[2].strip()
        assert example.startswith(" ".join(path))
        assert len(path) > 2 or f" {path[1]} {command.help.split()[0]} " in listing
        if not isinstance(command, click.Group):
            command.make_parser(click.Context(command)).parse_args(shlex.split(example)[len(path) :])


def test_commands_in_the_manual_exist_with_their_options():
    known = dict(commands())
    lines = re.findall(r"(?:^|`)(tailstop [a-z][^`\n]*)", MANUAL, re.MULTILINE)
    assert len(lines) > 50
    for line in lines:
        words = shlex.split(line.partition(" -- ")[0].rstrip("\\"), comments=True)
        command = known.get(tuple(words[:3])) or known[tuple(words[:2])]
        options = {name for option in command.params for name in option.opts + option.secondary_opts} | {"--help", "--"}
        assert {word.split("=")[0] for word in words if word.startswith("--")} <= options, line


@pytest.mark.parametrize("text", examples("yaml"))
def test_a_yaml_example_loads(text):
    assert parse(text) != Config()


@pytest.fixture(scope="module")
def surroundings(tmp_path_factory):
    with Provider() as provider, Collector(tmp_path_factory.mktemp("home")) as collector:
        yield os.environ | provider.environment | {"TAILSTOP_HOME": str(collector.home)}


@pytest.mark.parametrize("text", examples("python"))
def test_a_python_example_runs(text, surroundings, tmp_path):
    (tmp_path / "example.py").write_text(text)
    subprocess.run([sys.executable, "example.py"], env=surroundings, cwd=tmp_path, check=True, timeout=120)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
