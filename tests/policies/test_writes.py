import asyncio
import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

import tailstop
from tailstop.errors import TailstopError
from tailstop.ledger import Approvals, Decide, Resume, Writes
from tailstop.sdk.runtime import runtime
from tests.ledger.world import World
from tests.policies.people import actions, answering, pending


@dataclass
class Receipt:
    order: str
    usd: float


@pytest.fixture
def marked(paid):
    def refund(order: str, usd: float = 25, **more) -> Receipt:
        paid.append(tailstop.operation_id())
        if order == "declined":
            raise ValueError("the card was declined")
        return Receipt(order, usd)

    return lambda **rules: tailstop.tool(refund, **rules)


def test_a_retry_and_a_resumed_run_get_the_recorded_result(guarded, marked, paid):
    refund = marked(writes=True)
    with tailstop.run("support", id="one"):
        assert refund("A") == refund(usd=25.0, order="A") == Receipt("A", 25)
    with tailstop.run("support", id="one"):
        assert refund("A") == Receipt("A", 25)
        refund("B")
        for _ in range(2):
            with tailstop.repeat("second instalment"):
                refund("A")
    with tailstop.run("support", id="two"):
        refund("A")
    assert len(paid) == len(set(paid)) == 4
    assert actions(guarded)[:2] == [f"write: operation {paid[0]}", f"write: operation {paid[0]} was applied earlier"]
    assert guarded.state("one").spent.tool_calls == 6


def test_calls_side_by_side_are_applied_once(guarded, paid):
    entered, done = threading.Event(), threading.Event()

    @tailstop.tool(writes=True)
    def refund(order):
        paid.append(entered.set())
        return done.wait(30)

    with tailstop.run("support"), ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(refund, "A") for _ in range(4)]
        entered.wait(30), done.set()
        assert [call.result() for call in calls] == [True] * 4
    assert (len(paid), runtime().ledger.do(Approvals())) == (1, [])


def test_a_failed_write_is_tried_again_only_where_that_is_declared_safe(guarded, marked, paid):
    with tailstop.run("support"):
        for error in ValueError, tailstop.Refused:
            with pytest.raises(error, match="the card was declined"):
                marked(writes=True)("declined")
        assert len(paid) == 1
        with pytest.raises(ValueError, match="declined"):
            marked(writes=True, retry_failed=True)("declined")
    assert paid == [paid[0]] * 2
    assert not any("card" in action for action in actions(guarded))


@pytest.mark.parametrize("approve", [True, False])
def test_a_cancelled_write_waits_for_a_person(approve, guarded, paid):
    @tailstop.tool(writes=True)
    async def refund(order):
        paid.append(tailstop.operation_id())
        if len(paid) == 1:
            raise asyncio.CancelledError

    with tailstop.run("support"), answering(approve) as asked:
        for _ in range(2):
            with contextlib.suppress(asyncio.CancelledError, tailstop.Refused):
                asyncio.run(refund("A"))
    assert paid == [asked[0].operation_id] * (1 + approve)
    assert asked[0].cause == "unfinished"


def test_a_write_that_a_budget_refuses_has_not_started(guarded, marked, paid):
    guarded.configure("budgets: [{name: one, per: tool, max_steps: 1}]")
    with tailstop.run("support") as run:
        marked(writes=True)("A")
        with pytest.raises(tailstop.Refused, match="budget"):
            marked(writes=True)("B")
    assert [write.status for write in runtime().ledger.do(Writes(run.id))] == ["unapplied", "done"]


def test_a_dry_run_records_writes_and_spoils_no_real_one(guarded, marked, paid):
    refund = marked(writes=True)
    with tailstop.run("support", id="one", policy=tailstop.Policy(dry_run=True)):
        assert refund("A") == "Dry run: refund was recorded and not applied."
    (write,) = runtime().ledger.do(Writes("one"))
    assert (paid, write.status, write.arguments) == ([], "dry_run", '{"order": "A", "usd": 25}')
    with tailstop.run("support", id="one"):
        assert refund("A") == Receipt("A", 25)


