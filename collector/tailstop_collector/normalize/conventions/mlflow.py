"""MLflow Tracing, in which every value is JSON text."""

from tailstop.core.values import name_of
from tailstop_collector.normalize.dialect import Dialect, Keys, Role, has
from tailstop_collector.otlp.spans import ReceivedSpan

_KIND = "mlflow.spanType"
_ROLES: dict[str, Role] = {"CHAT_MODEL": "step", "LLM": "step", "TOOL": "tool", "AGENT": "agent"}


def _role(span: ReceivedSpan) -> Role | None:
    kind = name_of(span.attributes[_KIND])
    if kind == "EMBEDDING" and "mlflow.chat.tokenUsage" in span.attributes:
        return "step"
    return _ROLES.get(kind, "other")


DIALECT = Dialect(
    name="mlflow",
    speaks=has(_KIND),
    role=_role,
    keys=Keys(
        session=("mlflow.trace.session",),
        model=("mlflow.llm.model",),
        provider=("mlflow.llm.provider",),
        usage=("mlflow.chat.tokenUsage",),
        prompt=("mlflow.spanInputs",),
        reply=("mlflow.spanOutputs",),
        arguments=("mlflow.spanInputs",),
        result=("mlflow.spanOutputs",),
    ),
)
