from concurrent.futures import ThreadPoolExecutor

import pytest

from tailstop.core.tool_dedupe import Report
from tailstop.ledger import SESSION_NOTE, Admit, Admitted, CallCost, End, Recall, Rejected, Settle, Tick, Wait
from tailstop.ledger.holds import Renew
from tests.ledger.world import RATE, fixed, run, step, tool_call, usd, writing


def kinds(answers):
    return [sum(isinstance(answer, kind) for answer in answers) for kind in (Admitted, Wait, Rejected)]


def test_parallel_calls_do_not_all_see_the_same_balance(world):
    info, cost = run(max_usd=1), writing(30_000)
    with ThreadPoolExecutor(20) as pool:
        answers = list(pool.map(lambda n: world.admit(info, cost, str(n)), range(20)))
    assert kinds(answers) == [3, 17, 0]
    for n, answer in enumerate(answers):
        if isinstance(answer, Admitted):
            world.do(Settle("run", str(n), step(0.30)))
    assert world.admit(info, cost).refusal.killed
    assert world.state().spent.nanos == usd(0.90)


def test_calls_blocked_only_by_holds_wait_and_then_finish(world):
    info, cost = run(max_usd=25), writing(400_000)
    assert kinds([world.admit(info, cost, str(n)) for n in range(10)]) == [6, 4, 0]
    for n in range(10):
        assert isinstance(world.admit(info, cost, str(n)), Admitted)
        world.do(Settle("run", str(n), step(0.05)))
    state = world.state()
    assert (state.kill, state.spent.steps, state.spent.nanos, state.held.nanos) == (None, 10, usd(0.50), 0)


def test_a_dead_process_hold_becomes_an_estimate_that_late_usage_replaces(world):
    world.configure("budgets: [{name: team, per: team, max_usd: 5}]")
    labels = {"team": "blue"}
    world.die_holding(run(labels=labels, max_usd=5), fixed(2), "lost")
    assert isinstance(world.admit(run("other", labels=labels), fixed(4)), Wait)
    world.pass_time(21)
    state = world.state()
    assert (state.held.nanos, state.spent.nanos, state.expired.nanos, state.expired.steps) == (0, usd(2), usd(2), 1)
    assert isinstance(world.admit(run("other", labels=labels), fixed(4)), Rejected)
    world.do(Settle("run", "lost", step(0.25)))
    state = world.state()
    assert (state.spent.nanos, state.spent.steps, state.expired.nanos) == (usd(0.25), 1, 0)
    assert isinstance(world.admit(run("other", labels=labels), fixed(4)), Admitted)


def test_a_renewed_hold_does_not_expire_and_a_lapsed_one_is_held_again(world):
    world.die_holding(run(), fixed(2), "slow")
    for seconds in (15, 15, 60):
        world.pass_time(seconds)
        assert world.state().expired.steps == (seconds == 60)
        world.do(Renew("run", ["slow"]))
        assert (world.state().held.nanos, world.state().spent.nanos) == (usd(2), 0)


def test_a_supervisor_turns_open_holds_into_estimates(world):
    world.die_holding(run(), fixed(2), "lost")
    assert world.do(End("run", abandon_holds=True)).spent.nanos == usd(2)


def test_spending_survives_a_restart(world):
    world.call(run(max_usd=1), 0.90)
    world.ledger.close()
    world.ledger = world.process()
    assert world.admit(run(max_usd=1), writing(30_000)).refusal.reason == (
        "the run has used $0.90 of its budget of $1.00, and the next call could take $0.30"
    )


def test_repeating_an_operation_changes_nothing(world):
    admit, settle = Admit(run(max_usd=1), "once", fixed(0.6)), Settle("run", "once", step(0.5, 70))
    assert world.do(admit) == world.do(admit)
    assert world.do(settle) == world.do(settle)
    spent = world.state().spent
    assert (spent.nanos, spent.tokens, spent.steps) == (usd(0.5), 70, 1)


def test_max_concurrent_caps_calls_in_flight(world):
    world.configure("budgets: [{name: polite, per: all, max_concurrent: 2}]")
    assert kinds([world.admit(run(f"r{n}"), call_id=str(n)) for n in range(3)]) == [2, 1, 0]
    assert world.admit(run(), patient=False).refusal.killed is False
    world.do(Settle("r0", "0", step()))
    assert isinstance(world.admit(run("r2"), call_id="2"), Admitted)


def test_a_tool_that_calls_a_model_does_not_wait_for_itself(local):
    local.configure("budgets: [{name: polite, max_concurrent: 1}]")
    assert kinds([local.admit(run(), tool="research"), local.admit(run())]) == [2, 0, 0]


def test_the_backstop_holds_an_estimate_and_changes_nothing(local):
    answers = [local.admit(run(), writing(most=10_000_000)) for _ in range(50)]
    assert {(a.output_limit, a.held.nanos, a.capped, a.pressure) for a in answers} == {(None, usd(0.02), False, None)}


