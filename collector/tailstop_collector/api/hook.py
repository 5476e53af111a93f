"""The other end of `tailstop hook`. All of its thinking is done here, so that the command can start quickly."""

from typing import Annotated, Any

from fastapi import APIRouter, Response

from tailstop.coding_clis import BY_NAME, cli_that_sent
from tailstop.coding_clis.types import HookEvent
from tailstop.core import fingerprints
from tailstop.core.events import ToolCall
from tailstop.ledger import Hook, RunInfo
from tailstop_collector.api.plumbing import Asker, NotFound, Parts, answer, body_of, on_guard_threads

router = APIRouter(tags=["agents"])

Line = dict[str, Any]


@router.post("/hook")
@on_guard_threads
def hook(parts: Parts, caller: Asker, line: Annotated[Line, body_of(Line)], cli: str | None = None) -> Response:
    """Takes what a coding CLI gives a hook, and answers what the hook is to print. No text of it is kept."""
    if (sender := BY_NAME.get(cli) if cli else cli_that_sent(line)) is None:
        raise NotFound(f"the coding CLI must be one of {', '.join(BY_NAME)}")
    if (event := sender.hook_event(line)) is None:
        return answer({})
    run = RunInfo(event.session, sender.task, event.session)
    operation = _operation(caller.confined(run) if caller.owner else run, event)
    said, name = parts.ledger.do(operation), line["hook_event_name"]
    if said.refusal:
        return answer(sender.hooks.stop(name, said.refusal.message))
    if said.nudge:
        context = {"hookEventName": name, "additionalContext": f"Tailstop: {said.nudge}"}
        return answer({"systemMessage": f"Tailstop told the model: {said.nudge}", "hookSpecificOutput": context})
    return answer({})


def _operation(run: RunInfo, event: HookEvent) -> Hook:
    if event.moment == "prompt":
        return Hook(run, event.moment)
    agent, depth = ("subagent", 1) if event.worker else ("", 0)
    call = ToolCall(0, 0, agent, event.worker, depth, event.tool, failed=event.failed)
    call.arguments = fingerprints.of_arguments(event.arguments)
    if event.moment == "after":
        call.result = fingerprints.of_result(event.result, event.failed, event.arguments)
    return Hook(run, event.moment, call, event.call_id or f"{event.worker} {event.tool} {call.arguments}")
