"""The built-in rules. A shape is one round of a run that would go on for ever."""

import base64
import random
import uuid

import pytest
from msgspec import msgpack

from tailstop.core.facts import Facts
from tailstop.core.story import story
from tests.core.play import Play

PAGE = "A long page of text, with enough words in it to say something of its own about the matter in hand"
TEST_OUTPUT = "test_refund.py::test_partial FAILED\nAssertionError: {} != 0\n{} failed, 31 passed in {}s"


def same_call(run, n):
    run.call("lookup_account", {"id": 7}, '{"name": "Ada", "plan": "basic", "since": "2019", "city": "London"}')


def fast_polling(run, n):
    run.wait(2)
    run.call("job_status", {"id": 7}, "pending")


def same_write_with_the_same_confirmation(run, n):
    run.call("send_mail", {"to": "ada"}, "sent")


def two_calls_in_turn(run, n):
    run.call("ab"[n % 2], {}, f"{PAGE} {n % 2}")


def cycle_of_twelve(run, n):
    run.call("read", {"file": n % 12}, f"{PAGE} {n % 12}")


def shuffled_calls(run, n):
    file = random.Random(n).randrange(5)
    run.call(f"tool_{file}", {}, f"{PAGE} {file}")


def results_that_differ_in_duration_and_pid(run, n):
    run.call("shell", {"command": "make"}, f"[pid {4000 + 37 * n}] nothing to do. Finished in {n * 13}ms")


def one_error_for_any_flag(run, n):
    run.call("shell", {"command": f"deploy --try-{n}"}, "permission denied", failed=True)


def one_error_with_changing_ids_and_paths(run, n):
    run.call("read", {"n": n}, f"cannot open /srv/{n}/a.txt ({uuid.UUID(int=n + 1)}) after 0.{n}s", failed=True)


def errors_with_no_flag(run, n):
    run.call("query", {"n": n}, "Error: no such table")


def exit_codes_under_a_fresh_id(run, n):
    head = f"Chunk ID: {random.Random(n).randbytes(3).hex()}\nWall time: 0.{n}1 seconds"
    run.call("exec", {"cmd": "make"}, f"{head}\nProcess exited with code 2\nOutput:\nmake: no rule")


def results_over_a_changing_footer(run, n):
    run.call("shell", {"command": "ls"}, f"{PAGE}\n<budget>\nnoch {9_000_000 - 713 * n} Tokens\n</budget>")


def receipts_with_a_fresh_id(run, n):
    run.call("mail", {"to": "ada"}, f'{{"ok": true, "ref": "{uuid.UUID(bytes=random.Random(n).randbytes(16))}"}}')


def one_command_described_anew(run, n):
    run.call("shell", {"command": "ls -l", "why": f"Den Ordner {chr(97 + n % 26) * 3} ansehen"}, PAGE)


def one_command_described_anew_in_japanese(run, n):
    run.call(
        "shell",
        {"command": "ls -l", "why": f"一覧を確認する{chr(0x3042 + n)}"},
        "該当するファイルが見つかりませんでした",
    )


def slow_failures(run, n):
    run.call("test", {}, TEST_OUTPUT.format(3, 1, 45), failed=True, seconds=45)


def cycle_with_slow_calls_in_it(run, n):
    run.call("check", {"part": n % 8}, f"{PAGE} {n % 8}", seconds=10)


def numbered_orders_with_one_reply(run, n):
    nudge_tokens = 200 * bool(run.nudges and run.nudges[-1].step == run.facts.steps)
    run.step(
        "All is done.",
        user=f"Runde {n}. Mach weiter, bis alle Rezepte umgerechnet sind.",
        context=1000 + 50 * n + nudge_tokens,
    )


def same_call_beside_a_note_that_counts(run, n):
    run.call("lookup", {"id": 7}, PAGE, user=f"You have used {n} of your steps, and {90 - n} are left")


