"""64 callers on one $1 run, with real processes and servers that are killed under them."""

import itertools
import multiprocessing
import os
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from tailstop.ledger import Admit, End, GetRuns, Kill, Ledger, Rejected, Settle, Wait, open_ledger
from tailstop.ledger.remote import Remote
from tests.ledger.world import RATE, run, step, usd, writing
from tests.support.collector import Collector
from tests.support.postgres import Postgres
from tests.support.waiting import eventually

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")

RUN = run(max_usd=1)
COST = writing(300, input_usd=0.001)


def call_until_refused(ledger, bill):
    """Each reply uses its whole limit. `bill` stands for the provider, and is told before the ledger is."""
    while True:
        admit = Admit(RUN, uuid.uuid4().hex, COST)
        while isinstance(answer := ledger.do(admit), Wait):
            time.sleep(answer.seconds)
        if isinstance(answer, Rejected):
            return answer.refusal
        nanos = COST.input_nanos + (answer.output_limit or COST.output_limit) * RATE
        bill(nanos)
        ledger.do(Settle(RUN.id, admit.call_id, step(nanos / 1e9), cut_short=answer.for_budget))


@pytest.mark.parametrize("deaths", [0, 2])
def test_64_workers_in_4_forked_processes_share_one_dollar(home, deaths):
    ledger, context = open_ledger(), multiprocessing.get_context("fork")
    (bills := home / "bills").touch()

    def work(dies):
        calls = itertools.count()

        def bill(nanos):
            with bills.open("a") as file:
                file.write(f"{nanos}\n")
            if dies and next(calls) == 3:
                os._exit(9)
            time.sleep(0.002)

        with ThreadPoolExecutor(16) as pool:
            list(pool.map(lambda _: call_until_refused(ledger, bill), range(16)))

    workers = [context.Process(target=work, args=(n < deaths,)) for n in range(4)]
    for worker in workers:
        worker.start()
    for worker in workers[:deaths]:
        worker.join()
    if deaths:
        ledger.do(End(RUN.id, abandon_holds=True))  # rather than wait for their leases to run out
    for worker in workers:
        worker.join()
    billed = sum(map(int, bills.read_text().split()))
    state = ledger.do(GetRuns([RUN.id]))[RUN.id]
    assert usd(0.8 if deaths else 0.9) <= billed <= state.spent.nanos <= usd(1)
    assert call_until_refused(open_ledger(), None).killed


def test_two_collectors_on_one_postgres_lose_nothing_when_one_dies_and_postgres_restarts(tmp_path, receiver):
    billed, phases = [], {60: threading.Event(), 130: threading.Event()}

    def bill(nanos):
        billed.append(nanos)
        for calls, passed in phases.items():
            if len(billed) >= calls:
                passed.wait()

    with ExitStack() as stack:
        postgres = stack.enter_context(Postgres())
        homes = [tmp_path / name for name in ("first", "second")]
        for home in homes:
            home.mkdir()
        collectors = [Collector(home, receiver.config, env={"TAILSTOP_LEDGER": postgres.url()}) for home in homes]
        pool = stack.enter_context(ThreadPoolExecutor(66))
        first, second = pool.map(stack.enter_context, collectors)
        ledgers = [stack.enter_context(closing(Ledger(Remote(one.url)))) for one in collectors]
        for passed in phases.values():
            stack.callback(passed.set)
        callers = [pool.submit(call_until_refused, ledgers[n % 2], bill) for n in range(64)]

        eventually(lambda: len(billed) >= 60)
        receiver.status = 503
        ledgers[0].do(Kill("early", run=run("early")))
        eventually(lambda: first.get("deliveries")["deliveries"][0]["attempts"])
        phases[60].set()
        first.kill()
        receiver.status = 200
        ledgers[0].link.backend = Remote(second.url)  # as a load balancer would

        eventually(lambda: len(billed) >= 130)
        phases[130].set()
        postgres.crash()
        postgres.start()

        assert {(caller.result().killed, caller.result().rule) for caller in callers} == {(True, "ceiling")}
        assert usd(0.9) <= sum(billed) <= usd(1)
        eventually(lambda: ledgers[1].do(GetRuns([RUN.id]))[RUN.id].spent.nanos == sum(billed))
        eventually(lambda: [one["state"] for one in second.get("deliveries")["deliveries"]] == ["delivered"] * 2)
        assert {data["run_id"] for data in receiver.of_type("run.killed")} == {"early", RUN.id}
        assert len(set(receiver.ids)) == 2
