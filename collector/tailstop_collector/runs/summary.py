"""A run's totals, and what does not depend on the order of its spans: the task, the labels and the ending."""

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.identity import MAX_LABELS, OWNER_LABEL
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.trimmed import IdSet

MAX_LEAD_NS = 60 * NS_PER_SECOND  # a span that starts longer than this before its root is on a slow clock
_NEVER = 1 << 63
_KIND_WEIGHTS = {"step": 2, "tool": 1, "agent": 1, "mark": 1, "other": 0}


class Totals(Struct, gc=False):
    steps: int = 0
    tool_calls: int = 0
    errors: int = 0
    input_tokens: int = 0
    cache_read_tokens: int = 0
    cache_write_tokens: int = 0
    output_tokens: int = 0
    context_tokens: int = 0  # the largest of any step
    cost_nanos: int = 0
    cost_estimated: bool = False
    models: tuple[str, ...] = ()


class Summary(Totals, kw_only=True):
    is_run: bool = False  # it has a model, tool or agent span
    task: str = ""
    session: str = ""
    labels: dict[str, str] = {}
    resource: str = ""
    outcome: str = ""
    escalated: bool = False
    start_ns: int = 0
    end_ns: int = 0
    spans: int = 0
    guarded: bool = False
    ended: bool = False
    failed: bool = False
    unnamed: bool = False  # silence finishes it
    by_session: bool = False
    skewed: bool = False
    error: int = 0  # see `Record.error`
    ended_by_guard: bool = False


class Heading:
    """A run's task, session, labels and ending. Where spans disagree the earliest wins, except for the outcome.

    A guard's label outranks another span's, since it is the one that was enforced, and a span's outranks a resource's.
    """

    def __init__(self) -> None:
        self.start_ns, self.end_ns = _NEVER, 0
        self.namer: Record | None = None  # gives the task and the resource
        self.naming: tuple[int, int, str] = (1, 0, "")
        self.session = (_NEVER, "")
        self.labels: dict[str, tuple[int, int, str]] = {}  # the rank of its source, the time and the value
        self.on_every_owned: set[str] = set()  # the labels that all of a personal token's spans have
        self.outcome = (0, "")
        self.namings: set[str] = set()
        self.escalated = self.guarded = self.skewed = self.bounded = False
        self.is_trace = False  # its id is that of a trace with a step in it
        self.active_ns = 0  # when a step last started, or a guard last opened the run
        self.root: Record | None = None
        self.closing: Record | None = None

    def add(self, records: list[Record]) -> None:
        start_ns, end_ns, labels, labels_ns = self.start_ns, self.end_ns, None, 0
        for record in records:
            at = record.start_ns
            if at < start_ns:
                start_ns = at
            if record.end_ns > end_ns:
                end_ns = record.end_ns
            weight = -4 * record.task_rank - _KIND_WEIGHTS[record.kind]
            if weight <= self.naming[0] and (weight, at, record.span_id) < self.naming:
                self.naming, self.namer = (weight, at, record.span_id), record
            if record.session and (at, record.session) < self.session:
                self.session = at, record.session
            if record.labels and (record.labels is not labels or at < labels_ns):
                labels, labels_ns = record.labels, at
                self._add_labels(record)
            if record.kind == "step":
                self.active_ns = at if at > self.active_ns else self.active_ns
                self.is_trace |= record.run_id == record.trace_id
            if record.naming != "trace" or not record.parent_id or record.outcome or record.skewed or record.escalated:
                self._add_rarer(record)
        self.start_ns, self.end_ns = start_ns, end_ns

    def describe(self, summary: Summary) -> None:
        if self.namer:
            summary.task, summary.resource = self.namer.task, self.namer.resource
            summary.start_ns, summary.end_ns = self.start_ns, self.end_ns
        summary.session, summary.outcome = self.session[1], self.outcome[1]
        names = self.labels.keys() if len(self.labels) <= MAX_LABELS else self._kept_labels()
        summary.labels = {name: self.labels[name][2] for name in sorted(names)}
        summary.escalated, summary.guarded = self.escalated, self.guarded
        summary.by_session = self.namings - {"trace"} == {"session"} and not self.is_trace
        summary.unnamed = summary.by_session or ("inferred" in self.namings and not self.bounded)
        last = self._last_span(summary.unnamed)
        summary.skewed = self.skewed
        if last and last.end_ns >= self.active_ns:
            summary.ended, summary.failed = True, last.failed
            summary.error, summary.ended_by_guard = last.error, self.bounded
        if self.root and not self.namings - {"trace"} and self.start_ns < self.root.start_ns - MAX_LEAD_NS:
            summary.skewed, summary.start_ns = True, self.root.start_ns

    def _kept_labels(self) -> list[str]:
        """A token's labels are on each of its spans, and no number of others may push them out."""
        return sorted(self.labels, key=lambda name: (name not in self.on_every_owned, name))[:MAX_LABELS]

    def _last_span(self, unnamed: bool) -> Record | None:
        """The span that ends the run. One that a guard inferred has none, unless it is the application's own trace."""
        if self.bounded:
            return self.closing
        if not unnamed:
            return self.root
        return self.root if self.is_trace and self.root and self.root.kind != "step" else None

    def _add_labels(self, record: Record) -> None:
        if OWNER_LABEL in record.labels:
            self.on_every_owned = (self.on_every_owned or set(record.labels)) & record.labels.keys()
        for name, value in record.labels.items():
            rank = (0 if record.guard else 1) if name in record.span_labels else 2
            if name not in self.labels or (rank, record.start_ns, value) < self.labels[name]:
                self.labels[name] = rank, record.start_ns, value

    def _add_rarer(self, record: Record) -> None:
        self.namings.add(record.naming)
        self.escalated |= record.escalated
        self.skewed |= record.skewed
        self.guarded |= bool(record.guard)
        if record.outcome:
            self.outcome = max(self.outcome, (record.end_ns, record.outcome))
        if record.boundary:
            self.bounded = True
            self.active_ns = max(self.active_ns, record.start_ns)
            if record.boundary == "end":
                self.closing = _later(self.closing, record)
        elif not record.parent_id and not record.guard and _ends_run(record):
            self.root = _later(self.root, record)


class Endings:
    """A run's end is announced by the guard that announced its start, or by a root span that is still open.

    A guard's span says nothing about a root, since its parent may be in a caller that sends no spans.
    """

    def __init__(self) -> None:
        self.seen = 0
        self._started_by_guard = False
        self._closed_traces, self._open_traces = IdSet(), IdSet()

    def any_awaited(self, records: list[Record]) -> bool:
        """`records` are all of the run's, with the new ones last."""
        for record in records[self.seen :]:
            if record.boundary:
                self._started_by_guard = True
            elif not record.parent_id:
                self._closed_traces.add(record.trace_id)
                self._open_traces.discard(record.trace_id)
            elif not record.guard and record.trace_id not in self._closed_traces:
                self._open_traces.add(record.trace_id)
        self.seen = len(records)
        return self._started_by_guard or bool(self._open_traces)


def _ends_run(root: Record) -> bool:
    """A call that is a whole trace ends that trace, but not a run of several traces."""
    return root.kind in ("agent", "other") or (root.naming == "trace" and root.run_id == root.trace_id)


def _later(held: Record | None, new: Record) -> Record:
    return new if held is None or (new.end_ns, new.span_id) > (held.end_ns, held.span_id) else held
