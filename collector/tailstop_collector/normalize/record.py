"""One span in Tailstop's own terms, without its text."""

from typing import Literal

from msgspec import Struct

from tailstop.core.events import Prompt
from tailstop.core.identity import owner_in
from tailstop.core.prices import Basis

LOG = " log"  # ends the `library` of a log event
SESSION_LOG = "session-log"  # starts the `library` of a call that was imported from a coding CLI's log
MAX_NANOS = 10**15  # of one call, so that sums fit in 64 bits

Kind = Literal["step", "tool", "agent", "mark", "other"]
RunSource = Literal["trace", "session", "named", "inferred"]


class Record(Struct, gc=False, omit_defaults=True):
    """It survives a round trip through msgpack. Only `run_id`, `counted` and the cost change after it is read."""

    trace_id: str
    span_id: str
    parent_id: str
    name: str
    start_ns: int
    end_ns: int  # never before the start
    failed: bool
    kind: Kind
    run_id: str
    task: str
    labels: dict[str, str]  # shared between records, so never changed in place
    resource: str  # JSON, with the library's name as `otel.scope.name`

    library: str = ""  # who wrote it; one library does not report a call twice side by side
    naming: RunSource = "trace"  # where the run comes from; `inferred` is a guard's own guess
    task_rank: int = 0  # 2 for `tailstop.task`, 1 for the configured attribute, 0 for the service's name
    span_labels: tuple[str, ...] = ()  # the labels that the span itself gives; the rest are its resource's
    session: str = ""
    counted: bool = False  # a step or tool call that is in its run's figures, and no copy of another
    guard: str = ""  # sdk, gateway or mcp
    boundary: str = ""  # "start" or "end" of a guarded run
    outcome: str = ""
    escalated: bool = False
    skewed: bool = False  # its clock cannot be right
    agent: str = ""
    worker: str = ""
    depth: int = 0
    state: str = ""
    actions: tuple[str, ...] = ()  # what a guard did to the call

    model: str = ""
    response_id: str = ""  # of a coding CLI's tool call, its own id
    input_tokens: int = 0
    output_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    context_tokens: int = 0
    cost_nanos: int = 0
    estimated: bool = False
    cost_parts: tuple[int, ...] = ()  # see `Cost.parts`; format 1 has none
    basis: Basis | None = None  # likewise
    metered: bool = False  # the span reports its usage
    input_guessed: bool = False  # but not its input
    reasoning_tokens: int = 0
    read_rate: float | None = None  # these three are as in `Billed`
    long_cache: bool = False
    prompt: Prompt | None = None
    user_message: int = 0
    reply: int = 0
    blank: bool = False
    compaction: bool = False
    new_turn: bool = False
    tools_asked: int = 0
    asked: tuple[tuple[str, int], ...] = ()  # the reply's tool calls: name and arguments
    answers: tuple[int, ...] = ()  # the tool results that end the prompt
    answer_chars: tuple[int | None, ...] = ()  # and their sizes
    message: str = ""  # of a log event with a part of its parent's content: the message's role, "choice" or "details"

    tool: str = ""
    arguments: int = 0
    result: int = 0
    result_chars: int | None = None
    spawned: str = ""  # the session of a subagent that it started, which then belongs to this one

    mark: Literal["", "agent", "handoff", "state", "progress"] = ""
    mark_name: str = ""
    mark_value: int = 0

    @property
    def owner(self) -> str:
        return owner_in(self.labels)

    error: int = 0  # the fingerprint of what a span failed with, if it may end its run

    @property
    def from_session_log(self) -> bool:
        return self.library.startswith(SESSION_LOG)