def test_a_request_is_left_alone_while_the_budget_covers_its_worst_case(local):
    answer = local.admit(run(max_usd=5), writing())
    assert (answer.output_limit, answer.held.nanos) == (None, 128_000 * RATE)


def test_calls_that_set_no_limit_run_side_by_side(local):
    answers = [local.admit(run(max_usd=1), writing()) for _ in range(12)]
    assert all(answer.for_budget and answer.output_limit >= 4096 for answer in answers)
    assert local.state().held.nanos <= usd(1)


@pytest.mark.parametrize("limit", [None, 700, 45_000, 64_000, 500_000])
@pytest.mark.parametrize("ceiling", [0.05, 1, 7])
def test_replies_that_use_their_whole_limit_spend_nine_tenths_and_no_more_than_all(local, limit, ceiling):
    info, cost, billed = run(max_usd=ceiling), writing(limit, input_usd=0.001), 0
    for wave in range(1000):
        answers = {f"{wave}-{n}": None for n in range(16)}
        answers = {call_id: local.admit(info, cost, call_id) for call_id in answers}
        for call_id, answer in answers.items():
            if isinstance(answer, Admitted):
                dollars = 0.001 + (answer.output_limit or limit or 128_000) * RATE / 1e9
                billed += usd(dollars)
                local.do(Settle("run", call_id, step(dollars), cut_short=answer.for_budget, can_retry=True))
        if local.state().kill:
            break
    assert usd(0.9 * ceiling) <= billed <= usd(ceiling)


def test_a_reply_cut_at_a_share_is_tried_again_with_all_that_is_left(world):
    info = run(max_usd=1)
    first = world.admit(info, writing(), "first").output_limit
    assert world.do(Settle("run", "first", step(first * RATE / 1e9), cut_short=True, can_retry=True)).retry
    assert world.admit(info, writing(), "second").output_limit == 100_000 - first
    result = world.do(Settle("run", "second", step(1 - first * RATE / 1e9), cut_short=True, can_retry=True))
    assert (result.retry, result.refusal.killed, result.refusal.ceiling) == (False, True, True)
    assert "cut short" in result.refusal.reason


def test_parallel_replies_that_outgrow_their_shares_are_all_tried_again(local):
    info = run(max_usd=1)
    limits = [local.admit(info, writing(), str(n)).output_limit for n in range(4)]
    local.do(Settle("run", "0", step()))
    for n in 1, 2, 3:
        assert local.do(Settle("run", str(n), step(limits[n] * RATE / 1e9), cut_short=True, can_retry=True)).retry
    assert local.admit(info, writing(), "again").output_limit == 100_000 - sum(limits[1:])
    local.do(Settle("run", "again", step()))
    assert kinds([local.admit(info, writing()) for _ in range(4)]) == [4, 0, 0]


def test_a_stream_that_outgrows_its_share_is_refused_and_the_run_keeps_its_budget(local):
    info, cost = run(max_usd=1), writing(streams=True)
    limit = [local.admit(info, cost, call_id).output_limit for call_id in "ab"][1]
    local.do(Settle("run", "a", step()))
    stop = local.do(Settle("run", "b", step(limit * RATE / 1e9), cut_short=True)).refusal
    assert (stop.killed, stop.ceiling, local.state().hit_ceiling) == (False, True, True)
    assert local.admit(info, cost).output_limit == 100_000 - limit


def test_a_stream_gets_the_most_until_the_run_has_made_calls_side_by_side(local):
    info, cost = run(max_usd=1), writing(streams=True)
    assert [local.admit(info, cost, call_id).output_limit for call_id in "ab"] == [65_536, 6250]
    for call_id in "ab":
        local.do(Settle("run", call_id, step()))
    assert kinds([local.admit(info, cost) for _ in range(10)]) == [10, 0, 0]


def test_a_reply_cut_by_a_shared_budget_is_refused_without_a_kill(local):
    local.configure("budgets: [{name: daily, per: all, every: day, max_usd: 0.05}]")
    assert local.admit(run(), writing(), "cut").output_limit == 5000
    stop = local.do(Settle("run", "cut", step(0.05), cut_short=True)).refusal
    assert (stop.rule, stop.killed, local.state().hit_ceiling) == ("daily", False, True)


def test_the_limit_allows_for_tokens_choices_and_the_least_that_a_provider_takes(local):
    cost = CallCost(400, 0, RATE, None, 128_000, choices=2)
    assert local.admit(run("a", max_tokens=1000), cost).output_limit == 300
    assert isinstance(local.admit(run("b", max_usd=0.01), writing(8000, least_output=1025)), Rejected)
    assert isinstance(local.admit(run("c", max_usd=1), writing(can_limit=False)), Rejected)


