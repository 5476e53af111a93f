"""OpenLIT follows the GenAI conventions, but passes on Anthropic's and Bedrock's input without the cache."""

from tailstop_collector.normalize.dialect import Dialect, Keys

DIALECT = Dialect(
    name="openlit",
    speaks=lambda span: "openlit" in span.source.scope and span.source.scope.endswith(("anthropic", "bedrock")),
    keys=Keys(fresh_input=("gen_ai.usage.input_tokens",)),
)
