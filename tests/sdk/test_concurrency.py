import logging.handlers
import multiprocessing
import queue
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest

import tailstop
from tests.sdk import jobs
from tests.sdk.harness import ROOT, values


def test_threads_stay_in_their_run(guarded, ask):
    with tailstop.run("support") as run:
        threads = [threading.Thread(target=lambda: (ask(), ask())) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert values(guarded.steps(), "tailstop.run.id") == [run.id] * 8


def test_a_pools_thread_takes_each_submitters_run(guarded, ask):
    with ThreadPoolExecutor(1) as pool:
        for name in ("first", "second"):
            with tailstop.run("support", id=name):
                pool.submit(ask).result()
        assert pool.submit(tailstop.current_run).result() is None
    assert values(guarded.steps(), "tailstop.run.id") == ["first", "second"]


def test_a_kill_in_a_thread_ends_it_quietly_and_leaves_the_block(guarded, provider):
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        thread = threading.Thread(target=jobs.keep_calling)
        thread.start()
        thread.join()
    assert provider.calls == 3


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_process_stays_in_its_run_and_ends_with_it(method, guarded, provider):
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=3):
        jobs.call()
        process = multiprocessing.get_context(method).Process(target=jobs.keep_calling)
        process.start()
        process.join()
    assert (provider.calls, process.exitcode) == (3, 3)


@pytest.mark.parametrize("kind", [multiprocessing.get_context("fork").Pool, ProcessPoolExecutor])
def test_a_pool_of_processes_takes_each_submitters_run(kind, guarded, provider):
    with kind(2) as pool:
        with tailstop.run("support") as first:
            assert list(pool.map(jobs.call, range(3))) == [200] * 3
        with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=4):
            list(pool.map(jobs.keep_calling, range(2)))
    assert (guarded.state(first.id).spent.steps, provider.calls) == (3, 7)


def test_a_python_subprocess_stays_in_its_run_and_gets_the_providers_refusal(guarded, provider):
    program = "from tests.sdk.jobs import call; print(call(1), call(2), call(3))"
    with pytest.raises(tailstop.RunKilled), tailstop.run("support", max_steps=2):
        statuses = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split()
    assert statuses[:2] == ["200", "200"]
    assert statuses[2].startswith("4")
    assert provider.calls == 2


def test_a_worker_that_a_run_started_takes_each_jobs_run_and_survives_a_kill(guarded, provider):
    waiting, statuses = queue.Queue(), []

    def serve():
        while text := waiting.get():
            statuses.append(jobs.call(text))
            waiting.task_done()

    def submit(*texts):
        for text in texts:
            waiting.put(text)
        waiting.join()

    with pytest.raises(tailstop.RunKilled), tailstop.run("support", id="first", max_steps=1):
        (worker := threading.Thread(target=serve)).start()
        submit("one", "two")
    with tailstop.run("support", id="second"):
        submit("three")
    submit("four")
    waiting.put(None)
    worker.join()
    assert [status == 200 for status in statuses] == [True, False, True, True]
    assert [guarded.state(name).spent.steps for name in ("first", "second")] == [1, 1]


def test_a_librarys_thread_leaves_the_run_when_that_ends(guarded):
    seen, records = queue.SimpleQueue(), queue.SimpleQueue()
    handler = logging.Handler()
    handler.emit = lambda record: seen.put(getattr(tailstop.current_run(), "id", None))
    listener = logging.handlers.QueueListener(records, handler)
    with tailstop.run("support", id="first"):
        listener.start()
        records.put(logging.makeLogRecord({}))
        assert seen.get() == "first"
    records.put(logging.makeLogRecord({}))
    assert seen.get() is None
    listener.stop()


def test_your_own_thread_keeps_its_ceiling_after_the_block_and_its_end_is_logged(guarded, provider, caplog):
    go = threading.Event()
    with tailstop.run("support", max_steps=3):
        thread = threading.Thread(target=lambda: (go.wait(), jobs.keep_calling()), daemon=True, name="straggler")
        thread.start()
    go.set()
    thread.join()
    assert provider.calls == 3
    assert "ended the thread straggler" in caplog.text


def test_a_queue_that_is_a_pool_of_clients_moves_no_thread_into_another_run(guarded, provider):
    pool = queue.Queue()
    with tailstop.run("support", id="first"):
        pool.put("client")

    with pytest.raises(tailstop.RunKilled), tailstop.run("support", id="second", max_steps=2):
        thread = threading.Thread(target=lambda: (pool.get(), jobs.keep_calling()), daemon=True)
        thread.start()
        thread.join()

    assert (provider.calls, guarded.state("second").spent.steps) == (2, 2)
