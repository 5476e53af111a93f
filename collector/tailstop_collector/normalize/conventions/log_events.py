"""A call's messages as log events beside its span: one for each message and choice, or one with all of them."""

from collections import Counter

from msgspec import structs

from tailstop.core.redact import REDACTED
from tailstop.core.values import name_of, parsed
from tailstop_collector.normalize.dialect import Dialect, has
from tailstop_collector.otlp.logs import BODY, EVENT_NAME
from tailstop_collector.otlp.spans import Attributes, ReceivedSpan

DETAILS = "gen_ai.client.inference.operation.details"
ROLES = {f"gen_ai.{role}.message": role for role in ("system", "user", "assistant", "tool")}
MESSAGES = ROLES | {"gen_ai.choice": "choice", DETAILS: "details"}


def without_history(events: list[ReceivedSpan]) -> list[ReceivedSpan]:
    """Each call logs its whole prompt again, and only what follows the model's last message bears on the run.

    Messages that a coarse clock gave one time are set a nanosecond apart, in the order in which they came.
    """
    ties: Counter[tuple[str, int]] = Counter()
    replied_ns: dict[str, int] = {}
    timed = []
    for event in events:
        if event.name in ROLES:
            at_ns = event.start_ns + ties[event.parent_id, event.start_ns]
            ties[event.parent_id, event.start_ns] += 1
            if ROLES[event.name] == "assistant":
                replied_ns[event.parent_id] = max(at_ns, replied_ns.get(event.parent_id, 0))
            timed.append(structs.replace(event, start_ns=at_ns, end_ns=at_ns))
        else:
            timed.append(event)
    return [one for one in timed if one.name not in ROLES or one.start_ns >= replied_ns.get(one.parent_id, 0)]


def _restate(event: ReceivedSpan) -> Attributes:
    name, body = name_of(event.attributes.get(EVENT_NAME)), parsed(event.attributes[BODY])
    if name == "gen_ai.choice":
        return {"gen_ai.output.messages": [body]}
    if name not in ROLES:
        return {}
    content = body.get("content") if isinstance(body, dict) else body
    if ROLES[name] == "tool":
        content = [{"type": "tool_call_response", "response": content}]
    return {"gen_ai.input.messages": [{"role": ROLES[name], "content": REDACTED if content is None else content}]}


DIALECT = Dialect(name="genai", speaks=has(BODY), role=lambda event: "other", restate=_restate)
