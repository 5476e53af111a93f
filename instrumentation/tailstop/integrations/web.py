"""Web frameworks. A response's body and its background tasks run after the handler, and stay in the handler's run."""

from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from tailstop.integrations import adapt
from tailstop.sdk import context
from tailstop.sdk.blocks import Continuation, Exit, watched_exits
from tailstop.sdk.errors import RunKilled
from tailstop.sdk.runs import RunBlock


def hook(module: Any) -> None:
    match module.__name__:
        case "starlette.responses":
            adapt(module.StreamingResponse, "__init__", _starlette_response)
        case "sse_starlette.sse":
            adapt(module.EventSourceResponse, "__init__", _starlette_response)
        case "fastapi.routing" if hasattr(module, "_closing_stream"):
            adapt(module, "_closing_stream", _fastapi_stream)
        case "starlette.background":
            adapt(module.BackgroundTask, "__init__", _background_task)
        case "werkzeug.wrappers.response":
            adapt(module.Response, "__init__", _werkzeug_response)
        case "flask.app":
            adapt(module.Flask, "dispatch_request", _flask_view)
        case "django.http.response":
            adapt(module.StreamingHttpResponse, "__init__", _django_response)


def _starlette_response(original: Any, response: Any, /, *args: Any, **options: Any) -> None:
    original(response, *args, **options)
    if _needs_following(response.body_iterator):
        response.body_iterator = _async_body(response.body_iterator, _continuation())


@asynccontextmanager
async def _fastapi_stream(original: Any, stream: Any) -> AsyncIterator[None]:
    """FastAPI reads an endpoint that yields server-sent events in a task of its own, inside this."""
    async with original(stream):
        with _ending_whole():
            yield


def _werkzeug_response(original: Any, response: Any, /, *args: Any, **options: Any) -> None:
    original(response, *args, **options)
    body = response.response
    if not response.is_sequence and not response.direct_passthrough and _needs_following(body):
        response.response = _body(body, _continuation())
        if hasattr(body, "close"):  # closing a generator that never started does not reach the one inside it
            response.call_on_close(body.close)


def _flask_view(original: Any, /, *args: Any, **options: Any) -> Any:
    """A view may return a bare generator from its block, which has ended by now. The generator enters the run again."""
    exits: list[Exit] = []
    token = watched_exits.set(exits)
    try:
        result = original(*args, **options)
    finally:
        watched_exits.reset(token)
    body = result[0] if isinstance(result, tuple) and result else result
    if not (isinstance(body, Generator) and exits and exits[-1].frame.ended_at and exits[-1].was_a_return()):
        return result
    scope = exits[-1].frame.scope
    body = RunBlock(scope.run, scope.policy).generate(body, catchable=True)
    return (body, *result[1:]) if isinstance(result, tuple) else body


def _django_response(original: Any, response: Any, /, streaming_content: Any = (), *args: Any, **options: Any) -> None:
    original(response, streaming_content, *args, **options)
    if getattr(response, "file_to_stream", None) is None and _needs_following(streaming_content):
        follow: Any = _async_body if response.is_async else _body
        response.streaming_content = follow(response.streaming_content, _continuation())


def _background_task(original: Any, task: Any, /, *args: Any, **options: Any) -> None:
    original(task, *args, **options)
    if continuation := _continuation():
        task.func = continuation.once(task.func, is_async=task.is_async)


def _continuation() -> Continuation | None:
    frame = context.entered()
    return Continuation(frame) if frame else None


def _needs_following(body: Any) -> bool:
    """Outside a run, only a generator can be one that `tailstop.run` has decorated. FastAPI wraps an endpoint's."""
    return context.entered() is not None or isinstance(getattr(body, "iterator", body), Generator | AsyncGenerator)


@contextmanager
def _ending_whole() -> Iterator[None]:
    """A body that has dealt with its kill ends normally. An error here would make the server drop the connection."""
    try:
        yield
    except RunKilled as kill:
        if not kill.handled:
            raise


def _body(chunks: Any, continuation: Continuation | None) -> Iterator[Any]:
    with _ending_whole():
        yield from continuation.generate(chunks, catchable=True) if continuation else chunks


async def _async_body(chunks: Any, continuation: Continuation | None) -> AsyncIterator[Any]:
    chunks = continuation.agenerate(chunks, catchable=True) if continuation else chunks
    try:
        with _ending_whole():
            async for chunk in chunks:
                yield chunk
    finally:
        if hasattr(chunks, "aclose"):
            await chunks.aclose()