def test_an_outage_refuses_a_write_spares_a_read_and_loses_no_result(home, marked, paid, monkeypatch):
    monkeypatch.setattr("tailstop.guard.tool_policy.OUTAGE_SECONDS", 0.1)

    @tailstop.tool(writes=True)
    def cut_the_line():
        world.server.down = True
        return paid.append("cut") or "done"

    with contextlib.closing(World(home, remote=True)) as world:
        monkeypatch.setenv("TAILSTOP_URL", f"http://127.0.0.1:{world.server.server_port}")
        with tailstop.run("support"):
            cut_the_line()
            with pytest.raises(tailstop.Refused, match="could not be recorded"):
                marked(writes=True)("A")
            marked(repeats="reuse")("A")
            world.server.down = False
            assert cut_the_line() == "done"
        tailstop.shutdown()
    assert paid == ["cut", None]


def test_what_json_cannot_hold(guarded, paid):
    def refund(order, connection):
        paid.append(order)
        return object()

    with tailstop.run("support"):
        with pytest.raises(tailstop.Refused, match="ignore="):
            tailstop.tool(refund, writes=True)("A", object())
        ignoring = tailstop.tool(refund, writes=True, ignore=["connection"])
        ignoring("A", object())
        assert ignoring("A", object()) == "refund was already applied."
    assert paid == ["A"]


@pytest.mark.parametrize(
    "rules", [{"write": True}, {"repeats": "never"}, {"writes": True, "repeats": "reuse"}, {"ignore": ["db"]}]
)
def test_a_wrong_setting_is_an_error(rules):
    with pytest.raises(TailstopError):
        tailstop.tool(lambda order: None, **rules)


class TestApproval:
    def test_it_covers_those_arguments_and_the_webhook_shows_none(self, guarded, marked, paid, receiver):
        guarded.configure(receiver.config + "policies: [{tools: {'ref*': {approval: true}}}]")
        refund = marked(writes=True)
        with tailstop.run("support") as run, answering(True, False, reason="Too much") as asked:
            refund("A-\u202e77", api_key="sk-123"), refund("A-\u202e77", api_key="sk-123")
            for _ in range(2):
                with pytest.raises(tailstop.Refused, match="ada denied it: Too much"):
                    refund("A-77", 500)
        assert len(paid) == 1
        assert asked[0].arguments == r'{"api_key": "__REDACTED__", "order": "A-\u202e77", "usd": 25}'
        sent = receiver.wait_for("approval.requested")
        assert (sent["approval_id"], sent["run_id"], sent["tool"]) == (asked[0].id, run.id, "refund")
        assert "A-" not in f"{receiver.events}{guarded.spans()}"
        assert len(guarded.spans("tailstop.run.escalated")) == 2
        assert f"approval: {asked[0].id} approved by ada" in actions(guarded)

    def test_for_a_tool_that_is_no_write_it_covers_one_call(self, guarded, marked, paid):
        with tailstop.run("support"), answering(True, True):
            marked(approval=True)("A"), marked(approval=True)("A")
        assert paid == [None, None]

    def test_a_function_says_which_calls_need_it(self, guarded, marked, paid):
        refund = marked(approval=lambda arguments: arguments["usd"] > 100, approval_seconds=0.05)
        with tailstop.run("support"):
            refund("A")
            with pytest.raises(tailstop.Refused, match="nobody approved"):
                refund("A", 101)
        assert len(paid) == 1

    def test_it_holds_with_no_init_and_no_run(self, home, marked, paid):
        with pytest.raises(tailstop.Refused, match="nobody approved"):
            marked(approval=True, approval_seconds=0.05)("A")
        tailstop.shutdown()
        assert not paid

    def test_another_policy_cannot_drop_it(self, guarded, marked, paid):
        guarded.configure("policies: [{tools: {refund: {approval: true, approval_seconds: 0.05}}}]")
        lax = tailstop.Policy(tools={"refund": tailstop.ToolPolicy(approval=False)})
        with tailstop.run("support", policy=lax), pytest.raises(tailstop.Refused):
            marked()("A")

    def test_an_async_run_outwaits_its_deadline(self, guarded, paid):
        @tailstop.tool(approval=True)
        async def refund():
            paid.append(True)

        @tailstop.tool
        async def hand_to_billing():
            await refund()

        async def work():
            async with tailstop.run("support", id="slow", max_seconds=2):
                began, call = time.monotonic(), asyncio.create_task(hand_to_billing())
                await asyncio.to_thread(pending)
                await asyncio.sleep(began + 2.3 - time.monotonic())
                runtime().ledger.do(Decide("slow", True, "ada"))
                await call

        asyncio.run(work())
        assert paid

    def test_a_kill_ends_the_wait_and_the_question_outlasts_it(self, guarded, marked, paid):
        refund = tailstop.run("support", id="one")(marked(writes=True, approval=True))
        with ThreadPoolExecutor(1) as thread:
            call = thread.submit(refund, "A")
            asked = pending()
            guarded.kill("one")
            assert isinstance(call.exception(30), tailstop.RunKilled)
        runtime().ledger.do(Decide(asked.id, True, "ada"))
        with pytest.raises(tailstop.RunKilled):
            refund("A")
        runtime().ledger.do(Resume("one", "ada"))
        assert (refund("A"), len(paid)) == (Receipt("A", 25), 1)


