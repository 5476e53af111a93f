"""Spring AI. Its model calls follow the GenAI conventions, and its other spans have the operation `framework`."""

from tailstop_collector.normalize.dialect import Dialect, Keys, has

_KIND = "spring.ai.kind"

DIALECT = Dialect(
    name="spring-ai",
    speaks=has(_KIND),
    role=lambda span: "tool" if span.attributes[_KIND] == "tool_call" else "other",
    keys=Keys(
        session=("spring.ai.chat.client.conversation.id",),
        tool=("spring.ai.tool.definition.name",),
        arguments=("spring.ai.tool.call.arguments",),
        result=("spring.ai.tool.call.result",),
    ),
)
