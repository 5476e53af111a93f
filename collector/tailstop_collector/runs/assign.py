"""Which run a span belongs to, where that depends on other spans.

A record comes with its trace's id as its run, unless it names one. `Router` then joins a trace to the first run that
one of its spans names, gives a session's calls the run of their stretch of time, and brings two reports of one call
into one run. When that changes the run of spans that are already stored, it returns a `Move`.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.identity import SILENCE_NS, session_run_id
from tailstop_collector.normalize.record import LOG, Record
from tailstop_collector.runs.dedupe import ids_differ

REMEMBERED = 50_000  # traces, calls and sessions, of each at least so many

_SLACK_NS = NS_PER_SECOND // 20
_BUCKET_NS = 2 * NS_PER_SECOND

Value = TypeVar("Value")
SessionRuns = Callable[[str], Iterable[tuple[str, int, int]]]


class Reassignment(Struct):
    """Spans that were routed to `source` earlier belong to `target`: the one named, or else all."""

    source: str
    target: str
    span_id: str = ""


class _SessionRun(Struct):
    run_id: str
    start_ns: int
    end_ns: int


class _Recent(Generic[Value]):
    """A mapping that forgets what has gone unused for longest."""

    def __init__(self) -> None:
        self._new: dict[object, Value] = {}
        self._old: dict[object, Value] = {}

    def __bool__(self) -> bool:
        return bool(self._new)

    def get(self, key: object) -> Value | None:
        if (value := self._new.get(key)) is None and (value := self._old.get(key)) is not None:
            self.put(key, value)
        return value

    def put(self, key: object, value: Value) -> Value:
        if len(self._new) >= REMEMBERED:
            self._old, self._new = self._new, {}
        self._new[key] = value
        return value


class _SeenCall(Struct, gc=False):
    run_id: str
    span_id: str
    response_id: str
    start_ns: int
    end_ns: int
    roughly_timed: bool
    owner: str
    moved: bool = False


def _is_roughly_timed(step: Record) -> bool:
    """A log's times include the program's own work around the call, which can take longer than the call."""
    return step.from_session_log or step.library.endswith(LOG)


class _SeenCalls:
    """Recent model calls, found by another report of the same call."""

    def __init__(self) -> None:
        self._by_key = _Recent[list[_SeenCall]]()

    def __bool__(self) -> bool:
        return bool(self._by_key)

    def add(self, step: Record) -> None:
        call = _SeenCall(
            step.run_id, step.span_id, step.response_id, step.start_ns, step.end_ns, _is_roughly_timed(step), step.owner
        )
        for key in self._keys(step, 0):
            calls = self._by_key.get(key) or self._by_key.put(key, [])
            calls.append(call)
            del calls[:-16]

    def copies_of(self, step: Record) -> Iterator[_SeenCall]:
        """Across runs the test is strict: one id at one time, or else the same counts and nearly the same times."""
        for key in self._keys(step, -1, 0, 1):
            for call in reversed(self._by_key.get(key) or ()):
                if key == step.response_id:
                    same = call.start_ns - _BUCKET_NS <= step.end_ns and step.start_ns <= call.end_ns + _BUCKET_NS
                elif call.roughly_timed or _is_roughly_timed(step):
                    same = abs(call.end_ns - step.end_ns) <= _BUCKET_NS
                    same = same and not ids_differ(call.response_id, step.response_id)
                else:
                    slack = _SLACK_NS + (step.end_ns - step.start_ns) // 10
                    same = max(abs(call.start_ns - step.start_ns), abs(call.end_ns - step.end_ns)) <= slack
                    same = same and not ids_differ(call.response_id, step.response_id)
                if same and call.owner == step.owner:
                    yield call

    @staticmethod
    def _keys(step: Record, *shifts: int) -> Iterator[object]:
        if step.response_id:
            yield step.response_id
        names_own_run = step.naming == "named" and not step.guard  # so equal counts elsewhere are a coincidence
        if step.metered and step.input_tokens and not names_own_run:
            yield from ((step.input_tokens, step.output_tokens, step.end_ns // _BUCKET_NS + by) for by in shifts)


def _precedence(step: Record) -> tuple[bool, bool, bool, str]:
    return step.naming == "named", bool(step.parent_id), step.naming == "session", step.trace_id


class Router:
    """A trace joins the first run that one of its spans names, or that holds another report of one of its calls."""

    def __init__(self, session_runs: SessionRuns) -> None:
        self._session_runs = session_runs
        self._joined = _Recent[str]()  # a run that was named stands for itself, and joins no other
        self._sessions = _Recent[list[_SessionRun]]()
        self._parents = _Recent[str]()  # of the sessions that are subagents of others
        self._answered = _Recent[Record]()  # by response id
        self._guarded, self._unguarded = _SeenCalls(), _SeenCalls()
        self._unindexed: deque[Record] = deque(maxlen=REMEMBERED)  # indexing waits until a guard shows up

    def remember(self, stored: Iterable[Record]) -> None:
        """After a restart: the newest records, oldest first."""
        for record in stored:
            if record.spawned:
                self._adopt(record)
            if record.naming in ("named", "inferred"):
                self._joined.put(record.run_id, record.run_id)
            if record.run_id != record.trace_id and self._joined.get(record.trace_id) is None:
                self._joined.put(record.trace_id, record.run_id)
            if record.kind == "step" and record.guard:
                self._guarded.add(record)
            elif record.kind == "step":
                self._unindexed.append(record)
                self._answered.put(
                    record.response_id, max(record, self._answered.get(record.response_id) or record, key=_precedence)
                )

    def learn_traces(self, runs: dict[str, str]) -> None:
        """The run that each trace has joined, perhaps at another collector."""
        for trace_id, run_id in runs.items():
            if run_id == trace_id or self._final(run_id) != trace_id:
                self._joined.put(trace_id, run_id)

    def learn_stretch(self, session: str, run_id: str, start_ns: int, end_ns: int) -> None:
        """A session's run, which another collector may have begun or lengthened."""
        stretches = self._sessions.get(session) or self._sessions.put(session, [])
        if known := next((stretch for stretch in stretches if stretch.run_id == run_id), None):
            known.start_ns, known.end_ns = min(known.start_ns, start_ns), max(known.end_ns, end_ns)
        else:
            stretches.append(_SessionRun(run_id, start_ns, end_ns))

    def route(self, records: Sequence[Record]) -> list[Reassignment]:
        """Sets each record's run. Routing a record again changes nothing."""
        moves: list[Reassignment] = []
        for record in records:
            if record.naming != "trace":
                self._claim(record, moves)
        steps = [record for record in records if record.kind == "step" and not record.guard]
        guarded = [(step, run_id) for step in steps if self._guarded and (run_id := self._guarded_run(step, moves))]
        for step, run_id in guarded:
            step.run_id = run_id
        for step in steps:
            if step.response_id:
                self._join_by_response(step, moves)
        self._unindexed.extend(steps)
        if self._joined:
            for record in records:
                record.run_id = self._final(record.run_id)
        return moves

    def _claim(self, record: Record, moves: list[Reassignment]) -> None:
        if record.naming == "session":
            record.run_id = self._stretch(record, moves).run_id
            if record.spawned and self._adopt(record):
                for stretch in self._stretches(record.spawned):
                    self._join(self._final(stretch.run_id), record.run_id, moves)
        else:
            self._joined.put(record.run_id, record.run_id)
        if self._joined.get(record.trace_id) is None:
            self._join(record.trace_id, record.run_id, moves)
        if record.guard and record.kind == "step":
            self._guarded.add(record)
            while self._unindexed:
                self._unguarded.add(self._unindexed.popleft())
            for copy in self._unguarded.copies_of(record):
                self._move_copy(copy, record.run_id, moves)

    def _adopt(self, call: Record) -> bool:
        """Notes that the session which this tool call started is a part of the call's own. False if that is known."""
        is_new = self._parents.get(call.spawned) is None and self._root(call.session) != call.spawned
        if is_new:
            self._parents.put(call.spawned, call.session)
        return is_new

    def _root(self, session: str) -> str:
        while parent := self._parents.get(session):
            session = parent
        return session

    def _stretches(self, session: str) -> list[_SessionRun]:
        if (stretches := self._sessions.get(session)) is None:
            stretches = self._sessions.put(session, [_SessionRun(*run) for run in self._session_runs(session)])
        return stretches

    def _join_by_response(self, step: Record, moves: list[Reassignment]) -> None:
        """Two libraries that do not share a context put one call into two traces."""
        other = self._answered.get(step.response_id) or step
        if other is not step and other.owner != step.owner:
            return
        goes, stays = (step, other) if other is step else sorted((step, other), key=_precedence)
        self._answered.put(step.response_id, stays)
        if other.library == step.library or goes.end_ns < stays.start_ns or stays.end_ns < goes.start_ns:
            return
        source, target = self._final(goes.run_id), self._final(stays.run_id)
        if source == goes.trace_id:
            self._join_unnamed(source, target, moves)
        elif source != target and goes.naming == "session":
            moves.append(Reassignment(source, target, goes.span_id))
            goes.run_id = target

    def _move_copy(self, copy: _SeenCall, run_id: str, moves: list[Reassignment]) -> None:
        source = self._final(copy.run_id)
        if not copy.moved and source != run_id and not self._join_unnamed(source, run_id, moves):
            moves.append(Reassignment(source, run_id, copy.span_id))
        copy.moved = True

    def _guarded_run(self, step: Record, moves: list[Reassignment]) -> str | None:
        own = self._final(step.run_id)
        runs = [call.run_id for call in self._guarded.copies_of(step)]
        if not runs or own in runs:
            return None
        self._join_unnamed(own, runs[0], moves)
        return runs[0]

    def _join_unnamed(self, source: str, target: str, moves: list[Reassignment]) -> bool:
        if unnamed := self._joined.get(source) is None:
            self._join(source, target, moves)
        return unnamed

    def _join(self, source: str, target: str, moves: list[Reassignment]) -> None:
        if source != (target := self._final(target)):
            self._joined.put(source, target)
            moves.append(Reassignment(source, target))

    def _final(self, run_id: str) -> str:
        while (target := self._joined.get(run_id)) not in (None, run_id):
            run_id = target or run_id
        return run_id

    def _stretch(self, record: Record, moves: list[Reassignment]) -> _SessionRun:
        """A session's run lasts until ten silent minutes. The first takes the session's id."""
        session = self._root(record.session)
        stretches = self._stretches(session)
        near = [
            stretch
            for stretch in stretches
            if record.start_ns <= stretch.end_ns + SILENCE_NS and stretch.start_ns <= record.end_ns + SILENCE_NS
        ]
        if not near:
            run_id = session_run_id(session, record.start_ns, first=not stretches)
            stretches.append(_SessionRun(run_id, record.start_ns, record.end_ns))
            return stretches[-1]
        kept, *bridged = sorted(near, key=lambda stretch: (stretch.run_id != session, stretch.start_ns))
        for stretch in bridged:
            stretches.remove(stretch)
            self._join(self._final(stretch.run_id), kept.run_id, moves)
        kept.start_ns = min(record.start_ns, *(stretch.start_ns for stretch in near))
        kept.end_ns = max(record.end_ns, *(stretch.end_ns for stretch in near))
        return kept
