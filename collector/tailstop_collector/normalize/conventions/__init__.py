"""One file for each convention. A span may speak several, and the earlier one here has the first word."""

from tailstop_collector.normalize.conventions import (
    coding_clis,
    genai,
    langfuse,
    langsmith,
    litellm,
    log_events,
    logfire,
    mlflow,
    openinference,
    openlit,
    span_events,
    spring_ai,
    traceloop,
    vercel,
)

DIALECTS = (
    log_events.DIALECT,
    *coding_clis.DIALECTS,
    logfire.DIALECT,
    openinference.DIALECT,
    langfuse.DIALECT,
    langsmith.DIALECT,
    mlflow.DIALECT,
    vercel.ANTHROPIC_BEFORE_6,
    vercel.DIALECT,
    litellm.DIALECT,
    openlit.DIALECT,
    traceloop.DIALECT,
    spring_ai.DIALECT,
    span_events.DIALECT,
    genai.DIALECT,
)
