"""Messages as span events, as Strands, Semantic Kernel and the earlier GenAI conventions have them."""

from tailstop.core.values import parsed
from tailstop_collector.normalize.conventions.log_events import DETAILS, ROLES
from tailstop_collector.normalize.dialect import Dialect, has
from tailstop_collector.otlp.spans import EVENTS, Attributes, ReceivedSpan

_CARRIERS = (DETAILS, "gen_ai.content.prompt", "gen_ai.content.completion")


def _restate(span: ReceivedSpan) -> Attributes:
    found: Attributes = {}
    prompt = []
    is_tool = "gen_ai.tool.name" in span.attributes and span.attributes.get("gen_ai.operation.name") == "execute_tool"
    events = span.attributes[EVENTS]
    for event in events if isinstance(events, list) else ():
        match event:
            case {"name": str(name), "attributes": dict(attributes)} if name in _CARRIERS:
                found |= attributes
            case {"name": "gen_ai.choice", "attributes": {"message": message}}:
                found["gen_ai.tool.call.result" if is_tool else "gen_ai.output.messages"] = message
            case {"name": "gen_ai.tool.message", "attributes": {"content": content}} if is_tool:
                found["gen_ai.tool.call.arguments"] = content
            case {"name": str(name), "attributes": {"content": content}} if name in ROLES:
                prompt.append({"role": ROLES[name], "content": content})
            case {"name": "gen_ai.choice", "attributes": {"gen_ai.event.content": choice}}:
                found["gen_ai.output.messages"] = choice
            case {"name": str(name), "attributes": {"gen_ai.event.content": text}} if name in ROLES:
                message = parsed(text)
                prompt.append((message if isinstance(message, dict) else {"content": text}) | {"role": ROLES[name]})
    if prompt:
        found["gen_ai.input.messages"] = prompt
    return {key: value for key, value in found.items() if key not in span.attributes}


DIALECT = Dialect(name="genai", speaks=has(EVENTS), restate=_restate)
