"""What the SDK or a proxy knows of a call's place in a run."""

from msgspec import Struct, structs

from tailstop.core.identity import add_labels
from tailstop.core.policies import Policy
from tailstop.core.tokens import Token
from tailstop.core.values import Attributes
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
    unnamed: bool = False  # nothing opened the run by name, so silence finishes it
    cli: str = ""  # the coding CLI whose session this is, so that a person is present

    # What the guard needs to find and describe the run. None of it outlasts one call.
    sources: tuple[Attributes, ...] = ()  # resources, baggage and spans, weakest first
    default_task: str = ""
    token: Token | None = None  # the personal agent's token that a gateway's caller showed
    caller_trace: str = ""  # the id of a trace that may be a job's, or a client library's for this one call
    connection: str = ""  # stands in for a session, unless an earlier call had the trace
    notes: dict[int, bytes] = {}  # for the ledger to keep, so that later calls find this run

    @property
    def is_in_run(self) -> bool:
        """Whether it has a run, or something other than a transcript to find one by."""
        return bool(self.run.id or self.run.session or self.caller_trace or self.connection)

    def described(self, task: str, labels: dict[str, str]) -> "Scope":
        """With what its sources say, where code or headers have not already said it."""
        task = self.run.task or task or self.default_task
        run = structs.replace(self.run, task=task, labels=add_labels(self.run.labels, labels))
        return structs.replace(self, run=run, sources=(), default_task="")

    @property
    def agent(self) -> str:
        return self.agents[-1].name if self.agents else ""

    @property
    def worker(self) -> str:
        return self.agents[-1].worker if self.agents else ""