def test_an_output_cap_lowers_a_limit_and_never_raises_one(local):
    local.configure("budgets: [{name: brief, max_output_tokens: 500}]")
    answers = [local.admit(run(), writing(limit)) for limit in (None, 9000, 100)]
    assert [(answer.output_limit, answer.for_budget) for answer in answers] == [(500, False)] * 2 + [(None, False)]
    assert local.admit(run(), fixed(0.01)).output_limit is None


def test_a_free_call_passes_a_spent_dollar_budget(local):
    local.call(run(max_usd=1), 1)
    assert isinstance(local.admit(run(max_usd=1), CallCost(500, 0, 0, None, 4000)), Admitted)


def test_a_call_that_costs_more_than_it_showed_kills_at_once(local):
    local.call(run(max_usd=1), 0.1, event=step(1.2))
    assert local.settled.refusal.reason == "the run has used $1.20 of its budget of $1.00"


def test_a_second_guard_takes_over_the_hold_and_the_call_is_charged_once(world):
    first = world.admit(run(max_usd=0.05, max_steps=1), writing(), "sdk")
    second = world.admit(run("guessed"), writing(first.output_limit), "gateway", takes_over=("run", "sdk"))
    assert (second.took_over.id, second.for_budget, second.step) == ("run", True, 1)
    assert world.do(Settle("run", "gateway", step(0.01))).counted
    assert not world.do(Settle("run", "sdk", step(0.01))).counted
    assert (world.state().spent.nanos, world.state().held.nanos, world.state("guessed")) == (usd(0.01), 0, None)


def test_naming_a_hold_that_is_not_open_gains_nothing(local):
    assert local.calls_that_pass(5, run(max_steps=2), takes_over=("run", "made-up")) == 2


def test_a_tool_that_passes_two_guards_and_the_transcript_counts_once(local):
    local.configure("budgets: [{name: one, per: tool, max_steps: 1, max_concurrent: 1}]")
    call = tool_call()
    assert kinds([local.admit(run(), call_id=name, tool="search", source=name) for name in ("sdk", "mcp")]) == [2, 0, 0]
    assert [local.do(Settle("run", name, call, key=7, source=name)).counted for name in ("mcp", "sdk")] == [True, False]
    assert local.admit(run(), reports=[Report(call, 8, "transcript")]).repeated == [0]
    assert local.state().spent.tool_calls == 1


def test_reports_that_came_with_a_call_that_waited_are_folded_once_it_goes(local):
    info, reports = run(max_usd=1), [Report(tool_call(), 1, "transcript")]
    local.admit(info, fixed(0.6), "first")
    assert isinstance(local.admit(info, fixed(0.6), "second", reports=reports), Wait)
    local.do(Settle("run", "first", step(0.1)))
    assert local.admit(info, fixed(0.6), "second", reports=reports).repeated == []


def test_a_sessions_note_outlasts_its_run(world):
    world.admit(run(session="run"), call_id="first")
    world.do(Settle("run", "first", step(), remember={5: b"five", 6: SESSION_NOTE}))
    for _ in range(2):
        world.pass_time(20 * 86_400)
        world.do(Tick())
    found = world.do(Recall([5, 6]))
    assert (found.key, found.run_id, found.idle_seconds) == (6, "run", pytest.approx(40 * 86_400, abs=60))


def test_a_note_leads_back_to_its_run(world):
    world.admit(run(session="chat"), call_id="first")
    world.do(Settle("run", "first", step(), remember={5: b"five", 2**63 - 1: b"last"}))
    world.pass_time(30)
    found = world.do(Recall([4, 2**63 - 1, 5]))
    assert (found.value, found.run_id, found.session, found.idle_seconds) == (b"last", "run", "chat", 30)
    assert world.do(Recall([4])) is None


def test_usage_that_keeps_going_missing_kills(local):
    assert local.calls_that_pass(9, run(), 0.01, outcome="missing") + local.calls_that_pass(1, run(), 0.01) == 10
    assert local.calls_that_pass(20, run(), 0.01, outcome="missing") == 10
    assert local.state().kill.rule == "missing-usage"


def test_repeated_provider_errors_make_the_next_attempt_wait_ever_longer(local):
    pauses = []
    for _ in range(8):
        began = local.now_ns
        while isinstance(local.call(run(), outcome="error"), Wait):
            local.now_ns += 50_000_000
        pauses.append((local.now_ns - began) / 1e9)
    assert pauses[:3] == [0, 0, 0]
    assert all(0.125 * 2**n <= pause <= 0.25 * 2**n + 0.05 for n, pause in enumerate(pauses[3:]))
    local.pass_time(10)
    assert local.calls_that_pass(3, run()) == 3


def test_calls_that_fail_side_by_side_count_as_one_error(local):
    for n in range(10):
        local.admit(run(), call_id=str(n))
    local.pass_time(1)
    for n in range(10):
        local.do(Settle("run", str(n), step(), "error"))
    assert isinstance(local.admit(run()), Admitted)
