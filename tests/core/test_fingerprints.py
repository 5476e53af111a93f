import pytest

from tailstop.core.fingerprints import GIST, READS_AS_ERROR, of_arguments, of_result, of_text

FILLER = "some ordinary words\n" * 100


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("ran in 0.31s", "ran in 12.07s"),
        ("took 5 ms", "took 1200 ms"),
        ("real 0m1.204s", "real 1m0.001s"),
        ("after 3 seconds", "after 14 seconds"),
        ("2027-01-04T10:00:01.5Z ready", "2027-01-05T11:30:59.25Z ready"),
        ("[9:00:01] ready", "[10:02:44] ready"),
        ("PID: 99 exited", "PID: 12345 exited"),
        ('{"ok": 1, "requestId": "req_ab12"}', '{"ok": 1, "requestId": "req_9zz"}'),
        ('{"duration_ms": 7}', '{"duration_ms": 81}'),
        ('{"took_ms": 7, "ts": 1799064300.25}', '{"took_ms": 81, "ts": 1799064301.5}'),
        ("<Job at 0x7f3a2c001a90>", "<Job at 0x55d0c0ffee10>"),
        ("wrote /tmp/tmpa8x_1/out", "wrote /tmp/tmpzz9/out"),
        (f"{FILLER}done in 1.5s", f"{FILLER}done in 22.25s"),
    ],
)
def test_noise_makes_no_difference(first, second):
    assert of_result(first) == of_result(second)
    assert of_text(first) == of_text(second)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("3 failed in 1s", "2 failed in 1s"),
        ("page 1", "page 2"),
        ("5 stars", "4 stars"),
        ("app.py:10:4", "app.py:11:4"),
        ("order 100234", "order 100235"),
        ("src/a.py", "src/b.py"),
        (f"{FILLER}41%{FILLER} in 1s", f"{FILLER}42%{FILLER} in 1s"),
    ],
)
def test_other_digits_and_names_do(first, second):
    assert of_result(first) != of_result(second)


def test_errors_that_differ_in_ids_and_paths_share_their_gist_but_not_with_other_counts():
    def gist(text):
        return of_result(text, failed=True) & GIST

    assert gist("no order 100234 in '/a/b.db'") == gist("no order 9f3c2ab1 in '\\data\\c.db'")
    assert gist("3 tests failed") != gist("2 tests failed")


@pytest.mark.parametrize(
    "text",
    [
        "Error: gone",
        "KeyError: 'a'",
        "Traceback (most recent",
        '{"error": "gone"}',
        '{"ok": false}',
        "{'success': False}",
        '{"status": "error"}',
        "ERROR: gone",
        "Failed to fetch",
        "Ошибка: нет файла",
    ],
)
def test_an_error_is_known_by_its_text(text):
    assert of_result(text) & READS_AS_ERROR


@pytest.mark.parametrize("text", ['{"error": null}', '{"error": ""}', "Errors are values", "ERROR 12 disk", "fine"])
def test_other_text_is_no_error(text):
    assert not of_result(text) & READS_AS_ERROR


def test_arguments_are_equal_as_text_or_object_in_any_order():
    assert of_arguments('{"b": [1, 2],\n "a": "é"}') == of_arguments({"a": "é", "b": [1, 2]})
    assert of_arguments({"timeout": "5s"}) != of_arguments({"timeout": "50s"})


@pytest.mark.parametrize("content", [None, "__REDACTED__", "[REDACTED]", "<redacted>", '{"a": "__REDACTED__"}'])
def test_missing_or_redacted_content_has_no_fingerprint(content):
    assert (of_text(content), of_arguments(content), of_result(content)) == (0, 0, 0)


@pytest.mark.parametrize("odd", ["\ud800 half", "nul \0", "[" * 100_000, "1" * 60_000, "pid " * 15_000, {1: object()}])
def test_odd_content_fits_in_63_bits(odd):
    assert 0 <= of_arguments(odd) < 2**63
    assert 0 <= of_result(odd, failed=True) < 2**63
