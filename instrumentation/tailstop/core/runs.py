"""A run as the API gives it. The store's `runs` table has a column for each field."""

from datetime import datetime
from typing import Any, Literal

from msgspec import Struct

Status = Literal["running", "finished", "failed", "killed", "abandoned"]
Outcome = Literal["success", "failure"]


class KillRecord(Struct):
    rule: str
    reason: str
    step: int
    enforced: bool


class Flag(Struct):
    """A rule that tripped without killing: an alert, a nudge, a shadow rule, or a run that had already ended.

    A pause that refused one of the run's calls is a flag too.
    """

    rule: str
    action: Literal["alert", "nudge", "kill", "pause"]
    reason: str
    step: int
    shadow: bool = False


class RunSummary(Struct, kw_only=True):
    id: str
    task: str
    session: str | None = None
    status: Status
    outcome: Outcome | None = None
    labels: dict[str, str] = {}
    models: list[str] = []
    started_at: datetime
    updated_at: datetime
    seconds: float = 0.0
    spans: int = 0
    steps: int = 0
    tool_calls: int = 0
    errors: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    context_tokens: int = 0  # the largest of any step
    cost_usd: float = 0.0
    cost_estimated: bool = False
    guarded: bool = False
    looped: bool = False
    hit_ceiling: bool = False
    escalated: bool = False
    story: str = ""
    loop_began: int = 0  # the first and last step of its worst loop; 0 when it has none
    loop_ended: int = 0
    clock_skewed: bool = False  # some of its spans carry times that cannot be right
    kill: KillRecord | None = None
    steps_after_kill: int = 0
    cost_usd_after_kill: float = 0.0
    flags: list[Flag] = []
    cache_rate: float | None = None  # this and the next are null when its spans do not say
    largest_result_tokens: int | None = None
    wasted_usd: float = 0.0
    problem: str | None = None  # the id of the problem that it has
    ended: bool = False  # its source said so; a killed run may have ended or not


class TrajectoryEntry(Struct, kw_only=True):
    """One span of a run's trajectory."""

    position: int
    step: int  # the steps that the run has made, this one included
    span_id: str
    parent_id: str = ""
    kind: str
    name: str
    counted: bool = True  # false when another span reports the same call
    started_at: datetime
    seconds: float = 0.0
    agent: str = ""
    worker: str = ""
    depth: int = 0
    model: str = ""
    tool: str = ""
    state: str = ""
    failed: bool = False
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    context_tokens: int = 0
    cost_usd: float = 0.0
    cost_estimated: bool = False
    arguments: str = ""  # this and the next two are fingerprints, empty when the text was missing
    result: str = ""
    reply: str = ""
    actions: list[str] = []


class SpanDetail(Struct, kw_only=True):
    """A span as it was sent, less its secrets."""

    span_id: str
    name: str
    input: str = ""  # a step's prompt or a tool's arguments, when the source sent text
    output: str = ""
    attributes: dict[str, Any] = {}
    resource: dict[str, Any] = {}
    events: list[dict[str, Any]] = []
    status_message: str = ""
