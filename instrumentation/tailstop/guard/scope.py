"""What a driver knows of a call's place in a run."""

from msgspec import Struct

from tailstop.core.policies import Policy
from tailstop.ledger import Agent, RunInfo


class Scope(Struct, frozen=True, omit_defaults=True):
    run: RunInfo  # with an empty id, the guard finds the run by the session or the transcript
    agents: list[Agent] = []  # outermost first
    depth: int = 0
    state: str = ""
    blocker: str = ""  # why this call needs the stronger model
    repeat: str = ""  # makes a tool call an operation of its own
    policy: Policy | None = None  # declared in code; its sections replace the file's
    trace_id: str = ""  # empty: derived from the run's id
    parent_id: str = ""
    unnamed: bool = False  # set by the guard, when it had to find the run

    @property
    def agent(self) -> str:
        return self.agents[-1].name if self.agents else ""

    @property
    def worker(self) -> str:
        return self.agents[-1].worker if self.agents else ""