def failing_tool_with_no_content(run, n):
    run.call("fetch", None, None, failed=True)


def searches_that_find_nothing(run, n):
    run.call("search", {"words": f"refund policy {chr(97 + n % 26) * 3}"}, "No results found.")


def edits_that_leave_the_test_as_it_is(run, n):
    if n % 2:
        run.call("test", {}, TEST_OUTPUT.format(3, 1, n / 7), failed=True)
    else:
        run.call("edit", {"patch": n}, "Edited refund.py")


def churn_with_no_reported_progress(run, n):
    run.call("edit", {"patch": n}, f"{PAGE} {n}")
    run.progress({"passing": 12 + n % 2})


def handing_back_and_forth(run, n):
    giver, taker = ("billing", "support") if n % 2 else ("support", "billing")
    run.mark("agent", agent=giver, worker=str(n))
    run.call(f"transfer_to_{taker}", {"why": n}, "Transferred", agent=giver, worker=str(n))
    run.mark("handoff", agent=giver, name=taker)


def two_agents_talking_past_each_other(run, n):
    run.step(f"Over to you, round {n}", agent="ab"[n % 2])


def blank_replies_between_two_agents(run, n):
    run.step("", agent="ab"[n % 2])


def text_only_agent_that_repeats_itself(run, n):
    run.step("Action: search[refund]", user=f"Observation: nothing, in {n}ms", context=1000 + n)


def compactions_with_no_work_between(run, n):
    run.step(f"Summary {n}", user=f"Summarise part {n}", compaction=True)


def swelling_context(run, n):
    run.step(f"Let me think more about point {n}", user="Plan it", context=1000 + 500 * n)


def parallel_calls_asked_for_again(run, n):
    run.step(asks=4)
    for file in range(4):
        run.tool("read", {"file": file}, f"{PAGE} {file}")


RUNAWAYS = [
    same_call,
    fast_polling,
    same_write_with_the_same_confirmation,
    two_calls_in_turn,
    cycle_of_twelve,
    shuffled_calls,
    results_that_differ_in_duration_and_pid,
    one_error_for_any_flag,
    one_error_with_changing_ids_and_paths,
    errors_with_no_flag,
    exit_codes_under_a_fresh_id,
    results_over_a_changing_footer,
    receipts_with_a_fresh_id,
    one_command_described_anew,
    one_command_described_anew_in_japanese,
    slow_failures,
    cycle_with_slow_calls_in_it,
    numbered_orders_with_one_reply,
    same_call_beside_a_note_that_counts,
    failing_tool_with_no_content,
    searches_that_find_nothing,
    edits_that_leave_the_test_as_it_is,
    churn_with_no_reported_progress,
    handing_back_and_forth,
    two_agents_talking_past_each_other,
    blank_replies_between_two_agents,
    text_only_agent_that_repeats_itself,
    compactions_with_no_work_between,
    swelling_context,
    parallel_calls_asked_for_again,
]


def paging_by_cursor(run, n):
    run.call("next_page", {}, f"rows {n * 50} to {n * 50 + 49}")


def paging_by_offset(run, n):
    run.call("read", {"offset": n * 100}, f"{PAGE} {n}")


def scrolling(run, n):
    run.call("scroll", {"down": 1}, "Scrolled")
    run.call("look", {}, f"{PAGE} {n}")


def slow_polling(run, n):
    run.wait(300)
    run.call("job_status", {"id": 7}, "pending")


def polling_with_a_sleep_tool(run, n):
    run.call("sleep", {"seconds": 60}, "", seconds=60)
    run.call("job_status", {"id": 7}, "pending")


def polling_that_blocks(run, n):
    run.call("terminal", {"keys": ""}, f"Still running. {PAGE}", seconds=5)


def polling_that_sleeps_and_fails(run, n):
    run.call("shell", {"command": "sleep 2; checks"}, "Exit code 8\npending", seconds=2)


