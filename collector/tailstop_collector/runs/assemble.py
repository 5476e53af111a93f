"""One run, put together from its spans. What it gives depends on which spans it has, never on how they came.

`Assembly` keeps the spans in order of time and turns them into events and totals, leaving out the copies that
`dedupe.py` finds. A span that comes late rewinds it to the checkpoint before that span. `trim` lets go of
the early spans; see `trimmed.py`.
"""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import islice
from operator import attrgetter

from msgspec import Struct, structs

from tailstop.core.events import Event, Mark, Step, ToolCall, handoff_target
from tailstop.core.tool_dedupe import same_tool
from tailstop_collector.normalize.record import Record
from tailstop_collector.runs.billed import billed_of
from tailstop_collector.runs.content import answered
from tailstop_collector.runs.dedupe import MAX_HOPS, Node, Tree, by_place
from tailstop_collector.runs.summary import Heading, Summary, Totals
from tailstop_collector.runs.trimmed import NeedsWholeRun

_CHECKPOINT_NODES = 16
_KEPT_NODES = 32  # at least, by a trim. The first checkpoint's worth is only there to be looked back at
_LOOK_BACK = 200  # nodes, for the step that asked for the tools whose results a prompt holds
_MAX_MODELS = 64
_NO_AGENT = ("", "", 0)

Lane = tuple[str, str, int]  # agent, worker and depth


class Reassembly(Struct):
    keep: int  # so many of the earlier events still stand
    recounted: list[Record]  # earlier records whose `counted` has changed


class _RewindPoint(Struct):
    totals: Totals
    events: int
    user_message: int


