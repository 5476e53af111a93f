"""One file for each convention. A span may speak several, and the earlier one here has the first word."""

from tailstop_collector.normalize.conventions import (
    claude_code,
    codex,
    gemini_cli,
    genai,
    langfuse,
    langsmith,
    litellm,
    logfire,
    mlflow,
    openinference,
    openlit,
    span_events,
    traceloop,
    vercel,
)

DIALECTS = (
    claude_code.DIALECT,
    codex.DIALECT,
    gemini_cli.LOGS,
    gemini_cli.SPANS,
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
    span_events.DIALECT,
    genai.DIALECT,
)
