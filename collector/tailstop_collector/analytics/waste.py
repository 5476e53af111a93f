"""The kinds of waste, and what to do about each."""

import glob
import json

from tailstop.core.growth import LARGE_RESULT_TOKENS, TOKENS_PER_CHAR

LARGE_RESULT_CHARS = round(LARGE_RESULT_TOKENS / TOKENS_PER_CHAR)

# `{tool}` and `{message}` stand for the one that lost the most.
ADVICE = {
    "cache_off": "Caching was never asked for. Put a cache mark (cache_control) on the last message of each request.",
    "cache_model": "The model changed in mid-run, and each has its own cache. Switch only between runs or agents.",
    "cache_tools": "The tools changed between calls, which empties the cache. Send the same list, in the same order.",
    "cache_system": "The system prompt changed between calls. Move what varies, such as the time, to the last message.",
    "cache_message": "{message} changed after it was cached. Only append to the history, or trim it seldom.",
    "cache_idle": "The run stood idle past the cache's lifetime. Ask for a longer one, or compact before a wait.",
    "cache_prefix": "The start of the prompt probably changed between calls. Run under a guard to see where.",
    "cache_lost": "The prompt was unchanged, yet the provider did not serve it from its cache. Keep each run on one "
    "provider and region, with one cache key.",
    "loops": "Runs repeated {tool} and learned nothing new. Have the result say what to do next, or stop them sooner.",
    "tool_errors": "Calls of {tool} failed, and the model tried again. Mend the tool, or retry inside it.",
    "large_results": f"Results of {{tool}} were over {LARGE_RESULT_CHARS:,} characters, and each later call "
    "carried them. Return less, or cut them with a policy.",
    "after_kill": "Runs went on after a kill was requested. Put them under a guard, or act on the kill's webhook.",
    "failed_runs": "These runs failed. Look at the costliest, and add a rule that stops such runs sooner.",
}


def advice(kind: str, subject: str) -> str:
    """`subject` is a tool's name or a message's number, and may be empty."""
    return ADVICE[kind].format(
        tool=f"`{subject}`" if subject else "a step" if kind == "loops" else "a tool",
        message=f"Message {subject}" if subject else "A message",
    )


def policy_yaml(kind: str, task: str, subject: str) -> str | None:
    """For tailstop.yaml, where a policy would help."""
    if kind == "large_results":
        setting = f"context: {{max_result_chars: {LARGE_RESULT_CHARS}}}"
    elif kind == "loops" and subject:
        setting = f"tools:\n      {_pattern(subject)}: {{repeats: block}}"
    else:
        return None
    return f"policies:\n  - task: {_pattern(task)}\n    {setting}\n"


def _pattern(name: str) -> str:
    """One that matches this name alone, quoted."""
    return json.dumps(glob.escape(name), ensure_ascii=not name.isprintable())
