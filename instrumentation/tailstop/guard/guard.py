"""The one guard, which the SDK's hooks, the gateway and the MCP guard all drive."""

import time
from collections.abc import Callable, Mapping
from typing import Literal

from tailstop.config.file import ConfigFile
from tailstop.core.events import Mark
from tailstop.errors import log, report_own_fault
from tailstop.export import Span
from tailstop.guard.answers import Refusal, in_words_of
from tailstop.guard.background import Background
from tailstop.guard.call import Call, Fetch
from tailstop.guard.desk import Desk
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.guard.spans import mark_span
from tailstop.guard.tool import Tool
from tailstop.ledger import End, Ledger, Observe, Start
from tailstop.providers.routes import find_route, socket_family


class Guard:
    def __init__(self, ledger: Ledger, config_file: ConfigFile, emit: Callable[[Span], None], name: str) -> None:
        self._told_of_unmetered = False
        self.name, self.emit, self.remote = name, emit, not ledger.local
        self.desk = Desk(ledger, config_file, emit, name)
        self._background = Background()

    def watches(self, method: str, url: str) -> bool:
        return (method == "POST" or bool(self._background)) and find_route(method, url) is not None

    def begin(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes, scope: Scope, api: str = ""
    ) -> Call | None:
        """None for a request that costs nothing or is not a model's."""
        if (route := find_route(method, url, api)) is None:
            return None
        if route.fetches:
            if route.fetches not in self._background:
                return None
            return Fetch(self.desk, self._background, Prompt.unread(route, headers, b""), scope)
        try:
            prompt = Prompt.read(route, headers, body)
        except Exception:
            report_own_fault("reading a request")
            prompt = Prompt.unread(route, headers, body)
        return Call(self.desk, self._background, prompt, scope) if prompt else None

    def begin_tool(self, name: str, arguments: object, scope: Scope, call_id: str = "") -> Tool:
        return Tool(self.desk, name, arguments, scope, call_id)

    def start(self, scope: Scope, entry: str = "") -> tuple[Refusal | None, float | None]:
        """`entry` tells apart the blocks that are in one run at once."""
        return self.desk.ask(scope, "starting a run", lambda: Start(self.desk.place(scope).run, entry))

    def end(self, scope: Scope, entry: str = "", abandon_holds: bool = False) -> Refusal | None:
        """A refusal if the run was killed."""
        self._background.give_up(scope.run.id)
        refusal, _ = self.desk.ask(scope, "ending a run", lambda: End(scope.run.id, entry, abandon_holds))
        self.desk.runs.drop(scope.run.id)
        return refusal if refusal and refusal.killed else None

    def standing(self, scope: Scope) -> tuple[Refusal | None, float | None]:
        """Whether the run must stop, and the seconds that it has left."""
        return self.desk.standing(scope)

    def mark(
        self, scope: Scope, kind: Literal["agent", "handoff", "state", "progress"], name: str = "", value: int = 0
    ) -> Refusal | None:
        """A spawn or a handoff past a delegation limit is refused, and has not happened."""
        if not scope.run.id:
            return None
        now = time.time_ns()
        mark = Mark(now, now, kind, scope.agent, scope.worker, scope.depth, name, value)

        def observe() -> Observe:
            run = self.desk.place(scope).run
            return Observe(
                run, [mark], scope.agents, self.desk.delegation(scope) if kind in ("agent", "handoff") else {}
            )

        refusal, _ = self.desk.ask(scope, "recording a run's structure", observe)
        self.emit(mark_span(scope, self.name, mark, refusal.reason if refusal and not refusal.killed else ""))
        return refusal

    def unmetered(self, url: str, scope: Scope, api: str = "") -> Refusal | None:
        """Refuses a model connection whose usage we cannot read, where a ceiling or a kill would be escaped by it."""
        if (family := socket_family(url, api)) is None:
            return None
        try:
            scope = self.desk.place(scope)
            standing = self.desk.ledger.do(Observe(scope.run, [], scope.agents))
        except Exception:
            report_own_fault("checking a connection")
            refusal = self.desk.refusal_after_fault(scope)
        else:
            refusal = self.desk.refusal(scope, standing.refusal) if standing.refusal else None
            if refusal is None and standing.capped:
                reason = "a WebSocket to a model cannot be metered, and this run has a ceiling; use HTTP"
                refusal = Refusal(run_id=scope.run.id, rule="unmetered", reason=reason, killed=False)
        if refusal is None and not self._told_of_unmetered:
            self._told_of_unmetered = True
            log.warning("Tailstop cannot meter one of this program's model connections, so its cost is in no figure")
        return refusal and in_words_of(family, refusal)
