"""Which run a call to an MCP server belongs to. One server often serves many jobs."""

import secrets

from msgspec import structs

from tailstop.core.lru import LruCache
from tailstop.guard.scope import Scope
from tailstop.ledger import Agent, RunInfo
from tailstop.mcp.jsonrpc import ToolRequest
from tailstop.trace_context import with_task, within_trace

DEFAULT_TASK = "mcp"
TRUSTED_NEW_TRACES = 5


class TraceHistory:
    """Tells a client whose traces are jobs from one whose library opens a trace for each call."""

    def __init__(self) -> None:
        self._seen: LruCache[str, bool] = LruCache(10_000)
        self._new_in_a_row: LruCache[str, int] = LruCache(10_000)  # by connection

    def is_job(self, connection: str, trace_id: str) -> bool:
        """A new trace is trusted, until several in a row have had one call each."""
        if not trace_id:
            return False
        new_in_a_row = 0 if self._seen.get(trace_id) else (self._new_in_a_row.get(connection) or 0) + 1
        self._seen.put(trace_id, True)
        return self._new_in_a_row.put(connection, new_in_a_row) <= TRUSTED_NEW_TRACES


class StdioNaming:
    def __init__(self, inherited: Scope, run_id: str | None, task: str | None, agent: str | None) -> None:
        """`inherited` is the supervisor's, whose ceilings hold over every run that is named within it."""
        agents = [Agent(agent)] if agent else inherited.agents
        self._unnamed = structs.replace(inherited, run=RunInfo("", task or ""), agents=agents, state="", repeat="")
        self._supervised, self._run_id = inherited.run, run_id or inherited.run.id
        self._connection, self._traces = f"mcp-{secrets.token_hex(8)}", TraceHistory()

    def scope_of(self, request: ToolRequest) -> Scope:
        scope, outer = within_trace(self._unnamed, request.meta), self._supervised
        is_job = self._traces.is_job(self._connection, scope.caller_trace)
        run_id = scope.run.id or ("" if is_job else self._run_id)
        if outer.id and run_id == outer.id:
            return structs.replace(scope, run=outer)
        session = scope.run.session or (outer.session if run_id else None)
        run = RunInfo(run_id, scope.run.task or outer.task, session, outer.labels, parent_id=outer.id or None)
        connection = "" if run_id or session or is_job else self._connection
        return with_task(structs.replace(scope, run=run, connection=connection), DEFAULT_TASK)
