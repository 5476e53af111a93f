"""Generators and streamed responses stay in their run, wherever and whenever they are read."""

import asyncio
import contextlib
import contextvars
import gc
from concurrent.futures import ThreadPoolExecutor

import django.conf
import django.http
import fastapi.responses
import flask
import pytest
from fastapi import BackgroundTasks, Depends, FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from sse_starlette import EventSourceResponse
from starlette.concurrency import run_in_threadpool

import tailstop
from tailstop.sdk.runtime import runtime
from tests.sdk.harness import values
from tests.support.waiting import eventually


def run_id():
    return getattr(tailstop.current_run(), "id", None)


@pytest.fixture
def chapters(ask):
    def generate(count=20):
        try:
            for number in range(count):
                ask(f"Chapter {number}")
                yield "chapter,"
        except Exception:
            yield "sorry"

    return generate


async def asynchronous(items):
    for item in items:
        yield item


def assert_one_run_of(steps, guarded):
    (end,) = guarded.ends()
    assert values(guarded.steps(), "tailstop.run.id") == [end["tailstop.run.id"]] * steps
    assert all(step["end_ns"] <= end["end_ns"] for step in guarded.steps())


@pytest.mark.parametrize("resume", [next, lambda items: contextvars.Context().run(next, items)])
def test_a_block_in_a_generator_holds_the_generator_and_not_its_reader(resume, guarded):
    @contextlib.contextmanager
    def job(name):
        with tailstop.run("story", id=name):
            yield

    def story(name):
        with job(name), ThreadPoolExecutor(1) as pool:
            while True:
                with tailstop.run("part", id="inner"):
                    yield run_id()
                yield run_id()
                yield pool.submit(contextvars.copy_context().run, run_id).result()

    first, second = story("first"), story("second")
    with tailstop.run("reader", id="reader"):
        seen = [(resume(first), resume(second), run_id()) for _ in range(3)]
    assert seen == [("inner", "inner", "reader"), *[("first", "second", "reader")] * 2]
    assert run_id() is None
    first.close(), second.close()


def test_an_async_generator_and_its_tasks_stay_in_the_run_in_any_task(guarded):
    async def in_task():
        return run_id()

    async def everywhere():
        return {run_id(), *await asyncio.gather(in_task(), asyncio.to_thread(run_id), run_in_threadpool(run_id))}

    async def story():
        async with tailstop.run("story", id="job"):
            for _ in range(2):
                yield await everywhere()

    async def main():
        items, empty = story(), contextvars.Context()
        seen = [await anext(items), await everywhere(), await asyncio.create_task(anext(items), context=empty)]
        await items.aclose()
        return seen

    assert asyncio.run(main()) == [{"job"}, {None}, {"job"}]


@pytest.fixture
def enclosing_run(guarded):
    with tailstop.run("test") as run:
        yield run


def test_a_fixture_shares_its_block(enclosing_run):
    assert run_id() == enclosing_run.id


@pytest.mark.parametrize("response", [StreamingResponse, EventSourceResponse])
@pytest.mark.parametrize("kind", [iter, asynchronous])
def test_a_body_returned_from_the_block_is_killed_and_sends_its_last_event(response, kind, guarded, chapters):
    app = FastAPI()

    @app.get("/")
    async def story():
        with tailstop.run("story", max_steps=3), tailstop.agent("writer"):
            return response(kind(chapters()))

    text = TestClient(app).get("/").text
    assert (text.count("chapter"), text.count("sorry")) == (3, 1)
    assert_one_run_of(3, guarded)


def test_background_tasks_share_the_ceiling_and_end_the_run(guarded, chapters, ask):
    app = FastAPI()

    @app.get("/")
    @tailstop.run("story", max_steps=4)
    def story(background: BackgroundTasks):
        background.add_task(lambda: [ask(f"Summary {number}") for number in range(9)])
        return StreamingResponse(chapters(2))

    assert TestClient(app).get("/").text == "chapter,chapter,"
    assert_one_run_of(4, guarded)


