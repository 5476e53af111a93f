import duckdb
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tailstop.config.file import ConfigError, parse
from tailstop.core.expressions import compiled
from tailstop.core.rules import parse_condition
from tailstop_collector.analytics.selection import to_sql

SEEDED = settings(derandomize=True, deadline=None, database=None)


def holds(text, **facts):
    return bool(compiled(parse_condition(text), lambda leaf: lambda facts: facts[str(leaf)])(facts))


@pytest.mark.parametrize(
    "text",
    [
        "1 + 2 * steps == 21",
        "(1 + 2) * steps == 30",
        "steps - 3 - 2 == 5",
        "steps / 5 / 2 == 1",
        "-steps + 11 > 0",
        "steps > 99 and errors > 99 or steps == 10",
        "not steps > 99 and not (errors > 0 or steps < 1)",
        "steps * 20_000 == 2e5",
        "1 / steps >= 10%",
        "not steps / errors > 1 and not steps / errors <= 1 and not steps / errors != 1",
    ],
)
def test_operators_bind_as_usual_and_nothing_holds_of_a_division_by_zero(text):
    assert holds(text, steps=10, errors=0)


@pytest.mark.parametrize(
    ("text", "fault"),
    [
        ("step > 5", 'unknown fact "step"; did you mean "steps"?'),
        ("steps = 5", 'write "==" for "=" at column 7'),
        ("steps > 5 && errors > 1", 'write "and" for "&&"'),
        ("steps", "is a number, not a condition"),
        ("", "the condition ends where a fact or a number should follow"),
        ("(steps > 5", 'ends where ")" should follow'),
        ("1 < steps < 5", 'join conditions with "and"'),
        ("steps > 5 and errors", '"and" needs conditions'),
        ("seconds > 5m", "write it with no unit"),
        ("cost_usd > $5", "expected a fact or a number at column 12, not '$'"),
        ("steps > 1e999", "too large"),
        ("steps > p100(steps)", 'unknown function "p100"'),
        ("steps > p99(5)", "expected a fact"),
        ("loop_rate > 0.1", 'needs a window such as "over: 15m"'),
        ("__import__('os').system('true')", 'unknown function "__import__"'),
        ("steps.real > 1", "expected an operator"),
        ("(" * 500 + "steps > 1" + ")" * 500, "nested more than 32 deep"),
        ("not " * 400 + "steps > 1", "nested more than 32 deep"),
        ("1+" * 900 + "1 > steps", "nested more than 32 deep"),
        ("steps > 1 or " * 1000, "the limit is 2,000"),
    ],
)
def test_a_fault_says_what_to_mend(text, fault):
    with pytest.raises(ValueError) as caught:
        parse_condition(text)
    assert fault in str(caught.value)


def test_every_faulty_rule_is_reported_with_its_line():
    text = """rules:
      - {name: a, when: "step > 5", then: kill}
      - {name: b, when: "steps > 5", over: 15m, then: alert}
      - {name: c, when: "runs > 5", over: 15m, then: kill}
      - {name: d, when: "runs > 5", over: soon, then: alert}
      - {name: e, when: "steps > 5", per: team, then: alert}
      - {name: f, when: "steps > 5", then: kill, message: Stop}
    """
    with pytest.raises(ConfigError) as caught:
        parse(text)
    wanted = ["did you mean", 'write "p95(steps)"', "can only alert", "such as 90s", 'needs "over"', "then: nudge"]
    for line, (fault, words) in enumerate(zip(caught.value.faults, wanted, strict=True), start=2):
        assert fault.startswith(f"tailstop.yaml:{line}:")
        assert words in fault


WORDS = ["steps", "errors", "p99", "not", "and", "or", "1", ".5", "5%", "1e", *"()<>=!+-*/,'.é\0", ">=", "=="]


@SEEDED
@given(st.one_of(st.text(), st.lists(st.sampled_from(WORDS), max_size=12).map(" ".join)))
def test_any_text_is_a_condition_or_a_clear_fault(text):
    try:
        condition = parse_condition(text)
    except ValueError as fault:
        assert "could not convert" not in str(fault)
    else:
        assert compiled(condition, lambda leaf: 1.0)(None) in (True, False)


def joined(parts, operators):
    return st.tuples(parts, st.sampled_from(operators), parts).map(lambda words: f"({' '.join(words)})")


numbers = st.recursive(st.sampled_from(["steps", "errors", "0", "2", "0.5"]), lambda n: joined(n, "+-*/"), max_leaves=4)
comparisons = joined(numbers, ["<", "<=", ">", ">=", "==", "!="])
conditions = st.recursive(comparisons, lambda c: joined(c, ["and", "or"]) | c.map("not {}".format), max_leaves=4)


@SEEDED
@given(conditions, st.integers(0, 3), st.integers(0, 3))
def test_a_filter_and_a_rule_agree(text, steps, errors):
    [(in_sql,)] = duckdb.sql(f"SELECT {to_sql(text)} FROM (SELECT {steps} AS steps, {errors} AS errors)").fetchall()
    assert in_sql == holds(text, steps=steps, errors=errors)