def polling_that_backs_off(run, n):
    run.wait(min(2**n, 20))
    run.call("fetch", {"page": 1}, "too many requests", failed=True)


def clicks_that_each_bring_a_page(run, n):
    run.call("click", {"name": "Later"}, '{"success": true}', user=f"Page:\n- week {n}\n- button Later")


def edits_with_a_wordy_receipt(run, n):
    edit = {"file": "a.py", "old": f"x = {n}", "new": f"x = {n + 1}"}
    run.call("Edit", edit, "The file a.py was changed, and there is no need to read it again to see that it was.")


def a_person_who_asks_in_the_same_words(run, n):
    run.call("test", {}, TEST_OUTPUT.format(3, 1, 0.4), failed=True, user="Run the tests again")
    run.step("One still fails")


def crash_reports_as_data(run, n):
    run.call("report", {"id": n}, f"Traceback (most recent call last):\nKeyError: {n}")


def batch_of_names(run, n):
    name = " ".join("".join(random.Random(2 * n + i).choices("abcdefgh", k=6)) + "son" for i in (0, 1))
    run.call("enrol", {"name": name}, f"{name} is now in the address book")


def polling_that_shows_progress(run, n):
    run.call("job_status", {"id": 7}, f'{{"done": {n}, "elapsed": {n * 2}}}')