class TestRepeats:
    def test_a_result_is_reused_until_a_write(self, guarded, marked, paid):
        balance = tailstop.tool(lambda account: [len(paid), paid.append("read")], name="balance", repeats="reuse")
        with tailstop.run("support"):
            assert [balance(1)[0], balance(1)[0], balance(2)[0]] == [0, 0, 1]
            marked(writes=True)("A")
            assert balance(1)[0] == 3
        assert actions(guarded).count("repeat: result reused") == 1

    def test_a_duplicate_is_blocked_but_a_failure_may_be_retried(self, guarded, marked, paid):
        guarded.configure("policies: [{tools: {refund: {repeats: block}}}]")
        with tailstop.run("support"):
            marked()("A")
            for order, error in [("A", tailstop.Refused), ("declined", ValueError), ("declined", ValueError)]:
                with pytest.raises(error):
                    marked()(order)
        assert len(paid) == 3

    @pytest.mark.parametrize("rules", [{"repeats": "reuse"}, {"repeats": "block"}, {"writes": True}])
    def test_they_still_count_as_a_loop_and_cost_nothing(self, rules, guarded, marked, paid, ask):
        guarded.configure("prices: [{tool: refund, per_call: 1}]")
        refund = marked(**rules)
        with pytest.raises(tailstop.RunKilled, match="loop"), tailstop.run("support") as run:
            for _ in range(40):
                ask()
                with contextlib.suppress(tailstop.Refused):
                    refund("A")
        assert (len(paid), guarded.state(run.id).spent.nanos // 10**9) == (1, 1)


class TestCheckpoints:
    def test_the_next_start_gets_the_last_one_and_the_same_budget(self, guarded, ask):
        with tailstop.run("support", id="one", max_steps=2) as run:
            ask()
            run.checkpoint({"page": 1}), tailstop.current_run().checkpoint({"page": 2, "text": "\ud83d"})
            assert run.restored is None
        with pytest.raises(tailstop.RunKilled), tailstop.run("support", id="one", max_steps=2) as run:
            run.checkpoint("later")
            assert run.restored == {"page": 2, "text": "\ud83d"}
            ask("a"), ask("b")
        with tailstop.run("support", id="two") as run:
            assert run.restored is None

    @pytest.mark.parametrize(("state", "cause"), [(object(), "must be JSON"), ("x" * (5 << 20), "4 MiB")], ids=range(2))
    def test_a_bad_one_leaves_the_last_in_place(self, state, cause, guarded):
        with tailstop.run("support", id="one") as run:
            run.checkpoint(0)
            with pytest.raises(TailstopError, match=cause):
                run.checkpoint(state)
        with tailstop.run("support", id="one") as run:
            assert run.restored == 0
