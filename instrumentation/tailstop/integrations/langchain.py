"""LangChain's tools. Its model calls need nothing but the HTTP hooks."""

import json
from functools import partial
from typing import Any

from langchain_core.messages import ToolMessage

from tailstop.integrations import adapt
from tailstop.sdk.tools import ToolUse, arun_tool, run_tool


def hook(base: Any) -> None:
    for method, driver in {"run": run_tool, "arun": arun_tool}.items():
        adapt(base.BaseTool, method, partial(_execute, driver))


def _execute(driver: Any, original: Any, tool: Any, tool_input: Any, *args: Any, **options: Any) -> Any:
    call_id = options.get("tool_call_id") or ""

    def refuse(reason: str) -> Any:
        return ToolMessage(reason, tool_call_id=call_id, name=tool.name, status="error") if call_id else reason

    def answer(content: Any) -> Any:
        shown = content if isinstance(content, str | list) else json.dumps(content)
        return ToolMessage(shown, tool_call_id=call_id, name=tool.name) if call_id else content

    arguments = tool._filter_injected_args(tool_input) if isinstance(tool_input, dict) else tool_input
    use = ToolUse(tool.name, arguments, call_id, read=_read, refuse=refuse, answer=answer)
    return driver(use, partial(original, tool, tool_input, *args, **options))


def _read(result: Any) -> tuple[Any, bool]:
    return (result.content, result.status == "error") if isinstance(result, ToolMessage) else (result, False)
