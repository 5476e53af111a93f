"""`tailstop mcp` line by line."""

import json
import os
import random
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tailstop.guard.scope import Scope
from tailstop.ledger import Ceilings, RunInfo
from tailstop.sdk.children import python_environment
from tests.support.gateway import Books

ECHO = [sys.executable, "-S", str(Path(__file__).with_name("echo_server.py"))]
TRACE = "4bf92f3577b34da6a3ce929d0e0e4736"
IN_TRACE = {"traceparent": f"00-{TRACE}-00f067aa0ba902b7-01"}


def call(request_id, name="echo", **params):
    message = {"jsonrpc": "2.0", "id": request_id, "method": "tools/call", "params": {"name": name, **params}}
    return json.dumps(message).encode()


@contextmanager
def guard(*options, env=None):
    command = [sys.executable, "-m", "tailstop_cli", "mcp", *options, "--", *ECHO]
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen(command, env=os.environ | (env or {}), **pipes) as process:
        try:
            yield process
        finally:
            process.kill()
        assert process.stderr.read() == b""


def send(process, line):
    process.stdin.write(line + b"\n")
    process.stdin.flush()


def ask(process, line):
    send(process, line)
    return process.stdout.readline().removesuffix(b"\n")


def is_refused(answer):
    return json.loads(answer)["result"].get("isError", False)


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    (home := tmp_path_factory.mktemp("stdio")).joinpath("tailstop.yaml").write_text(
        'rules: [{name: loop, when: "steps > 9", then: alert}, {name: loop-nudge, when: "steps > 9", then: alert}]'
    )
    with guard(env={"TAILSTOP_HOME": str(home)}) as process:
        yield process


@pytest.mark.parametrize(
    "line",
    [
        b'{ "jsonrpc":"2.0", "id":1.50, "method":"from/next-year", "params":{"x":"\\ud83d", "y":NaN} }',
        b'[{"jsonrpc":"2.0","id":1,"method":"ping"}]',
        b'{"jsonrpc":"2.0","id":"a","result":{"text":"%s"}}' % (b"\xc3\xa9" * 1_000_000),
    ],
    ids=["odd", "batch", "large"],
)
def test_other_messages_pass_byte_for_byte(shared, line):
    assert ask(shared, line) == line


@pytest.mark.parametrize(
    ("line", "code"),
    [
        (call(1)[:-1], -32700),
        (call(1) + call(2), -32700),
        (b"[" * 100_000, -32700),
        (b"[%s]" % call(1), -32600),
        (call(None), -32600),
        (call(1, name=7), -32602),
        (call(1, arguments="@").replace(b'"@"', b"[" * 900 + b"]" * 900), -32602),
        (b" " * (65 << 20) + call(1), -32600),
    ],
    ids=["cut", "two", "deep", "batch", "no id", "no name", "deep arguments", "too large"],
)
def test_a_call_that_cannot_be_guarded_is_not_passed_on(shared, line, code):
    assert json.loads(ask(shared, line))["error"]["code"] == code
    assert json.loads(ask(shared, call("next")))["id"] == "next"


def test_any_mangled_line_gets_exactly_one_answer(shared):
    chance = random.Random(7)
    values = [None, True, -1, 1e400, 10**30, "", "\ud83d", "\x00", [], [[]], {}, {"a": {"\udc00": float("nan")}}]
    for number in range(400):
        fields = ["arguments", "_meta", "requestState", "inputResponses"]
        params = {field: chance.choice(values) for field in chance.sample(fields, 2)}
        if number % 3 == 0:
            odd = chance.choice(values)
            params["_meta"] = {"traceparent": odd, "baggage": f"tailstop.run.id={odd}"}
        line = bytearray(call(chance.choice([number, str(number), 0.5, "\ud83d"]), **params))
        for _ in range(chance.choice([0, 0, 1, 3])):
            line[chance.randrange(len(line))] = chance.choice(b'\r\t\x00\xff"\\{}[]:,e0 ')
        for start in range(0, len(line), step := chance.randint(1, 200)):
            shared.stdin.write(line[start : start + step])
            shared.stdin.flush()
        assert ask(shared, chance.choice([b"", b"\r", b"\n \r"])), line
        assert ask(shared, b'{"ping":%d}' % number) == b'{"ping":%d}' % number, line


def test_the_id_names_calls_that_name_no_run(home):
    with guard("--id", "job-1", "--task", "refund") as process, Books(home) as books:
        process.stdin.write(b"\n".join([call(1), call(2, _meta=IN_TRACE), call(3, "other")]))
        process.stdin.close()
        assert ([json.loads(line)["id"] for line in process.stdout], process.wait()) == ([1, 2, 3], 0)
        assert [(run.spent.tool_calls, run.task) for run in map(books.run, ["job-1", TRACE])] == [
            (2, "refund"),
            (1, "refund"),
        ]


def test_a_supervisors_kill_stops_the_traces_within_its_run(home):
    scope = Scope(RunInfo(id="supervised", task="job", ceilings=Ceilings(max_usd=1)))
    with guard(env=python_environment(scope)) as process, Books(home) as books:
        assert not is_refused(ask(process, call(1)))
        assert not is_refused(ask(process, call(2, _meta=IN_TRACE)))
        books.kill("supervised")
        assert is_refused(ask(process, call(3, _meta=IN_TRACE)))


def test_a_refusal_fires_the_webhook_with_no_collector(home, receiver):
    (home / "tailstop.yaml").write_text(f"{receiver.config}budgets: [{{name: once, per: tool, max_steps: 1}}]")
    with guard("--timeout-seconds", "0.05") as process:
        assert "after 0.05 seconds" in json.loads(ask(process, call(1, "hang")))["result"]["content"][0]["text"]
        assert json.loads(process.stdout.readline())["method"] == "notifications/cancelled"
        assert json.loads(ask(process, call(2, "hang")))["result"]["resultType"] == "complete"
        assert "once" in json.dumps(receiver.wait_for("alert.firing"))


def test_a_server_that_dies_fails_its_calls_and_gives_its_status(home):
    with guard("--id", "job") as process, Books(home) as books:
        assert b"ended during this call" in ask(process, call(1, "exit"))
        assert process.wait(30) == 7
        assert books.run("job").held.tokens == 0


def test_sigterm_ends_the_server_too(home):
    with guard() as process:
        ask(process, call(1))
        [server] = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        process.wait(30)
        assert not server.is_running()


def test_a_missing_program_is_named_and_no_server_library_is_loaded(home):
    command = [sys.executable, "-X", "importtime", "-m", "tailstop_cli", "mcp", "--", "no-such-server"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "cannot start no-such-server: No such file" in done.stderr
    assert not {"aiohttp", "uvloop", "mcp", "fastapi"} & {line.split()[-1] for line in done.stderr.splitlines()}


def test_a_client_that_opens_a_trace_for_each_call_still_meets_its_ceiling(home):
    (home / "tailstop.yaml").write_text("budgets: [{name: few, max_tool_calls: 2}]")
    with guard() as process:
        traces = [{"traceparent": f"00-{number:032x}-00f067aa0ba902b7-01"} for number in range(1, 10)]
        replies = [ask(process, call(n, arguments={"n": n}, _meta=trace)) for n, trace in enumerate(traces)]
        assert [is_refused(reply) for reply in replies] == [False] * 7 + [True] * 2
