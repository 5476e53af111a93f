"""Several collectors on one PostgreSQL and one ClickHouse."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import pytest

from tailstop.errors import TailstopError
from tailstop.ledger import BudgetUse, Figures
from tailstop_cli.stack import is_healthy
from tailstop_collector.store import Overloaded, open_store
from tests.collector.ingest.test_order import NO_KILLS, everything, mixed_spans
from tests.support.agent_spans import body_of, run_spans, send
from tests.support.collector import Collector
from tests.support.pipeline import Pipeline
from tests.support.span_changes import child_of, unnamed
from tests.support.waiting import eventually, free_port

TOO_LONG = 'rules: [{name: long, when: "steps > 4", then: kill}]\n'


def before_insert(member, table, act):
    """Has `act` happen once, just before this collector next writes to the table."""
    database = member.store.database

    def insert(name, rows):
        if name == table:
            del database.insert
            act()
        type(database).insert(database, name, rows)

    database.insert = insert


def die():
    raise Overloaded("the collector has died")


def test_spans_scattered_over_collectors_at_once_give_the_figures_of_one_machine(join, home):
    rng = random.Random(1)
    spans = mixed_spans(rng)
    with closing(Pipeline(home, NO_KILLS)) as alone:
        alone.send(spans)
        expected = everything(alone)

    members = [join(NO_KILLS) for _ in range(3)]
    spans += rng.sample(spans, len(spans) // 4)
    rng.shuffle(spans)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda at: [members[at].send(spans[at + part :: 9]) for part in (0, 3, 6)], range(3)))
    assert everything(members[0]) == expected


@pytest.mark.parametrize("table", ["span_rows", "run_rows"])
def test_a_run_that_two_collectors_write_at_once_is_judged_whole_and_killed_once(join, table):
    config = TOO_LONG + "budgets: [{name: daily, per: team, every: day, max_usd: 200}]"
    one, other = join(config), join(config)
    spans = list(run_spans("a", 6, ended=False, **{"tailstop.label.team": "blue"}))
    before_insert(one, table, lambda: other.send(spans[6:], [child_of(spans[0])]))
    one.send(spans[:6])

    run = other.run("a")
    assert (run.steps, run.spans, run.kill.rule, run.kill.step) == (6, 13, "long", 5)
    assert one.rows("SELECT count(*) FROM spans WHERE counted") == [(12,)]
    assert (one.ledger.do(Figures()).kills, one.ledger.do(BudgetUse())[0].steps) == (1, 6)


def test_a_resend_finishes_what_a_collector_left_half_written(join):
    one, other = join(TOO_LONG), join(TOO_LONG)
    spans = list(run_spans("a", 6, ended=False))
    before_insert(one, "run_rows", die)
    with pytest.raises(Overloaded):
        one.send(spans[:6])

    other.send(spans[:6])
    assert (other.run("a").status, other.run("a").steps) == ("running", 3)
    one.send(spans[6:])
    assert (other.run("a").kill.step, other.run("a").spans) == (5, 12)


@pytest.mark.parametrize("at_once", [False, True])
def test_a_trace_joins_the_run_that_its_root_names_at_another_collector(join, at_once):
    one, other = join(), join()
    *children, root = run_spans("named", 2)
    if at_once:
        before_insert(one, "span_rows", lambda: other.send([root]))
    else:
        other.send([root])
    one.send(unnamed(children))
    assert one.rows("SELECT id, steps, spans FROM runs") == [("named", 2, 5)]


def test_a_session_stays_one_run_while_any_collector_hears_from_it(join):
    one, other = join(), join()

    def call(age_seconds):
        step = unnamed(run_spans("", 1, age_seconds=age_seconds, **{"session.id": "chat"}))[0]
        return [{**step, "parentSpanId": ""}]

    for member, age in (one, 2500), (other, 2000), (other, 1500), (one, 1000):
        member.send(call(age))
    assert one.rows("SELECT id, steps FROM runs") == [("chat", 4)]

    before_insert(one, "span_rows", lambda: other.send(call(500)))
    one.send(call(0))
    assert one.rows("SELECT id, steps FROM runs") == [("chat", 6)]


def test_a_person_s_outcome_survives_another_collector_s_commit(join):
    one, other = join(), join()
    spans = list(run_spans("a", 2))
    one.send(spans[:2])
    before_insert(one, "run_rows", lambda: other.writer.set_outcome("a", "failure"))
    one.send(spans[2:])
    assert (one.run("a").outcome, one.run("a").steps) == ("failure", 2)


def test_a_run_outlives_its_collector_and_sigterm_stores_what_was_accepted(databases, receiver, tmp_path_factory):
    spans = list(run_spans("a", 6, ended=False))
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        starting = [Collector(tmp_path_factory.mktemp("home"), TOO_LONG + receiver.config, env=databases) for _ in "ab"]
        one, other = pool.map(stack.enter_context, starting)
        send(one, spans[:6])
        one.kill()
        send(other, spans[4:])
        assert receiver.wait_for("run.killed")["step"] == 5

        connection = HTTPConnection("127.0.0.1", other.port)
        body = body_of(run_spans("last", 2))
        connection.putrequest("POST", "/v1/traces")
        connection.putheader("Content-Type", "application/json")
        connection.putheader("Content-Length", str(len(body)))
        connection.endheaders(body[:100])
        assert other.get("runs/a")["steps"] == 6
        other.process.send_signal(signal.SIGTERM)
        eventually(lambda: not is_healthy(other.url))
        connection.send(body[100:])
        assert (connection.getresponse().status, other.process.wait()) == (200, 0)

    with closing(open_store(one.home, databases["TAILSTOP_STORE"])) as store:
        assert store.run("last").steps == 2
    assert len(receiver.of_type("run.killed")) == 1


def test_while_clickhouse_is_down_spans_are_refused_and_none_is_lost(join, clickhouse):
    member, spans = join(), list(run_spans("a", 2))
    member.send(spans[:2])
    clickhouse.crash()
    try:
        with pytest.raises(Overloaded, match="ClickHouse at"):
            member.send(spans[2:])
        assert not member.writer.queue.healthy
    finally:
        clickhouse.start()
    member.send(spans[2:])
    assert (member.run("a").spans, member.writer.queue.healthy) == (5, True)


def test_a_bad_address_or_a_newer_format_is_refused_and_no_password_is_shown(clickhouse, home):
    newer = clickhouse.new_database()
    open_store(home, newer).close()
    clickhouse.execute("INSERT INTO meta_rows VALUES (99, 0)", newer)
    for address, cause in [
        (newer, "has format 99"),
        ("mysql://ann:hunter2@127.0.0.1/db", "must look like"),
        ("clickhouse://ann:hunter2@127.0.0.1:port/db", "must look like"),
        (f"clickhouse://ann:hunter2@127.0.0.1:{free_port()}", "cannot answer"),
    ]:
        with pytest.raises(TailstopError, match=cause) as refusal:
            open_store(home, address)
        assert "hunter2" not in str(refusal.value)
