import pytest

from tailstop.core.fingerprints import GIST, is_failure, of_arguments, of_result, of_text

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
        ("Chunk ID: fedcab\nfine", "Chunk ID: 012345\nfine"),
        (f"{FILLER}PGID: 99", f"{FILLER}PGID: 31174"),
        (f"{FILLER}[残り 14989890]", f"{FILLER}[残り 998001]"),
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
        ("got 1048576 bytes", "got 2097152 bytes"),
        ('{"loss": 0.2341}', '{"loss": 0.2297}'),
        ("a1b2c3d4 " * 6, "e5f6a7b8 " * 6),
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
        '{"error": "gone"}',
        '{"error": {"code": 503}, "request": 1, "region": "eu", "retry": true}',
        '{"ok": false}',
        "{'success': False}",
        '{"status": "error"}',
        '{"output": "", "metadata": {"exit_code": 2}}',
        "Exit code 1\nFehler",
        f"Wall time: 1 seconds\nProcess exited with code 101\nOutput:\n{FILLER}",
        f"Output: {FILLER}Exit Code: 127\nPGID: 4",
        "<returncode>-9</returncode>\n<output></output>",
    ],
)
def test_an_exit_code_or_an_error_object_is_a_failure(text):
    assert is_failure(of_result(text))


@pytest.mark.parametrize(
    "text",
    [
        '{"error": null}',
        '{"error": ""}',
        '{"id": 7, "error": "KeyError"}',
        "Error: gone",
        "Traceback (most recent",
        "Ошибка: нет файла",
        "Process exited with code 0\nOutput:\nthe job ended with\nexit code 1",
        "# On a fault it gives exit code 1, and says why.",
    ],
)
def test_text_that_only_reads_like_an_error_is_data(text):
    assert not is_failure(of_result(text))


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
