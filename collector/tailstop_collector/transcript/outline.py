"""The shape of a whole run, without its text: each step with its calls, turn and agent.

It is made from the events that the rules saw, so its steps have the numbers that stories and kills give them. Reading
a long run takes a while, and so `Outlines` keeps those that were asked for lately until their run changes.
"""

import threading
import time
from collections import defaultdict
from functools import cached_property
from heapq import nlargest
from operator import attrgetter
from typing import Any, NamedTuple

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND, Mark, Step, ToolCall
from tailstop.core.fingerprints import is_failure
from tailstop.core.lru import LruCache
from tailstop.core.runs import RunSummary
from tailstop.core.turns import Turns
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.assemble import Assembly
from tailstop_collector.runs.dedupe import Node
from tailstop_collector.store import Store
from tailstop_collector.store.tables import records_in

CACHED_SPANS = 120_000
LEAST_WEIGHT = 2_000  # spans, so that many small runs do not fill the memory either
LONG_RUN_SPANS = 10_000
REST = 20  # a long run that still grows is read again only after so many times as long as reading it took
LONGEST_REST_SECONDS = 10
LOOP_STEPS = 3  # in a row that only repeat
COSTLIEST = 10

Lane = tuple[str, str]  # agent and worker


class OutlineCall(Struct, gc=False):
    event: ToolCall
    node: Node | None  # None when only the messages tell of it
    key: int | None  # see `_key`
    repeats_step: int

    @property
    def failed(self) -> bool:
        return self.event.failed or is_failure(self.event.result)


class OutlineStep(Struct, gc=False):
    number: int
    turn: int
    event: Step | ToolCall  # a run that is seen only from its tools has a step for each of them
    node: Node | None
    calls: list[OutlineCall]
    cost_nanos: int  # its calls' too
    failed: bool  # it, or one of its calls
    before: int = 0  # the numbers of its agent's steps on either side, or 0
    after: int = 0
    key: int | None = None
    repeats: bool = False  # all that it did has been done before

    @property
    def lane(self) -> Lane:
        return self.event.agent, self.event.worker

    @property
    def deeds(self) -> tuple[int | None, ...]:
        return tuple(call.key for call in self.calls) or (self.key,)

    @property
    def estimated(self) -> bool:
        return isinstance(self.event, Step) and self.event.estimated