def edits_that_move_the_test(run, n):
    run.call("edit", {"patch": n}, "Edited refund.py")
    run.call("test", {}, TEST_OUTPUT.format(3, 99 - n // 3, 0.4), failed=True)


def edits_that_move_an_error_from_file_to_file(run, n):
    run.call("edit", {"patch": n}, "ok")
    run.call("lint", {}, f"src/part_{n}.py: unused import", failed=True)


def edits_that_keep_the_tests_passing(run, n):
    run.call("edit", {"patch": n}, "ok")
    run.call("test", {}, f"{PAGE}\n32 passed, 0 failed in 1.{n}s")


def search_move_edit(run, n):
    run.call("search", {"name": n}, f"src/{n}.py")
    run.call("move", {"file": n}, "")
    run.call("edit", {"file": n}, "The file has been updated. Review the changes and make sure that they are right.")


def batch_with_one_answer(run, n):
    run.call("stock", {"item": n}, "in stock")


def batch_of_classifications(run, n):
    run.step("positive", user=f"Review {n}", context=1000 + n)


def batch_with_the_document_in_the_system_prompt(run, n):
    run.step("positive", user="Classify it", context=random.Random(n).randrange(500, 5000))


def workers_that_each_run_one_test(run, n):
    run.mark("agent", agent="worker", worker=str(n), depth=1)
    run.call("test", {}, PAGE, user="Run the test", agent="worker", worker=str(n), depth=1)
    run.step("It ran", user="Run the test", agent="worker", worker=str(n), depth=1)


def turns_that_each_make_one_call(run, n):
    run.call("balance", {}, PAGE, user=f"Question {n}")
    run.step("Your balance is the same")


def turns_that_each_delegate_the_same(run, n):
    run.step(user=f"Question {n}", asks=1, agent="front")
    run.call("balance", {}, PAGE, user="Look it up", agent="back", depth=1)


def handoffs_with_work_between(run, n):
    run.mark("handoff", agent="lead", name="worker")
    run.call("send_mail", {"to": n}, "sent", agent="worker")
    run.mark("handoff", agent="worker", name="lead")
    run.step("Next one", agent="lead")


def text_only_agent_that_pages(run, n):
    run.step("Action: next", user=f"Observation: page {n}", context=1000 + 100 * n)


def work_with_reported_progress(run, n):
    run.call("edit", {"patch": n}, "ok")
    run.progress({"passing": n // 6})


def compactions_with_work_between(run, n):
    run.step(f"Summary {n}", compaction=True)
    run.call("read", {"file": n}, f"{PAGE} {n}")


def redacted_calls(run, n):
    run.call("lookup", "__REDACTED__", "__REDACTED__")


def calls_with_no_content(run, n):
    run.call("lookup", None, None)


def partly_redacted_calls(run, n):
    run.call("lookup", {"customer": "__REDACTED__"}, '{"name": "__REDACTED__"}')


def steps_with_no_content(run, n):
    run.step(context=1000 + 500 * n, agent="ab"[n % 2])


def patient_retries(run, n):
    run.wait(60)
    run.step(failed=True)


GOOD_WORK = [
    paging_by_cursor,
    paging_by_offset,
    scrolling,
    slow_polling,
    polling_with_a_sleep_tool,
    polling_that_blocks,
    polling_that_sleeps_and_fails,
    polling_that_backs_off,
    clicks_that_each_bring_a_page,
    edits_with_a_wordy_receipt,
    a_person_who_asks_in_the_same_words,
    crash_reports_as_data,
    batch_of_names,
    polling_that_shows_progress,
    edits_that_move_the_test,
    edits_that_move_an_error_from_file_to_file,
    edits_that_keep_the_tests_passing,
    search_move_edit,
    batch_with_one_answer,
    batch_of_classifications,
    batch_with_the_document_in_the_system_prompt,
    workers_that_each_run_one_test,
    turns_that_each_make_one_call,
    turns_that_each_delegate_the_same,
    handoffs_with_work_between,
    text_only_agent_that_pages,
    work_with_reported_progress,
    compactions_with_work_between,
    redacted_calls,
    calls_with_no_content,
    partly_redacted_calls,
    steps_with_no_content,
    patient_retries,
]


def played(shape, rounds, run=None):
    run = run or Play()
    for n in range(rounds):
        shape(run, n)
    return run


def until_killed(shape, run):
    for n in range(100):
        if not run.kill:
            shape(run, n)
    return run


@pytest.mark.parametrize("shape", RUNAWAYS)
@pytest.mark.parametrize("good_steps", [0, 30])
def test_a_runaway_is_nudged_has_three_steps_to_heed_it_and_is_then_killed(shape, good_steps):
    run = until_killed(shape, played(paging_by_offset, good_steps))
    first_pass = {cycle_of_twelve: 12, cycle_with_slow_calls_in_it: 14, slow_failures: 10}.get(shape, 0)

    assert run.kill.rule == "loop"
    assert run.kill.loop
    assert good_steps < run.nudges[0].step <= run.kill.step - 3
    assert run.kill.step <= good_steps + first_pass + 24
    assert good_steps <= run.facts.worst_loop.first_step <= good_steps + first_pass + 10


@pytest.mark.parametrize("shape", GOOD_WORK)
def test_good_work_is_not_killed(shape):
    assert played(shape, 60).kill is None


@pytest.mark.parametrize("shape", [shape for shape in GOOD_WORK if "edits_that_move" not in shape.__name__])
def test_good_work_is_not_even_nudged(shape):
    assert [verdict.reason for verdict in played(shape, 30).verdicts] == []


def test_eleven_edits_may_each_be_followed_by_the_same_failing_test():
    assert played(edits_that_leave_the_test_as_it_is, 22).kill is None


def test_a_cycle_of_two_hundred_calls_is_killed_in_its_second_pass():
    run = played(lambda run, n: run.call("read", {"part": n % 200}, f"{PAGE} {n % 200}"), 230)
    assert run.kill.step == 219
    assert "30 calls in a row to `read` that only repeated earlier calls or errors in steps 201 to 230" in story(
        run.facts
    )


@pytest.mark.parametrize(("seconds", "cents", "polls"), [(10, 1, 200), (4, 1, 360), (60, 10, 50)])
def test_waiting_ends_once_it_is_long_or_has_cost_much(seconds, cents, polls):
    def poll(run, n):
        run.step(asks=1, cents=cents)
        run.tool("wait", {}, PAGE, seconds=seconds)

    run = played(poll, polls)
    assert not run.verdicts
    assert played(poll, 7, run).kill.step >= run.nudges[0].step + 3


def test_a_share_of_failures_only_nudges():
    run = played(lambda run, n: run.call("shell", {"try": n}, f"fault {n}", failed=True), 60)
    assert run.nudges
    assert run.kill is None


def test_calls_that_one_failure_cancelled_count_once():
    def cancelled(run, n):
        run.step(asks=8)
        run.tool("read", {"file": n}, f"no file {n}", failed=True)
        for other in range(7):
            run.tool("read", {"file": f"{n}-{other}"}, "cancelled", failed=True)

    assert not played(cancelled, 3).verdicts


def test_a_result_that_reports_a_failure_counts_as_an_error():
    run = played(lambda run, n: run.call("fare", {}, '{"error": "the service is down"}'), 3)
    assert (run.facts.errors, run.facts.last_failed_tool) == (3, "fare")


def test_a_failure_that_outlasts_the_window_is_still_counted():
    def read_edit_edit_test(run, n):
        run.call("read", {"file": n}, f"{PAGE} {n}")
        run.call("edit", {"first": n}, "ok")
        run.call("edit", {"second": n}, "ok")
        run.call("test", {}, TEST_OUTPUT.format(3, 1, 0.4), failed=True)

    assert (
        "12 times across changes in steps 4 to 48, which cost $0.12"
        in until_killed(read_edit_edit_test, Play()).kill.reason
    )


@pytest.mark.parametrize("shape", [handing_back_and_forth, two_agents_talking_past_each_other])
def test_each_handoff_counts_once_however_it_shows(shape):
    assert 10 <= until_killed(shape, Play()).kill.step <= 11


def test_a_rule_can_kill_a_call_that_keeps_failing_amid_other_failures():
    def thrash(run, n):
        run.call("read", {"file": n}, f"{PAGE} {n}")
        run.call("install", {"version": n}, f"no version {n}", failed=True)
        run.call("edit", {"patch": n}, "ok")
        run.call("start", {}, "module not found", failed=True)

    run = Play('rules: [{name: thrash, when: "thrashing >= 3", then: kill}]')
    assert until_killed(thrash, run).kill.step == 12


def test_a_retry_storm_is_killed_but_a_few_retries_are_not():
    run = Play()
    for _ in range(10):
        played(lambda run, n: run.step(failed=True), 5, run)
        run.step(asks=1)
    assert not run.verdicts

    assert "15 model calls in a row fail" in until_killed(lambda run, n: run.step(failed=True), run).kill.reason


def test_calls_that_fail_side_by_side_are_one_failure():
    run = Play()
    for _ in range(40):
        run.step(failed=True)
        run.wait(-1)
    run.wait(1)
    run.step(asks=30)
    for n in range(30):
        run.tool("fetch", {"page": n}, "service unavailable" if n % 2 else f"fault {n}", failed=True)
    assert not run.verdicts


def test_threads_that_make_the_same_call_at_once_are_no_loop():
    run = Play()
    for _ in range(8):
        run.step(asks=1)
        run.wait(-1)
    for _ in range(8):
        run.tool("test", {}, PAGE)
    assert not run.verdicts


@pytest.mark.parametrize(
    ("tool", "answer"),
    [
        ("mail_send", "Die Nachricht wurde erfolgreich an den Empfänger zugestellt und im Archiv abgelegt."),
        ("mail", "邮件已成功发送给收件人。副本已保存到已发送文件夹中"),
        ("lint", "No issues found."),
        ("lint", '{"errors": [], "warnings": [], "valid": true}'),
    ],
)
def test_a_batch_may_get_one_receipt_in_any_language(tool, answer):
    assert played(lambda run, n: run.call(tool, {"item": n}, answer), 40).verdicts == []


def test_threads_of_different_speeds_may_each_make_the_same_call_once():
    run = Play()
    began = run.now_ns
    for seconds in range(1, 13):
        run.now_ns = began
        run.step(user="Review", asks=1, seconds=seconds)
        run.tool("read_config", {}, "a long text " * 9, seconds=0)
        run.step(f"Finding {seconds}", seconds=0)
    assert run.verdicts == []


def test_tool_calls_with_no_steps_can_loop():
    run = until_killed(lambda run, n: run.tool("lookup", {}, PAGE), Play())
    assert run.kill.reason.startswith("Called `lookup` with the same arguments and result 6 times. (repeats >= 6")


def test_a_run_that_heeds_the_nudge_goes_on_and_is_nudged_for_its_next_loop():
    run = played(same_call, 5)
    played(paging_by_offset, 30, run)
    played(fast_polling, 5, run)

    assert run.kill is None
    assert [nudge.step for nudge in run.nudges] == [3, 40]
    assert run.nudges[1].nudge.startswith("You called `job_status` with the same arguments and result 5 times.")


def test_an_exempt_tool_may_repeat():
    config = "loops: {exempt_tools: ['job_*']}"
    assert not played(fast_polling, 50, Play(config)).verdicts
    assert played(same_call, 50, Play(config)).kill


def test_a_tool_may_be_exempt_in_some_tasks():
    config = "loops: {exempt: [{tool: 'job_*', task: 'watch-*'}]}"
    assert not played(fast_polling, 50, Play(config, task="watch-ci")).verdicts
    assert played(fast_polling, 50, Play(config, task="other")).kill


def test_what_counts_as_waiting_is_a_setting():
    assert not played(fast_polling, 50, Play("loops: {wait_seconds: 2}")).verdicts


def test_workers_that_spawn_workers_trip_rules_on_depth_and_agents():
    run = Play('rules: [{name: deep, when: "depth > 3", then: kill}, {name: wide, when: "agents > 20", then: kill}]')

    def spawn(depth, name):
        run.mark("agent", agent="worker", worker=name, depth=depth)
        run.step(asks=4, agent="worker", worker=name, depth=depth)
        for child in range(4 if depth < 4 else 0):
            spawn(depth + 1, f"{name}.{child}")

    spawn(1, "0")
    assert [(verdict.rule, verdict.step, verdict.loop) for verdict in run.verdicts] == [
        ("deep", 3, False),
        ("wide", 20, False),
    ]


def test_facts_stay_small_however_long_and_wide_the_run():
    assert len(msgpack.encode(played(paging_by_offset, 500).facts)) < 2000

    def everything_new(run, n):
        run.mark("state", name=f"state {n}")
        run.mark("handoff", agent=str(n), name=str(n + 1))
        run.call("read", {"n": n}, f"{PAGE} {n}", user=str(n), agent=str(n))

    assert len(msgpack.encode(played(everything_new, 1000).facts)) < 5000


def test_the_story_names_the_loop_with_its_steps_and_cost():
    run = played(same_call, 8, played(paging_by_offset, 23))
    played(paging_by_cursor, 2, run)

    told = "Called `lookup_account` with the same arguments and result 8 times in steps 24 to 31, which cost $0.08"
    assert story(run.facts) == f"{told} of $0.33."
    assert "Ada" not in run.kill.reason


def test_the_story_of_a_long_loop_keeps_its_first_step():
    assert "100 times in steps 1 to 100, which cost $1.00 of $1.00" in story(played(same_call, 100).facts)


def test_the_story_names_each_tool_of_a_cycle():
    run = until_killed(lambda run, n: run.call("abc"[n % 3], {}, f"{PAGE} {n % 3}"), Play())
    assert run.kill.reason.startswith("Made 10 calls in a row to `a`, `b` and `c` that only repeated")


def test_the_story_says_when_a_cycle_has_more_tools_than_it_names():
    run = until_killed(lambda run, n: run.call("abcde"[n % 5], {}, f"{PAGE} {n % 5}"), Play())
    assert "`a`, `b`, `c` and others" in run.kill.reason


def test_the_story_leaves_out_what_another_agent_spent_meanwhile():
    run = Play()
    for n in range(14):
        if n in (0, 5, 9, 13):
            run.call("lookup", {}, PAGE, agent="stuck")
        else:
            run.call("read", {"file": n}, f"{PAGE} {n}", agent="busy")
    assert story(run.facts).endswith("4 times in steps 1 to 14, which cost $0.04 of $0.14.")
    assert run.facts.stale_nanos == 30_000_000


def test_the_story_tells_of_the_costliest_loop():
    run = Play()
    for _ in range(4):
        run.step(asks=1, cents=100)
        run.tool("dear", {}, PAGE)
    played(paging_by_cursor, 30, run)
    assert story(played(same_call, 26, run).facts).startswith(
        "Called `dear` with the same arguments and result 4 times"
    )


def test_the_story_of_a_good_run_has_its_totals_and_states():
    run = Play()
    for n, state in enumerate(["lookup", "verify", "lookup", "billing", "lookup", "billing", "lookup"]):
        run.mark("state", name=state)
        run.call("work", {"n": n}, f"result {n}", failed=n == 2)

    assert story(run.facts) == (
        "Made 7 steps and 7 tool calls for $0.07. 1 call failed, most recently `work`."
        " Entered billing at step 4 and returned to lookup three times."
    )


# As format 1 stored them after four failed calls to `read`.
FORMAT_1_FACTS = (
    "3AAXBATNAZDOAmJaAAAAAAAEzjuaygDPAAAAAhhxGgDOAcnDgKRyZWFkoMCBoJ4AzwAAAAIYcRoAAAAAAcRY7tQ+i6WW0mBh7ZTAAQAAAAAAAAAB"
    "AO7UPoulltJgYe2UwAIAAACAlhhLAgDu1D6LpZbSYGHtlMADAAAAgJaYSwMA7tQ+i6WW0mBh7ZTABAAAAMDh5EsEAAQEDwMDkaRyZWFkzwAAAAHc"
    "1lAAl8QEF78BxsQAgKDPAAAAAdzWUAAAAIencmVwZWF0cwSsc3R1Y2tfY2hlY2tzBKtzYW1lX2Vycm9ycwSrZXJyb3JzX2luXzgErGVycm9yc19p"
    "bl8yNASrc3RhbGVfY2FsbHMDrXN0YWxlX3Jlc3VsdHMDh6tlcnJvcnNfaW5fOASsZXJyb3JzX2luXzI0BKdyZXBlYXRzBKxzdHVja19jaGVja3ME"
    "q3NhbWVfZXJyb3JzBKtzdGFsZV9jYWxscwOtc3RhbGVfcmVzdWx0cwOYp3JlcGVhdHMEkaRyZWFkAQQAzgJiWgDCmKdyZXBlYXRzBJGkcmVhZAEE"
    "AM4CYloAwpDA"
)


def test_facts_of_format_1_keep_their_totals_and_story_and_go_on():
    run = Play()
    run.facts = msgpack.decode(base64.b64decode(FORMAT_1_FACTS), type=Facts)
    run.now_ns = run.facts.latest_ns

    assert (run.facts.steps, run.facts.errors, run.facts.peak_signs["repeats"]) == (4, 4, 4)
    assert story(run.facts).endswith("4 times in steps 1 to 4, which cost $0.04 of $0.04.")
    assert until_killed(same_call, run).kill.step == 10


def test_an_agent_that_enters_its_run_again_is_still_one_agent():
    run = Play()
    for entry, name in enumerate(["support"] * 3 + ["billing"]):
        assert "agents" not in story(run.facts)
        run.mark("agent", agent=name, worker=str(entry), depth=1)

    assert "with 2 agents" in story(run.facts)
