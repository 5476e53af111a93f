"""An event loop keeps turning while the ledger is locked, and a cancelled call leaves no hold."""

import asyncio
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest

import tailstop
from tailstop.export import spool
from tests.support.gateway import Books, Gateway
from tests.support.waiting import eventually

HELLO = {"model": "gpt-4.1", "max_tokens": 100, "messages": [{"role": "user", "content": "Hello"}]}


@contextmanager
def locked(home):
    with closing(sqlite3.connect(home / "ledger.sqlite", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@pytest.fixture
def client(home, provider):
    tailstop.init()
    yield openai.AsyncOpenAI(base_url=f"{provider.url}/v1", max_retries=0)
    tailstop.shutdown()


@tailstop.tool
async def look_up():
    return "found"


async def start_a_run(client):
    async with tailstop.run("inner"), tailstop.agent("clerk"):
        return True


async def call_a_model(client):
    return await client.chat.completions.create(**HELLO)


async def call_a_tool(client):
    return await look_up()


@tailstop.run("inner")
async def pieces():
    yield 1
    yield 2


def test_a_run_whose_start_is_cancelled_while_it_waits_for_the_ledger_ends(home, client):
    async def main():
        async with tailstop.run("job"):
            with locked(home), pytest.raises(TimeoutError):
                await asyncio.wait_for(tailstop.run("job", id="late").__aenter__(), 0.3)

    asyncio.run(main())
    tailstop.shutdown()

    spans = [span for file in home.rglob("*.jsonl") for span in spool.parse(file.read_bytes())[1]]
    ends = [span for span in spans if span.attributes.get("tailstop.run.boundary") == "end"]
    assert "late" in [span.attributes["tailstop.run.id"] for span in ends]


def test_an_async_generator_is_closed_without_holding_up_the_loop(home, client):
    async def main():
        await anext(generator := pieces())
        with locked(home):
            closing = asyncio.ensure_future(generator.aclose())
            await asyncio.sleep(0.3)
            assert not closing.done()
        await closing

    asyncio.run(main())


@pytest.mark.parametrize("work", [start_a_run, call_a_model, call_a_tool])
def test_an_async_agent_goes_on_while_its_call_waits_for_the_ledger(home, client, work):
    async def main():
        async with tailstop.run("job", max_usd=1):
            await call_a_model(client)  # the first call loads the price list
            with locked(home):
                task = asyncio.create_task(work(client))
                await asyncio.sleep(0.3)  # this returns only if the loop is free, since the lock outlasts it
                assert not task.done()
            return await task

    assert asyncio.run(main())


def test_a_call_that_is_cancelled_while_it_waits_for_the_ledger_is_not_sent_and_holds_nothing(home, client, provider):
    async def main():
        async with tailstop.run("job", id="job", max_usd=1):
            await call_a_model(client)
            with locked(home), pytest.raises(TimeoutError):
                await asyncio.wait_for(call_a_model(client), 0.3)

    asyncio.run(main())

    with Books(home) as books:
        assert books.settled("job", steps=2).spent.nanos == round(provider.bill_usd * 1e9)
    assert provider.calls == 1


def test_the_gateway_answers_while_a_call_waits_for_the_ledger(home, provider):
    with Gateway(home, provider.config) as gateway, ThreadPoolExecutor() as threads:
        with locked(home):
            call = threads.submit(gateway.chat, run="job")
            time.sleep(0.3)
            assert gateway.request("GET", "/healthz", timeout=5).status == 200
            assert not call.done()

        assert eventually(call.done) and call.result().status == 200