class Outline:
    def __init__(self, run: RunSummary, records: list[Record], seqs: list[int]) -> None:
        assembly = Assembly()
        assembly.add(records)
        self.run_id, self.nodes = run.id, assembly.nodes
        self.start_ns = min([event.start_ns for event in assembly.events], default=0)
        self.steps: list[OutlineStep] = []
        self.marks: dict[int, list[Mark]] = defaultdict(list)  # by the step that they follow, as are the next two
        self.prompts: dict[int, Record] = {}  # a coding CLI's event for the person's message
        self.actions: dict[int, list[str]] = defaultdict(list)  # of a guard, outside any call
        self.cache: dict[str, Any] = {}  # for what others work out from the outline alone
        self._seqs = dict(zip(map(id, records), seqs, strict=True))
        self._records = records
        self._first_made: dict[int, int] = {}
        self._add_events(assembly)
        self._add_others(records)

    def seconds(self, at_ns: int) -> float:
        return (at_ns - self.start_ns) / NS_PER_SECOND

    def seq_of(self, record: Record) -> int:
        return self._seqs[id(record)]

    def seqs_of(self, node: Node | None) -> list[int]:
        """The stored spans that may hold a call's text: its own or a fuller copy's, and their log events."""
        if node is None:
            return []
        told = node.told
        spans = [node.record] if told.span_id == node.record.span_id else [node.record, self._by_id[told.span_id]]
        logs = self._logs.get(told.span_id, [])
        return [self.seq_of(record) for record in spans + logs]

    @cached_property
    def errors(self) -> list[int]:
        return [step.number for step in self.steps if step.failed]

    @cached_property
    def costliest(self) -> list[int]:
        return [step.number for step in nlargest(COSTLIEST, self.steps, attrgetter("cost_nanos")) if step.cost_nanos]

    @cached_property
    def loops(self) -> list[int]:
        """Where an agent begins to repeat itself for several steps."""
        starts, streaks = [], dict[Lane, list[int]]()
        for step in self.steps:
            if not step.repeats:
                streaks.pop(step.lane, None)
                continue
            streak = streaks.setdefault(step.lane, [])
            streak.append(step.number)
            if len(streak) == LOOP_STEPS:
                starts.append(streak[0])
        return sorted(starts)

    @cached_property
    def _by_id(self) -> dict[str, Record]:
        return {record.span_id: record for record in self._records}

    @cached_property
    def _logs(self) -> dict[str, list[Record]]:
        logs = defaultdict(list)
        for record in sorted((one for one in self._records if one.message), key=attrgetter("start_ns")):
            logs[record.parent_id].append(record)
        return logs

    def _add_events(self, assembly: Assembly) -> None:
        counted = [node for node in assembly.nodes if node.record.counted]
        step_nodes = iter([node for node in counted if node.record.kind == "step"])
        tool_nodes = iter([node for node in counted if node.record.kind == "tool"])
        has_steps = any(type(event) is Step for event in assembly.events)
        steps, turns, latest = self.steps, Turns(), dict[Lane, OutlineStep]()
        early: list[tuple[ToolCall, Node | None]] = []
        for event in assembly.events:
            if isinstance(event, Mark):
                self.marks[len(steps)].append(event)
                continue
            turns.begins(event)
            lane = event.agent, event.worker
            own = latest.get(lane)
            if isinstance(event, Step) or not has_steps:
                step = latest[lane] = OutlineStep(len(steps) + 1, turns.number, event, None, [], 0, False)
                steps.append(step)
                if own:
                    step.before, own.after = own.number, step.number
                own = step
            if isinstance(event, Step):
                step.node, step.cost_nanos, step.failed = next(step_nodes), event.cost_nanos, event.failed
                step.key = _step_key(event)
            elif steps:
                self._add_call(_asker(own, steps[-1]), event, next(tool_nodes, None))
            else:  # it came before any step, and stands with the first
                early.append((event, next(tool_nodes, None)))
        for event, node in early:
            self._add_call(steps[0], event, node)
        replies = set()
        for step in steps:
            if not step.calls and step.key:
                step.repeats = step.key in replies
                replies.add(step.key)

    def _add_call(self, step: OutlineStep, event: ToolCall, node: Node | None) -> None:
        key = _key(event)
        first = self._first_made.get(key, 0) if key else 0
        if key and not first:
            self._first_made[key] = step.number
        step.repeats = bool(first) and (step.repeats or not step.calls)
        step.calls.append(call := OutlineCall(event, node, key, first))
        step.cost_nanos += event.cost_nanos
        step.failed |= call.failed

    def _add_others(self, records: list[Record]) -> None:
        others = [
            one for one in records if one.kind == "other" and not one.message and (one.actions or one.user_message)
        ]
        made = 0
        for record in sorted(others, key=attrgetter("start_ns")):
            while made < len(self.steps) and self.steps[made].event.start_ns < record.start_ns:
                made += 1
            self.actions[made] += record.actions
            if record.user_message:
                self.prompts[made] = record


def _key(call: ToolCall) -> int | None:
    """Equal for the same call with the same result, or the same error. None when content is missing."""
    if call.result and (call.failed or call.arguments):
        return hash((call.tool, 0 if call.failed else call.arguments, call.result))
    return None


def _step_key(step: Step) -> int | None:
    """The same answer to another question is no repeat."""
    if step.failed:
        return hash(("failed", step.model))
    return hash((step.user_message, step.reply)) if step.reply else None


def _asker(own: OutlineStep | None, latest: OutlineStep) -> OutlineStep:
    """The latest step of the call's own agent, unless that has had its calls: a result may reach the next agent."""
    if own is None or (
        own is not latest and not _waits(own) and _waits(latest) and own.event.depth == latest.event.depth
    ):
        return latest
    return own


def _waits(step: OutlineStep) -> bool:
    return isinstance(step.event, Step) and step.event.tools_asked > len(step.calls)


class _Kept(NamedTuple):
    outline: Outline
    version: object
    rests_until: float


class Outlines:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._cache: LruCache[str, _Kept] = LruCache(CACHED_SPANS)
        self._long = threading.Lock()  # a page asks for several things at once, and one reading serves them all

    def of(self, run: RunSummary) -> Outline:
        if run.spans < LONG_RUN_SPANS:
            return self._current(run, may_lag=False)
        with self._long:
            return self._current(run, may_lag=run.status == "running")

    def _current(self, run: RunSummary, *, may_lag: bool) -> Outline:
        place, began = self._store.place(run.id), time.monotonic()
        version = (place, run.spans, run.cost_usd)
        if (kept := self._cache.get(run.id)) and (kept.version == version or (may_lag and began < kept.rests_until)):
            return kept.outline
        rows = self._store.spans_at(place)
        outline = Outline(run, records_in(rows), rows["seq"].to_pylist())
        rests_until = began + min(REST * (time.monotonic() - began), LONGEST_REST_SECONDS)
        self._cache.put(run.id, _Kept(outline, version, rests_until), max(run.spans, LEAST_WEIGHT))
        return outline
