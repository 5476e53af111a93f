import pytest

from tailstop.config.file import ConfigError, ConfigFile, EditConflict, merged, parse
from tailstop.core.budgets import Budget
from tailstop.core.config import Config
from tests.support.waiting import eventually

CLEAN = """\
# what a ticket may cost
budgets:
  - {name: ticket, per: run, task: "support-*", max_usd: 0.50, max_steps: 30}  # agreed in März
rules:
  - name: long
    when: steps > 100
    then: kill
require_ceiling: true
"""


@pytest.fixture
def file(home, monkeypatch):
    monkeypatch.chdir(home)
    return home / "tailstop.yaml"


def faults(text):
    with pytest.raises(ConfigError) as raised:
        parse(text)
    return raised.value.faults


@pytest.mark.parametrize(
    "saved",
    [
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.replace("  ", "\u00a0 ").encode(),
        CLEAN.replace("true", "Yes").replace("kill", "Kill").replace("0.50", ".5").encode(),
        CLEAN.replace("30", '"30"').rstrip().encode(),
        f"---\n{CLEAN}webhooks:\n".encode(),
    ],
)
def test_a_file_as_people_save_it_means_what_the_clean_one_does(file, saved):
    file.write_bytes(saved)
    assert ConfigFile().current() == parse(CLEAN)


def test_a_legacy_encoding_is_named(file):
    file.write_bytes(CLEAN.encode("cp1252"))
    with pytest.raises(ConfigError, match=r"tailstop\.yaml:3: this is not UTF-8"):
        ConfigFile()


def test_values_are_read_as_their_settings_type():
    budget = parse("budgets: [{name: 7, labels: {release: 1.10, beta: no}, max_tokens: 1_000}]").budgets[0]
    assert (budget.name, budget.labels, budget.max_tokens) == ("7", {"release": "1.10", "beta": "no"}, 1000)


def test_entries_can_share_settings_through_an_anchor():
    config = parse("budgets:\n  - &small {name: a, max_usd: 1}\n  - {<<: *small, name: b}")
    assert [(budget.name, budget.max_usd) for budget in config.budgets] == [("a", 1), ("b", 1)]


def test_every_fault_is_reported_with_its_line_and_key():
    text = (
        "budgets:\n  - name: a\n    max_usd: $5\n    maxsteps: 3\nrules:\n  - {name: b, when: step > 1, then: kill}\n"
    )
    assert faults(text) == [
        'tailstop.yaml:3: budget "a": max_usd: "$5" will not do; expected a plain number',
        'tailstop.yaml:4: budget "a": unknown key "maxsteps"; did you mean "max_steps"?',
        'tailstop.yaml:6: rule "b": unknown fact "step"; did you mean "steps"?',
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("budgets:\n\t- name: a", "indent with spaces"),
        ("budgets: [{name: a, task: \u201csupport\u201d, max_usd: 1}]", "curly quotes"),
        ("budgets:\n  - name: a\n    max_steps: 5\n    max_usd:\n", "max_usd has no value"),
        ("budgets: [{name: a, max_usd: nan}]", '"nan" will not do'),
        ("budgets: [{name: a, max_usd: 1}, {name: a, max_usd: 2}]", "another budget has this name"),
        ("budgets: [{name: a, per: Runs, max_usd: 1}]", 'did you mean "run"'),
        ("budgets: [{name: a, per: day, max_usd: 1}]", "a stretch of time goes in `every`"),
        ("budgets: [{name: a, every: day, max_usd: 1}]", "write `per: all`"),
        ("rules: [{name: a, over: 1h, per: Task, when: runs > 1, then: alert}]", 'did you mean "task"'),
        ("budgets: []\nbudgets: []", '"budgets" is given twice'),
        ("rules: [{name: a, when: steps > 1, then: kill, notify: oncal}]", 'there is no webhook "oncal"'),
        ("rules: [{name: a, then: kill}]", '"when" is missing'),
        ("rules: []\n---\nbudgets: []", "another document"),
        ("- a", "expected settings"),
        ("- " * 2000, "not valid YAML"),
        ("#" * 3_000_000, "larger than the limit"),
    ],
    ids=lambda value: value[:30],
)
def test_what_is_ambiguous_is_refused_with_its_cause(text, cause):
    assert cause in faults(text)[0]


def test_a_bad_edit_leaves_the_last_good_file_in_force(file):
    source = ConfigFile()
    assert source.current() == Config()
    file.write_text(CLEAN)
    good = source.current()
    assert good.budgets[0].max_usd == 0.5
    file.write_text("budgets: [{name: ticket, max_usd: lots}]")
    assert source.current() is good
    assert "lots" in source.faults[0]


def test_the_moment_in_which_an_editor_has_emptied_the_file_lifts_nothing(file):
    file.write_text(CLEAN)
    source = ConfigFile()
    file.write_text("")
    assert source.current().budgets
    eventually(lambda: source.current() == Config())


def test_a_named_file_must_exist(file, monkeypatch):
    monkeypatch.setenv("TAILSTOP_CONFIG", "missing.yaml")
    with pytest.raises(ConfigError, match=r"missing\.yaml: no such"):
        ConfigFile()


def test_saving_keeps_comments_and_never_overwrites_another_edit(file):
    file.write_text(CLEAN)
    source = ConfigFile()
    text, version = source.read()
    edited = merged(text, "budgets", [{"name": "ticket", "max_usd": 2}, {"name": "other", "max_steps": 9}])
    source.save(merged(edited, "rules", [], remove=["long"]), version)
    assert "# what a ticket may cost" in file.read_text()
    assert "# agreed in März" in file.read_text()
    config = source.current()
    assert [(budget.max_usd, budget.max_steps) for budget in config.budgets] == [(2, None), (None, 9)]
    assert config.rules == []
    with pytest.raises(EditConflict):
        source.save(text, version)


def test_an_edit_leaves_other_entries_meaning_what_they_did():
    text = "budgets:\n  - {name: a, labels: {release: 1.10, zip: 01234}, max_usd: .50}\n"
    edited = parse(merged(text, "budgets", [{"name": "b", "task": "1.10", "max_usd": 1e-5}]))
    assert edited.budgets[0] == parse(text).budgets[0]
    assert (edited.budgets[1].task, edited.budgets[1].max_usd) == ("1.10", 1e-5)


def test_a_runs_daily_budget_is_written_so_that_it_loads():
    daily = Budget(name="daily", every="day", max_usd=5)
    assert parse(merged("", "budgets", [daily])).budgets == [daily]


@pytest.mark.parametrize("name", ["tailstop.yml", "tailstop.yaml.txt"])
def test_a_misnamed_file_is_not_passed_over(home, name):
    (home / name).write_text(CLEAN)
    with pytest.raises(ConfigError, match=r"rename the file to tailstop\.yaml"):
        ConfigFile()
