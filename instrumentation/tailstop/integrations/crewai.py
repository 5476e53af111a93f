"""CrewAI: a crew's kickoff is a run unless it is inside one, and each agent's work on a task is an agent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from crewai.agent.core import Agent
from crewai.task import Task
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.utilities.string_utils import sanitize_tool_name

from tailstop.integrations import around
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.stops import Stop
from tailstop.sdk.tools import ToolUse, arun_tool, run_tool


def hook(crew: Any) -> None:
    for method in ("kickoff", "akickoff"):
        around(crew.Crew, method)(partial(_work, lambda _: None))
    for method in ("execute_task", "aexecute_task", "kickoff", "kickoff_async"):
        around(Agent, method)(partial(_work, lambda agent: agent.role.strip()))
    around(Task, "_execute_task_async")(_on_its_own_thread)
    for kind in (BaseTool, Tool):
        around(kind, "run")(partial(_call_tool, run_tool))
        around(kind, "arun")(partial(_call_tool, arun_tool))
    around(CrewStructuredTool, "invoke")(partial(_invoke_tool, run_tool))
    around(CrewStructuredTool, "ainvoke")(partial(_invoke_tool, arun_tool))


def _work(name_of: Callable[[Any], str | None], original: Any, worker: Any, /, *args: Any, **options: Any) -> Any:
    return AgentBlock(name_of(worker))(original)(worker, *args, **options)


def _on_its_own_thread(original: Any, task: Any, agent: Any, context: Any, tools: Any, future: Any) -> None:
    """The thread passes on only an Exception, so the crew would wait for ever."""
    try:
        original(task, agent, context, tools, future)
    except Stop as stop:
        future.set_exception(stop)


def _call_tool(driver: Any, original: Any, tool: Any, /, *args: Any, **arguments: Any) -> Any:
    use = ToolUse(sanitize_tool_name(tool.name), arguments or list(args) or {}, refuse=str)
    return driver(use, partial(original, tool, *args, **arguments))


def _invoke_tool(driver: Any, original: Any, tool: Any, /, input: Any, *args: Any, **options: Any) -> Any:
    use = ToolUse(sanitize_tool_name(tool.name), input, refuse=str)
    return driver(use, partial(original, tool, input, *args, **options))
