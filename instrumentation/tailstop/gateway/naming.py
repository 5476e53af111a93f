"""Which run a request belongs to, from its path and headers."""

from contextlib import suppress
from typing import Any
from urllib.parse import unquote

from msgspec import structs
from multidict import MultiMapping

from tailstop.access import Denied
from tailstop.coding_clis import CLIS
from tailstop.core.attributes import SUBSCRIPTION_LABEL
from tailstop.core.identity import MAX_LABELS, RESERVED_LABELS
from tailstop.core.tokens import Token, foreign_run
from tailstop.gateway.addresses import CEILINGS, NAMES
from tailstop.guard.driver import Flow
from tailstop.guard.guard import Guard
from tailstop.guard.scope import Scope
from tailstop.ledger import Agent, Ceilings, Own, RunInfo
from tailstop.trace_context import MAX_NAME_LENGTH, is_name, with_task, within_trace

DEFAULT_TASK = "gateway"
OWN_HEADERS = "x-tailstop-"
OTHER_HEADERS = {"token", "call"}  # the second is from the SDK's guard to ours
SESSION_HEADERS = tuple(header for cli in CLIS for header in cli.session_headers)


def scope_of(in_path: dict[str, str], headers: MultiMapping[str]) -> Scope:
    """The path is set by whoever started the program, so it outranks the program's own headers."""
    in_headers = _said_in(headers)
    said = in_headers | in_path
    session = said.get("session") or next(filter(None, map(headers.get, SESSION_HEADERS)), "")
    worker, depth = _worker(headers, session)
    agent = _name("agent", said.get("agent", "subagent" if worker else ""))
    cli = next((cli for cli in CLIS if cli.sent(headers)), None)
    billing = SUBSCRIPTION_LABEL if cli and cli.on_subscription(headers) else {}
    run = RunInfo(
        id=_name("run", said.get("run", "")),
        task=_name("task", said.get("task", "")),
        session=_name("session", session) or None,
        labels=_labels(in_headers.get("labels")) | _labels(in_path.get("labels")) | billing,
        ceilings=Ceilings() if said.keys().isdisjoint(CEILINGS) else _lowest(in_path, in_headers),
        lower_only=True,
    )
    agents = [Agent(agent, _name("worker", worker))] if agent else []
    state, blocker = _name("state", said.get("state", "")), _name("blocker", said.get("blocker", ""))
    attended = cli.name if cli and not run.id else ""  # whoever names the run has made it a job
    return Scope(run, agents, depth=max(depth, len(agents)), state=state, blocker=blocker, cli=attended)


def traced_scope_of(in_path: dict[str, str], headers: MultiMapping[str]) -> Scope:
    return with_task(within_trace(scope_of(in_path, headers), headers), DEFAULT_TASK)


def confined(guard: Guard, scope: Scope, caller: Token) -> Flow[Scope]:
    """The scope with a personal token's labels and task. Raises before the guard can learn or tell of another's run."""
    if not caller.owner:
        return scope
    scope = yield from guard.describe(structs.replace(scope, token=caller))
    caller.check_task(scope.run.task)
    if scope.run.id and (yield Own(caller.owner, [scope.run.id])):
        raise foreign_run(scope.run.id)
    return scope


def _said_in(headers: MultiMapping[str]) -> dict[str, str]:
    said = {
        lower.removeprefix(OWN_HEADERS): value
        for name, value in headers.items()
        if (lower := name.lower()).startswith(OWN_HEADERS)
    }
    for name in said.keys() - NAMES - OTHER_HEADERS:  # a misspelt ceiling must not pass for one
        raise Denied(400, f"unknown header {OWN_HEADERS}{name}; the known ones end in {', '.join(sorted(NAMES))}")
    return said


def _worker(headers: MultiMapping[str], session: str) -> tuple[str, int]:
    """A coding CLI's subagent, and its depth as far as the headers show it."""
    for cli in CLIS:
        if subagent := cli.subagent_in(headers, session):
            return subagent
    return "", 0


def _name(kind: str, text: str) -> str:
    if not is_name(text):
        raise Denied(400, f"the {kind} must be printable UTF-8 of at most {MAX_NAME_LENGTH} characters")
    return text


def _labels(text: str | None) -> dict[str, str]:
    if not text:
        return {}
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if len(pairs) > MAX_LABELS or not all(name.strip() and equals for name, equals, _ in pairs):
        raise Denied(400, f"labels must look like team=blue,tier=free, and number at most {MAX_LABELS}")
    labels = {_name("label", unquote(name.strip())): _name("label", unquote(value.strip())) for name, _, value in pairs}
    if any(name.startswith(RESERVED_LABELS) for name in labels):
        raise Denied(400, 'labels that start with "tailstop." are Tailstop\'s own')
    return labels


def _lowest(in_path: dict[str, str], in_headers: dict[str, str]) -> Ceilings:
    return _ceilings(in_path).lowered(_ceilings(in_headers))


def _ceilings(said: dict[str, str]) -> Ceilings:
    figures: dict[str, Any] = {}
    for name in said.keys() & CEILINGS.keys():
        figure: object = said[name][:40]  # text that is no number is left for `Ceilings` to refuse
        with suppress(ValueError):
            figure = CEILINGS[name](said[name])
        figures[name.replace("-", "_")] = figure
    try:
        return Ceilings(**figures)
    except ValueError as error:
        raise Denied(400, str(error).replace("_", "-", 1)) from None
