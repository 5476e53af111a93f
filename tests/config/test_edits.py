"""An edit changes the lines of its own entry and no others, or is refused."""

import random

import pytest
from msgspec import structs

from tailstop.config.file import merged, parse
from tailstop.core.budgets import Budget
from tailstop.errors import TailstopError

FILE = """\
# Limits.
budgets:
  # About a.
  - name: a
    max_usd: 1  # agreed with finance
    then: stop  # never only alert

  # About b.
  - {name: b, max_steps: 9}

# Rules follow.
rules:
  # About r.
  - {name: r, when: steps > 9, then: kill}
"""
SHARED = """\
budgets:
  - &base {name: a, max_usd: 1, max_steps: 5}
  - <<: *base
    name: b
"""
A = "  # About a.\n  - name: a\n    max_usd: 1  # agreed with finance\n    then: stop  # never only alert\n"
R = "  # About r.\n  - {name: r, when: steps > 9, then: kill}\n"


@pytest.mark.parametrize(
    ("section", "entries", "remove", "old", "new"),
    [
        ("budgets", [{"name": "a", "max_usd": 2.0}], [], "max_usd: 1", "max_usd: 2"),
        ("budgets", [{"name": "z", "max_usd": 1}], ["a"], "name: a", "name: z"),
        ("budgets", [], ["a"], A, ""),
        ("budgets", [{"name": "c", "max_usd": 3}], [], "steps: 9}\n", "steps: 9}\n  - name: c\n    max_usd: 3\n"),
        ("budgets", [{"name": "b", "max_usd": 3}], [], "max_steps: 9", "max_usd: 3"),
        (
            "rules",
            [{"name": "r", "when": "steps > 9", "then": "kill", "enabled": False}],
            [],
            "l}",
            "l, enabled: false}",
        ),
        ("rules", [], ["r"], R, ""),
    ],
)
def test_an_edit_is_the_one_that_a_person_would_make(section, entries, remove, old, new):
    assert merged(FILE, section, entries, remove) == FILE.replace(old, new)


def test_shared_settings_are_overridden_or_left_alone():
    assert merged(SHARED, "budgets", [{"name": "b", "max_usd": 1}]) == SHARED + "    max_steps: null\n"
    for entries, remove in ([{"name": "a", "max_usd": 2, "max_steps": 5}], []), ([], ["a"]):
        with pytest.raises(TailstopError, match="without changing other entries"):
            merged(SHARED, "budgets", entries, remove)


@pytest.mark.parametrize(
    "text",
    [
        "",
        "# only a comment",
        "---\n",
        "budgets:\n",
        "budgets:  # none yet\nrules: []\n",
        "budgets: []  # none yet\n",
        "budgets: ~\n",
        "budgets:\n  name: a  # alone\n  max_usd: 1\n",
        "budgets: {name: a, max_usd: 1}\n",
        "budgets: [{name: a, max_usd: 1},  # first\n  {name: b, max_usd: 1}]\n",
        '{"budgets": [{"name": "a", "max_usd": 1}]}',
        '{"rules": []}',
        "rules:\n- name: r\n  then: kill\n  when: >\n    steps > 9\n\n...\n",
    ],
)
def test_every_way_to_write_a_section_takes_and_loses_an_entry(text):
    new = Budget(name="new", max_usd=1e-5)
    added = merged(text, "budgets", [new])

    assert parse(added).budgets == [*parse(text).budgets, new]
    assert added.count("#") == text.count("#")
    assert parse(merged(added, "budgets", [], ["new"])) == parse(text)
    assert parse(merged(added, "budgets", [], ["a", "b", "new"])).budgets == []


def test_a_webhook_that_is_notified_keeps_its_name():
    text = "webhooks: [{name: w, url: 'http://localhost/'}]\nbudgets: [{name: a, max_usd: 1, notify: [w]}]\n"

    with pytest.raises(TailstopError, match='the budget "a" notifies the webhook "w"'):
        merged(text, "webhooks", [{"name": "v", "url": "http://localhost/"}], ["w"])


TEXTS = ["1.10", "no", "a: b", "#x", "*", "a, b]", "é\u00a0\u2028\n\"'", "two words", "null"]
CHANGES = {
    "max_usd": [0.5, 7.0],
    "max_steps": [None, 3],
    "task": TEXTS,
    "labels": [{}, {"team": "x"}, {"a b": "1.10"}],
    "every": [None, "day"],
    "then": ["stop", "alert"],
}


def entry_text(rng, name, indent, bases):
    """One budget in any style, with comments of its own."""
    optional = [
        "max_steps: 4",
        "then: stop",
        "task: 'x y'",
        "labels: {team: a}",
        *(f"<<: *{base}" for base in bases[:1]),
    ]
    pairs = [f"name: {name}", "max_usd: 1", *rng.sample(optional, rng.randrange(4))]
    rng.shuffle(pairs)
    anchor = f"&{name} " if rng.random() < 0.3 else ""
    bases += [name] if anchor else []
    if rng.random() < 0.4:
        lines = [f"- {anchor}{{{', '.join(pairs)}}}  # {name}"]
    else:
        lines = [f"  {pair}{rng.choice(['', f'  # {name}'])}" for pair in pairs]
        lines = [line.replace(" {team: a}", f"\n{indent}    team: a") for line in lines]
        lines = [f"- {anchor}".rstrip(), *lines] if anchor else ["-" + lines[0][1:], *lines[1:]]
    lines = [*[f"# above {name}"] * rng.randrange(3), *lines, *[f"  # below {name}"] * rng.randrange(2)]
    return "".join(f"{indent}{line}\n" for line in lines)


@pytest.mark.parametrize("seed", range(6))
def test_random_edits_leave_every_other_line_as_it_was(seed):
    rng = random.Random(seed)
    for _ in range(40):
        indent, bases, newline = " " * rng.choice([0, 2, 4]), [], rng.choice(["\n", "\r\n"])
        pieces = [rng.choice(["", "\ufeff"]) + "# Head.\nbudgets:  # why\n"]
        for number in range(count := rng.randint(1, 4)):
            pieces += [entry_text(rng, f"e{number}", indent, bases), rng.choice(["", "\n", "\n# A heading.\n\n"])]
        pieces = [piece.replace("\n", newline) for piece in [*pieces, "# Rules.\nrules:\n" + R]]
        text, index = "".join(pieces), rng.randrange(count)
        budgets = parse(text).budgets
        old, verb = budgets[index], rng.choice(["change", "change", "rename", "remove", "add"])
        new = structs.replace(old, **{name: rng.choice(CHANGES[name]) for name in rng.sample([*CHANGES], 3)})
        new.name = old.name if verb == "change" else rng.choice(TEXTS)
        entries, remove = [new] * (verb != "remove"), [old.name] * (verb in ("rename", "remove"))
        try:
            result = merged(text, "budgets", entries, remove)
        except TailstopError:
            assert verb != "add" and f"*{old.name}" in text, text
            continue
        own = slice(2 * count, 2 * count) if verb == "add" else slice(2 * index + 1, 2 * index + 2)
        head, tail = "".join(pieces[: own.start]), "".join(pieces[own.stop :])
        budgets[slice(count, count) if verb == "add" else slice(index, index + 1)] = entries

        assert parse(result).budgets == budgets
        assert result.startswith(head) and result.endswith(tail), (text, result)
        assert result.count("\n") == result.count(newline)
        if verb == "remove":
            assert result == head + tail
        else:
            assert [result.count(f"# {side} ") for side in ("above", "below")] == [
                text.count(f"# {side} ") for side in ("above", "below")
            ]
