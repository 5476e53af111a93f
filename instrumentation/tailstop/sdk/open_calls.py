"""Tool calls that are open at a kill need a result, or providers reject the conversation's next turn."""

from tailstop.errors import log
from tailstop.guard.driver import Flow
from tailstop.sdk import context
from tailstop.sdk.errors import RunKilled, kill_in
from tailstop.sdk.runtime import runtime

STOPPED = "Tailstop stopped the run before this call's result was recorded. It may or may not have been carried out."


def answer_after_kill(error: BaseException, answer: Flow[None]) -> Flow[None]:
    """Runs `answer` if a kill is what ended a framework's invocation. Its failure does not hide the kill."""
    try:
        if (yield from _is_kill(error)):
            yield from answer
    except Exception:
        log.exception("Could not give results to the tool calls that were open at the kill")


def _is_kill(error: BaseException) -> Flow[bool]:
    if kill_in(error) or isinstance(error, RunKilled):
        return True
    if isinstance(error, Exception | GeneratorExit):
        return False
    refusal, _ = yield from runtime().guard.check(context.current().scope)  # a deadline comes as a cancellation
    return refusal is not None
