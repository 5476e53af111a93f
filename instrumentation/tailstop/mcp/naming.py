"""Which run a call to a stdio server belongs to. One server often serves many jobs."""

import secrets

from msgspec import structs

from tailstop.guard.scope import Scope
from tailstop.ledger import Agent, RunInfo
from tailstop.mcp.messages import ToolRequest
from tailstop.trace_context import with_task, within_trace

DEFAULT_TASK = "mcp"


class Naming:
    def __init__(self, inherited: Scope, run_id: str | None, task: str | None, agent: str | None) -> None:
        """`inherited` is the supervisor's, whose ceilings hold over every run that is named within it."""
        agents = [Agent(agent)] if agent else inherited.agents
        self._unnamed = structs.replace(inherited, run=RunInfo("", task or ""), agents=agents, state="", repeat="")
        self._supervised, self._run_id = inherited.run, run_id or inherited.run.id
        self._session = f"mcp-{secrets.token_hex(8)}"

    def scope_of(self, request: ToolRequest) -> Scope:
        scope = within_trace(self._unnamed, request.meta)
        outer, run_id = self._supervised, scope.run.id or self._run_id
        if outer.id and run_id == outer.id:
            return structs.replace(scope, run=outer)
        session = outer.session if run_id else self._session
        run = RunInfo(run_id, scope.run.task or outer.task, session, outer.labels, parent_id=outer.id or None)
        return with_task(structs.replace(scope, run=run), DEFAULT_TASK)
