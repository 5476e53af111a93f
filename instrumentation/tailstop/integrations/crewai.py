"""CrewAI: a crew's kickoff is a run unless it is inside one, and each agent's work on a task is an agent."""

from functools import partial
from typing import Any

from crewai.agent.core import Agent
from crewai.task import Task
from crewai.tools.base_tool import BaseTool, Tool
from crewai.tools.structured_tool import CrewStructuredTool
from crewai.utilities.string_utils import sanitize_tool_name

from tailstop.guard.watchdog import on_asyncio
from tailstop.integrations import adapt
from tailstop.sdk.agents import AgentBlock
from tailstop.sdk.errors import KillSignal
from tailstop.sdk.tools import ToolUse, arun_tool, run_tool


def hook(crew: Any) -> None:
    adapt(crew.Crew, "kickoff", _work)
    adapt(crew.Crew, "akickoff", _awork)
    for method, wrapper in {
        "execute_task": _work,
        "kickoff": _kick_off,
        "aexecute_task": _awork,
        "kickoff_async": _awork,
    }.items():
        adapt(Agent, method, wrapper)
    adapt(Task, "_execute_task_async", _on_its_own_thread)
    for kind in (BaseTool, Tool):
        adapt(kind, "run", partial(_call_tool, run_tool))
        adapt(kind, "arun", partial(_call_tool, arun_tool))
    adapt(CrewStructuredTool, "invoke", partial(_invoke_tool, run_tool))
    adapt(CrewStructuredTool, "ainvoke", partial(_invoke_tool, arun_tool))


def _block(worker: Any) -> AgentBlock:
    return AgentBlock(worker.role.strip() if isinstance(worker, Agent) else None)


def _work(original: Any, worker: Any, /, *args: Any, **options: Any) -> Any:
    with _block(worker):
        return original(worker, *args, **options)


def _kick_off(original: Any, agent: Any, /, *args: Any, **options: Any) -> Any:
    """Inside an event loop it only hands back `kickoff_async`, which is hooked itself."""
    return original(agent, *args, **options) if on_asyncio() else _work(original, agent, *args, **options)


async def _awork(original: Any, worker: Any, /, *args: Any, **options: Any) -> Any:
    async with _block(worker):
        return await original(worker, *args, **options)


def _on_its_own_thread(original: Any, task: Any, agent: Any, context: Any, tools: Any, future: Any) -> None:
    """The thread passes on only an Exception, so the crew would wait for ever."""
    try:
        original(task, agent, context, tools, future)
    except KillSignal as stop:
        future.set_exception(stop)


def _call_tool(driver: Any, original: Any, tool: Any, /, *args: Any, **arguments: Any) -> Any:
    use = ToolUse(sanitize_tool_name(tool.name), arguments or list(args) or {}, refuse=str)
    return driver(use, partial(original, tool, *args, **arguments))


def _invoke_tool(driver: Any, original: Any, tool: Any, /, input: Any, *args: Any, **options: Any) -> Any:
    use = ToolUse(sanitize_tool_name(tool.name), input, refuse=str)
    return driver(use, partial(original, tool, input, *args, **options))
