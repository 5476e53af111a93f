"""Writes, approvals and checkpoints, on every kind of ledger."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from tailstop.core.events import Step
from tailstop.core.policies import ToolPolicy
from tailstop.core.tokens import SHARED
from tailstop.errors import TailstopError
from tailstop.ledger import (
    Approvals,
    Attempt,
    Check,
    Checkpoint,
    Claim,
    Decide,
    Erase,
    Finish,
    LoadCheckpoint,
    NotAllowed,
    SaveCheckpoint,
    Start,
    Writes,
    copy,
)
from tests.ledger.world import World, run

WRITE, APPROVED_WRITE = ToolPolicy(writes=True), ToolPolicy(writes=True, approval=True, approval_seconds=600)


def attempt(name):
    return Attempt(name, ("elsewhere", 1, 0.0))


def claim(name, rules=WRITE, info=None, operation="op", source="sdk", arguments='{"order": "secret-order"}'):
    return Claim(info or run(), source, operation, attempt(name), "refund", rules, arguments)


def finish(name, ending="done"):
    return Finish("run", "sdk", "op", attempt(name), ending, b'"secret-result"')


def test_of_racing_attempts_one_goes_and_the_rest_get_its_result(world):
    with ThreadPoolExecutor(8) as threads:
        kinds = list(threads.map(lambda name: world.do(claim(name)).kind, "abcdefgh"))
    assert sorted(kinds) == ["busy"] * 7 + ["go"]
    winner = "abcdefgh"[kinds.index("go")]
    assert world.do(claim(winner)).kind == "go"  # its answer was lost on the way
    world.do(finish(winner))
    assert world.do(claim("z")).result == b'"secret-result"'


def test_an_attempt_that_falls_silent_is_put_to_a_person_until_it_reports(world):
    world.do(claim("a"))
    world.pass_time(21)
    assert world.do(claim("b")).approval.cause == "unfinished"
    world.do(finish("a"))
    assert world.do(claim("b")).kind == "done"
    assert [approval.status for approval in world.do(Approvals())] == ["withdrawn"]


def test_no_answer_in_time_is_no_and_a_late_one_changes_nothing(world):
    asked = world.do(claim("a", APPROVED_WRITE)).approval
    world.pass_time(601)
    with pytest.raises(TailstopError, match="already expired"):
        world.do(Decide(asked.id, True, "ada"))
    assert world.do(claim("b", APPROVED_WRITE)).kind == "declined"
    assert world.do(Approvals(status="pending")) == []


def test_waiting_uses_no_seconds_of_the_run_its_parent_or_a_rule(world):
    world.configure("rules: [{name: slow, when: 'seconds > 100', then: kill}]")
    inner = run(parent_id="outer", max_seconds=60)
    world.do(Start(run("outer", max_seconds=90), "block")), world.do(Start(inner, "block"))
    world.call(inner, event=Step(world.now_ns, world.now_ns))
    world.do(claim("a", APPROVED_WRITE, inner))
    world.pass_time(300)
    world.do(Start(inner, "after a restart"))
    world.do(claim("b", APPROVED_WRITE, inner))
    world.pass_time(200)
    world.do(Decide("run", True, "ada"))
    assert world.do(claim("b", APPROVED_WRITE, inner)).kind == "go"
    world.pass_time(10)
    assert [world.do(Check(name)).seconds_left for name in ("run", "outer")] == [50, 80]
    assert world.state().kill is None


def test_an_approval_covers_the_arguments_that_were_shown(world):
    world.do(claim("a", APPROVED_WRITE, arguments='{"usd": 1}'))
    world.do(Decide("run", True, "ada"))
    assert world.do(claim("b", APPROVED_WRITE, arguments='{"usd": 999}')).kind == "waiting"


def test_a_runs_id_must_name_one_approval_and_the_first_answer_stands(world):
    first, _ = (world.do(claim(name, APPROVED_WRITE, operation=name)).approval for name in "ab")
    with pytest.raises(TailstopError, match=f"several.*{first.id}"):
        world.do(Decide("run", True, "ada"))
    world.do(Decide(first.id, False, "ada"))
    with pytest.raises(TailstopError, match=r"already denied \(by ada\)"):
        world.do(Decide(first.id, True, "bob"))
    assert world.do(Decide("run", True, "bob")).id != first.id


def test_a_call_through_a_hook_and_an_mcp_guard_is_asked_about_once(world):
    world.do(claim("a", APPROVED_WRITE))
    world.do(Decide("run", True, "ada"))
    world.do(claim("a", APPROVED_WRITE))
    assert world.do(claim("b", APPROVED_WRITE, source="mcp")).kind == "go"
    assert len(world.do(Approvals())) == 1


def test_an_agent_can_neither_answer_nor_read_questions(home):
    with closing(World(home, remote=True)) as world:
        world.server.caller = SHARED["agent"]
        world.do(claim("a", APPROVED_WRITE))
        for operation in Decide("run", True, "the agent"), Approvals(), Writes("run"):
            with pytest.raises(NotAllowed):
                world.do(operation)


def test_records_outlast_the_usual_two_days_and_go_with_their_run(world):
    world.do(claim("a")), world.do(finish("a"))
    world.pass_time(30 * 86_400)
    assert len(world.do(Writes("run"))) == 1
    world.pass_time(6 * 86_400)
    assert world.do(Writes("run")) == []


def test_erasing_a_run_leaves_none_of_its_text(world):
    world.do(claim("a")), world.do(finish("a")), world.do(claim("b", APPROVED_WRITE, operation="other"))
    world.do(SaveCheckpoint(run(), Checkpoint(b'"secret-state"')))
    world.do(Erase(["run"]))
    assert (world.do(Approvals()), world.do(Writes("run")), world.do(LoadCheckpoint("run"))) == ([], [], None)
    assert not any(b"secret-" in file.read_bytes() for file in world.folder.glob("ledger.*"))


def test_a_copy_brings_the_records_and_a_second_one_their_changes(world, tmp_path, monkeypatch):
    monkeypatch.setenv("TAILSTOP_HOME", str(tmp_path))
    with closing(World(tmp_path)) as source:
        source.do(claim("a")), source.do(claim("b", APPROVED_WRITE, operation="other"))
        for name in "xyz":
            source.do(SaveCheckpoint(run(name), Checkpoint(name.encode() * (3 << 20))))
        list(copy(source.ledger, world.ledger))
        source.pass_time(1)
        source.do(finish("a"))
        list(copy(source.ledger, world.ledger))
    assert world.do(claim("c")).kind == "done"
    assert world.do(Decide("run", True, "ada")).tool == "refund"
    assert [world.do(LoadCheckpoint(name)).data[:1] for name in "xyz"] == [b"x", b"y", b"z"]