class Assembly:
    def __init__(self) -> None:
        self.events: list[Event] = []
        self.first_event = 0  # so many came before `events`, in a trimmed run
        self._tree, self._heading = Tree(), Heading()
        self._order: list[Node] = []
        self._totals, self._user_message = Totals(), 0
        self._checkpoints: list[_RewindPoint] = []
        self._is_run = self._has_tool_spans = self._has_guarded_steps = False
        self._has_bare_tools = self._has_asked = False
        self._subagents: set[str] = set()  # the sessions that this run's tool calls started
        self._agent_usage: Record | None = None

    @property
    def nodes(self) -> list[Node]:
        """In the run's order. Each one that is counted has given one step or one tool call of `events`."""
        return self._order

    def __len__(self) -> int:
        return len(self._tree.spans) + (len(self._tree.let_go.spans) if self._tree.let_go else 0)

    def __contains__(self, ids: tuple[str, str]) -> bool:
        """A trace id and a span id."""
        return ids[0] + ids[1] in self._tree

    @property
    def trimmed(self) -> bool:
        return self._tree.let_go is not None

    @property
    def held_spans(self) -> int:
        return len(self._tree.spans)

    @property
    def spare_nodes(self) -> int:
        """How many `trim` would let go of."""
        kept = _KEPT_NODES + _LOOK_BACK * (self._has_bare_tools and self._has_asked)
        return max(len(self._order) - kept, 0) // _CHECKPOINT_NODES * _CHECKPOINT_NODES

    def trim(self) -> int:
        """Only if there are `spare_nodes`. Returns the number of events that no span can now change."""
        spare = self.spare_nodes
        self._tree.trim(self._order[:spare], self._order[spare:])
        del self._order[:spare], self._checkpoints[: spare // _CHECKPOINT_NODES]
        return self._checkpoints[0].events

    def drop_events(self, count: int) -> list[Event]:
        """Takes out those that are left of the run's first `count` events."""
        dropped = self.events[: count - self.first_event]
        del self.events[: len(dropped)]
        self.first_event += len(dropped)
        return dropped

    def add(self, records: Iterable[Record]) -> Reassembly:
        """Sets `counted` on the records. Those that it already holds are ignored."""
        spans = self._tree if self.trimmed else self._tree.spans
        unique = {key: record for record in records if (key := record.trace_id + record.span_id) not in spans}
        self._heading.add(list(unique.values()))
        new, touched = self._tree.add(unique)
        if not (new or touched):
            return Reassembly(self._event_count, [])
        new.sort(key=by_place)
        order, held = self._order, len(self._order)
        first = held
        if self._note(new, touched):
            first = 0
        elif held:
            since_ns = min([node.earliest_ns for node in new + touched])
            first = bisect_left(order, (since_ns,), key=by_place) if since_ns <= order[-1].place[0] else held
            if self._has_bare_tools and self._has_asked:  # a new step may hold the results of earlier tool spans
                first = max(first - _LOOK_BACK, 0)
        if first == held:
            keep = self._event_count
            order += new
            self._fold(held)
            return Reassembly(keep, [])
        return self._redo(first, new)

    def summary(self) -> Summary:
        summary = Summary(*structs.astuple(self._totals), is_run=self._is_run, spans=len(self))
        self._heading.describe(summary)
        if (agent := self._agent_usage) and not summary.steps:  # its calls have no spans, but were not free
            summary.input_tokens, summary.output_tokens = agent.input_tokens, agent.output_tokens
            summary.cache_read_tokens, summary.cache_write_tokens = agent.cache_read_tokens, agent.cache_write_tokens
            summary.cost_nanos, summary.cost_estimated = summary.cost_nanos + agent.cost_nanos, True
        return summary

    @property
    def _event_count(self) -> int:
        return self.first_event + len(self.events)

    def _note(self, new: list[Node], touched: list[Node]) -> bool:
        """Whether these change how all of the run is read."""
        before = self._has_tool_spans, self._has_guarded_steps, len(self._subagents)
        self._has_asked = self._has_asked or any(node.told.asked for node in new + touched)
        for node in new:
            record = node.record
            if record.kind == "tool":
                self._has_tool_spans = True
                if record.spawned:
                    self._subagents.add(record.spawned)
                self._has_bare_tools |= not (record.result and record.arguments)
            elif record.kind == "step":
                self._has_guarded_steps |= bool(record.guard)
            elif record.kind == "other":
                continue
            elif record.metered:
                self._agent_usage = max(record, self._agent_usage or record, key=attrgetter("input_tokens", "span_id"))
            self._is_run = True
        return before != (self._has_tool_spans, self._has_guarded_steps, len(self._subagents))

    def _redo(self, first: int, new: list[Node]) -> Reassembly:
        if self.trimmed and first < _CHECKPOINT_NODES:
            raise NeedsWholeRun
        del self._checkpoints[first // _CHECKPOINT_NODES :]
        first = len(self._checkpoints) * _CHECKPOINT_NODES
        start = self._checkpoints[-1] if first else _RewindPoint(Totals(), 0, 0)
        self._totals, self._user_message = copy(start.totals), start.user_message
        keep = start.events - self.first_event
        old_nodes, old_events = self._order[first:], self.events[keep:]
        counted = [node.record.counted for node in old_nodes]
        self._order[first:] = sorted(old_nodes + new, key=by_place)
        del self.events[keep:]
        self._fold(first)
        for old, event in zip(old_events, islice(self.events, keep, None), strict=False):
            if old != event:
                break
            keep += 1
        recounted = [one.record for one, was in zip(old_nodes, counted, strict=True) if one.record.counted != was]
        return Reassembly(self.first_event + keep, recounted)

    def _fold(self, first: int) -> None:
        order, lanes = self._order, dict[Node, Lane]()
        for index in range(first, len(order)):
            node = order[index]
            record = node.record
            if record.kind == "step":
                # Beside a guard, another library's failure without usage is the guard's refusal.
                refused = self._has_guarded_steps and record.failed and not (record.guard or record.metered)
                record.counted = not (node.is_copy or refused)
                if record.counted:
                    self._add_step(node, index, lanes)
            elif record.kind == "tool":
                # A guard reads every tool call from the transcript.
                record.counted = not node.is_copy and (not self._has_guarded_steps or bool(record.guard))
                if record.counted:
                    self._add_tool(node, index, lanes)
            elif record.kind == "other":
                if record.session not in self._subagents:
                    self._user_message = record.user_message
            else:
                self._add_mark(node, lanes)
            if not (index + 1) % _CHECKPOINT_NODES:
                self._checkpoints.append(_RewindPoint(copy(self._totals), self._event_count, self._user_message))

    def _add_step(self, node: Node, index: int, lanes: dict[Node, Lane]) -> None:
        record, totals, told = node.record, self._totals, node.told
        agent, worker, depth = lane = self._lane(node, lanes)
        if not (self._has_tool_spans or record.guard):
            totals.tool_calls += told.tools_asked
            if self._has_asked:
                self._add_asked(record, told, index, lane, lanes)
        if record.guard:
            told = record
        totals.steps += 1
        totals.errors += record.failed
        totals.input_tokens += record.input_tokens
        totals.output_tokens += record.output_tokens
        totals.cache_read_tokens += record.cache_read_tokens
        totals.cache_write_tokens += record.cache_write_tokens
        totals.cost_nanos += record.cost_nanos
        totals.cost_estimated |= record.estimated
        if record.context_tokens > totals.context_tokens:
            totals.context_tokens = record.context_tokens
        if record.model not in totals.models and record.model and len(totals.models) < _MAX_MODELS:
            totals.models += (record.model,)
        self.events.append(
            Step(
                record.start_ns, record.end_ns, agent, worker, depth, record.model,
                record.input_tokens + record.output_tokens, record.context_tokens, record.cost_nanos, record.estimated,
                record.failed, told.user_message or self._user_message, told.reply, told.blank, told.tools_asked,
                record.compaction, new_turn=told.new_turn, billed=billed_of(record),
            )
        )  # fmt: skip

    def _add_asked(self, step: Record, told: Record, index: int, lane: Lane, lanes: dict[Node, Lane]) -> None:
        """With no tool spans, a reply's tool calls become events once the next step shows their results."""
        for node in self._calls_beside(index, -1, lane, lanes):
            if node.record.kind == "step" and node.record.counted:
                start_ns = min(node.record.end_ns, step.start_ns)
                for tool, arguments, result, chars in answered(node.told, told):
                    self.events.append(call := ToolCall(start_ns, step.start_ns, *lane, tool, arguments, result))
                    call.result_chars = chars
                return

    def _calls_beside(self, index: int, direction: int, lane: Lane, lanes: dict[Node, Lane]) -> Iterator[Node]:
        """The lane's steps and tool calls before or after this place, nearest first."""
        end = min(index + _LOOK_BACK + 1, len(self._order)) if direction > 0 else max(index - _LOOK_BACK, 0) - 1
        for place in range(index + direction, end, direction):
            node = self._order[place]
            if node.record.kind in ("step", "tool") and not node.is_copy and self._lane(node, lanes) == lane:
                yield node
        if direction < 0 and index < _LOOK_BACK and self.trimmed:
            raise NeedsWholeRun

    def _from_messages(self, tool: Record, index: int, lane: Lane, lanes: dict[Node, Lane]) -> Record:
        """A tool span with the arguments and result that it lacks, from the steps before and after it."""
        taken = 0  # of the reply's calls that are like this one, by earlier tool spans
        for node in self._calls_beside(index, -1, lane, lanes):
            if node.record.kind == "tool":
                taken += node.record.tool == tool.tool and node.told.arguments == tool.arguments
                continue
            later = (one.told for one in self._calls_beside(index, 1, lane, lanes) if one.record.kind == "step")
            calls = answered(node.told, next(later, None))
            alike = [
                call for call in calls if same_tool(call.tool, tool.tool) and tool.arguments in (0, call.arguments)
            ]
            return alike[taken].added_to(tool) if taken < len(alike) else tool
        return tool

    def _add_tool(self, node: Node, index: int, lanes: dict[Node, Lane]) -> None:
        record, totals, lane = node.record, self._totals, self._lane(node, lanes)
        told = record if record.guard else node.told
        if self._has_asked and not (record.guard or (told.arguments and told.result)):
            told = self._from_messages(told, index, lane, lanes)
        totals.tool_calls += 1
        totals.cost_nanos += record.cost_nanos
        totals.errors += record.failed
        agent, worker, depth = lane
        start_ns, end_ns, tool = record.start_ns, record.end_ns, record.tool
        self.events.append(
            ToolCall(
                start_ns, end_ns, agent, worker, depth, tool, told.arguments, told.result, record.failed, 0,
                record.cost_nanos, told.result_chars,
            )
        )  # fmt: skip
        if not record.guard and (target := handoff_target(tool)):
            self.events.append(Mark(start_ns, end_ns, "handoff", *lane, target))

    def _add_mark(self, node: Node, lanes: dict[Node, Lane]) -> None:
        record, lane = node.record, self._lane(node, lanes)
        at_ns = record.start_ns
        if record.mark:
            self.events.append(Mark(at_ns, record.end_ns, record.mark, *lane, record.mark_name, record.mark_value))
        elif not (record.guard or self._has_guarded_steps) and lane[1] == record.span_id:
            outer = self._lane(node.above, lanes)[0] if node.above else ""
            self.events.append(Mark(at_ns, at_ns, "agent", *lane, outer))

    def _lane(self, node: Node, lanes: dict[Node, Lane], hops: int = 0) -> Lane:
        """An ancestor that is still open is taken for a worker's span once it has two spans inside it."""
        record, above = node.record, node.above
        if record.guard or record.depth:
            return record.agent, record.worker, record.depth
        if record.session in self._subagents:
            return "subagent", record.session, 1
        if above is None or hops == MAX_HOPS:
            is_worker = node.open_ancestor and len(self._tree.waiting[node.open_ancestor]) > 1
            lane = ("", node.open_ancestor[-len(record.span_id) :], 0) if is_worker else _NO_AGENT
        else:
            lane = lanes.get(above) or lanes.setdefault(above, self._lane(above, lanes, hops + 1))
        if record.kind == "agent":
            parent = above.record if above else None
            if parent and parent.kind == "agent" and parent.library != record.library and record.agent == lane[0]:
                return lane  # a second library's span for the same agent
            return record.agent, record.span_id, lane[2] + 1
        if record.agent or record.worker:
            agent, worker, depth = lane
            has_agent_span = depth > 0 and worker != ""
            return agent or record.agent, worker if has_agent_span else record.worker or worker, depth
        return lane