@pytest.mark.parametrize("is_async", [False, True])
def test_a_decorated_generator_sends_its_last_event(is_async, guarded, chapters):
    app = FastAPI()

    def body():
        yield from chapters()

    async def async_body():
        for item in chapters():
            yield item

    app.get("/")(lambda: StreamingResponse(tailstop.run("story", max_steps=2)(async_body if is_async else body)()))
    assert TestClient(app).get("/").text == "chapter,chapter,sorry"
    assert_one_run_of(2, guarded)


@pytest.mark.parametrize("options", [{}, {"response_class": fastapi.responses.EventSourceResponse}])
def test_a_decorated_endpoint_that_yields_sends_its_last_event(options, guarded, chapters):
    app = FastAPI()

    @app.get("/", **options)
    @tailstop.run("story", max_steps=2)
    async def story():
        for item in chapters():
            yield item

    text = TestClient(app).get("/").text
    assert (text.count("chapter"), text.count("sorry")) == (2, 1)


def test_a_generator_that_swallows_every_error_is_still_stopped(guarded, ask):
    @tailstop.run("story", max_steps=2)
    def body():
        yield
        while True:
            with contextlib.suppress(Exception):
                ask()

    with pytest.raises(tailstop.RunKilled):
        list(body())


def test_a_decorated_body_inside_a_block_ends_whole(guarded, chapters):
    with tailstop.run("story", max_steps=1):
        response = flask.Response(tailstop.agent("writer")(chapters)())
    assert response.get_data() == b"chapter,sorry"


def test_a_body_that_does_not_handle_its_kill_breaks_off(guarded, ask):
    with tailstop.run("story", max_steps=1):
        response = flask.Response(ask(f"Chapter {number}").id for number in range(3))
    with pytest.raises(tailstop.RunKilled):
        response.get_data()


@pytest.mark.parametrize("wrap", [flask.Response, flask.stream_with_context, lambda body: (body, 200)])
def test_flask(wrap, guarded, chapters):
    app = flask.Flask("stories")

    @app.get("/")
    @tailstop.run("story", max_steps=2)
    def story():
        return wrap(chapters())

    assert app.test_client().get("/").text == "chapter,chapter,sorry"
    assert_one_run_of(2, guarded)


def test_flask_follows_a_generator_only_if_it_is_returned_from_inside_the_block(guarded, chapters):
    app = flask.Flask("stories")

    @app.get("/inside")
    def inside():
        with tailstop.run("story", max_steps=2):
            return flask.stream_with_context(chapters())

    @app.get("/after")
    def after():
        with tailstop.run("story", max_steps=2):
            pass
        return chapters(3)

    assert app.test_client().get("/inside").text == "chapter,chapter,sorry"
    assert app.test_client().get("/after").text == "chapter,chapter,chapter,"


@pytest.mark.parametrize("kind", [iter, asynchronous])
def test_django(kind, guarded, chapters):
    async def read(response):
        return [chunk async for chunk in response]

    if not django.conf.settings.configured:
        django.conf.settings.configure()
    with tailstop.run("story", max_steps=2):
        response = django.http.StreamingHttpResponse(kind(chapters()))
    assert b"".join(asyncio.run(read(response)) if response.is_async else response) == b"chapter,chapter,sorry"
    assert_one_run_of(2, guarded)


def test_a_response_that_is_never_sent_lets_its_run_end(guarded, chapters):
    with tailstop.run("story"):
        response = StreamingResponse(chapters())
    assert not guarded.ends()
    del response
    gc.collect()
    runtime().flush()
    assert len(guarded.ends()) == 1


def test_a_block_that_cannot_be_followed_says_so(guarded, caplog):
    def dependency():
        with tailstop.run("story", max_steps=1):
            yield

    app = FastAPI()
    app.get("/", dependencies=[Depends(dependency)])(lambda: "done")
    TestClient(app).get("/")
    assert "under no ceiling" in caplog.text


def test_a_browser_that_leaves_in_mid_stream_does_not_fail_the_run(guarded):
    async def scenario():
        left = asyncio.Event()

        async def body():
            yield "data: first\n\n"
            left.set()
            await asyncio.sleep(60)

        async def receive():
            await left.wait()
            return {"type": "http.disconnect"}

        async with tailstop.run("chat"):
            response = StreamingResponse(body())
        await response({"type": "http"}, receive, lambda message: asyncio.sleep(0))

    asyncio.run(scenario())
    assert [end["failed"] for end in eventually(guarded.ends)] == [False]
