"""What a driver knows of a call's place in a run, and what the guard hands to the exporter."""

from collections.abc import Callable

from msgspec import Struct

from tailstop.core.policies import Policy

Attributes = dict[str, str | int | float | bool | list[str]]


class Ceilings(Struct, frozen=True, omit_defaults=True):
    max_usd: float | None = None
    max_tokens: int | None = None
    max_steps: int | None = None
    max_seconds: float | None = None


class Scope(Struct, frozen=True, kw_only=True, omit_defaults=True):
    run_id: str = ""  # empty: the guard finds the run by the session or the transcript
    task: str = ""
    session: str = ""
    labels: dict[str, str] = {}
    ceilings: Ceilings = Ceilings()
    parent_runs: tuple[str, ...] = ()  # outermost first
    agent: str = ""
    worker: str = ""
    depth: int = 0
    agent_ceilings: Ceilings = Ceilings()
    state: str = ""
    blocker: str = ""  # why this call needs the stronger model
    policy: Policy | None = None  # declared in code; its sections replace the file's
    trace_id: int = 0  # 0: derived from the run's id
    parent_span_id: int = 0


class Span(Struct, gc=False):
    name: str
    trace_id: int
    span_id: int
    parent_span_id: int
    start_ns: int
    end_ns: int
    attributes: Attributes
    error: str = ""
    client: bool = False  # SpanKind.CLIENT, else INTERNAL


Emit = Callable[[Span], None]
