"""Pydantic Logfire, which follows the GenAI conventions but writes some spans twice."""

from tailstop_collector.normalize.dialect import Dialect, Keys, Role, has
from tailstop_collector.otlp.spans import ReceivedSpan

_TYPE = "logfire.span_type"
_ANSWERED = has("gen_ai.usage.input_tokens", "gen_ai.output.messages", "response_data")


def _role(span: ReceivedSpan) -> Role | None:
    kind = span.attributes[_TYPE]
    if kind == "pending_span":  # announces a span that will come again under another id
        return "dropped"
    if "request_data" not in span.attributes:
        return None
    # A streamed call is a span that ends with the headers, and then a log that has the reply.
    return "step" if kind == "log" or span.failed or _ANSWERED(span) else "other"


DIALECT = Dialect(
    name="logfire",
    speaks=has(_TYPE),
    role=_role,
    keys=Keys(prompt=("gen_ai.input.messages", "request_data"), reply=("gen_ai.output.messages", "response_data")),
)
