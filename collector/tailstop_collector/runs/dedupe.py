"""Which of the spans that may report one call counts. The order in which they came plays no part.

`Tree` links each span to its ancestors and to those that may be its copies: by nesting, by response id, or by time.
`settle` then picks the spans that count from each linked group.
"""

from bisect import bisect_left, insort
from collections.abc import Iterable
from operator import attrgetter

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.tool_dedupe import same_tool
from tailstop_collector.normalize.record import LOG, Record
from tailstop_collector.runs.content import with_messages
from tailstop_collector.runs.trimmed import IdSet, NeedsWholeRun

SLACK_NS = NS_PER_SECOND // 4  # between a log's time and its span's
LEAD_NS = 120 * NS_PER_SECOND  # the most by which one library's span starts before another's for the same call

Place = tuple[int, int, str]


class Node(Struct, eq=False, gc=False):
    """A span that bears on a run's figures. It points only upwards, so that no cycle needs the garbage collector."""

    record: Record
    place: Place  # start, end and id: the order of a run
    earliest_ns: int  # of it and of what lies inside it
    above: "Node | None" = None  # the nearest ancestor that is a node
    open_ancestor: str = ""  # the ancestor that has not arrived, when `above` is not known
    is_copy: bool = False
    told_by: Record | None = None  # a copy that has the content which this span lacks
    with_logs: Record | None = None  # this span, with the content that came as log events

    @property
    def told(self) -> Record:
        """The fullest report of the call's content."""
        return self.told_by or self.with_logs or self.record


def ids_differ(one: str, other: str) -> bool:
    """Ids of different forms prove nothing: one may be the request's, or of a library's own making."""
    return one != other and len(one) == len(other) and one[:4] == other[:4]


def wraps(outer: Record, inner: Record) -> bool:
    """For spans of which one is the other's parent. A leaked context makes a call the parent of the next, too."""
    inside = inner.start_ns < outer.end_ns or inner.start_ns == outer.start_ns
    if outer.kind == "step" and inner.kind == "agent":  # a workflow that was taken for a call, because of its totals
        return inside and outer.metered and not (outer.guard or outer.response_id)
    if outer.kind != inner.kind or (outer.guard and inner.guard) or ids_differ(outer.response_id, inner.response_id):
        return False
    if outer.library != inner.library:  # it may be on another host, with another clock
        return same_tool(outer.tool, inner.tool) if outer.kind == "tool" else inside or _same_counts(outer, inner)
    return inside and outer.tool == inner.tool and outer.arguments in (0, inner.arguments)


def same_response(one: Record, other: Record) -> bool:
    """Some servers give every reply the same id, so the counts or the times must agree too."""
    if not one.response_id or one.response_id != other.response_id or (one.guard and other.guard):
        return False
    if one.kind == "tool":
        return other.kind == "tool" and one.library != other.library and _overlap(one, other) > -SLACK_NS
    if one.from_session_log and other.from_session_log:  # one was read while it was still being written
        return one.input_tokens == other.input_tokens and one.start_ns == other.start_ns
    if one.library != other.library and _overlap(one, other) >= 0:
        return True
    return not (one.metered and other.metered) or _same_counts(one, other)


def side_by_side(one: Record, other: Record) -> bool:
    """Two libraries' spans that share no id and no parentage."""
    overlap, shorter = _overlap(one, other), min(one.end_ns - one.start_ns, other.end_ns - other.start_ns)
    logged = not shorter or one.library.endswith(LOG) or other.library.endswith(LOG)
    imported = one.from_session_log or other.from_session_log  # a session log knows only when a call ended
    apart_ns = abs(one.end_ns - other.end_ns if imported else one.start_ns - other.start_ns)
    if overlap <= (-SLACK_NS if logged or imported else 0) or apart_ns > LEAD_NS:
        return False
    if ids_differ(one.response_id, other.response_id):
        return False
    if one.kind == "tool":
        return same_tool(one.tool, other.tool)
    if one.metered and other.metered:
        return _same_counts(one, other)
    same_model = one.model in other.model or other.model in one.model
    return same_model and one.failed == other.failed and 2 * overlap >= shorter


def settle(group: Iterable[Node], links: dict[Node, list[Node]]) -> None:
    """Marks all but the best span of each call as copies."""
    nodes = sorted(group, key=_merit, reverse=True)
    for node in nodes:
        node.is_copy, node.told_by = _sums_up(node, links[node]), None
    calls: dict[Node, list[Node]] = {}
    for node in (node for node in nodes if not node.is_copy):
        fitting = [other for other in links[node] if other in calls and _fits(node, other, calls[other])]
        call = calls[min(fitting, key=lambda other: _distance(node, other))] if fitting else []
        call.append(node)
        calls[node], node.is_copy = call, bool(fitting)
        if fitting and _content(node.told) > _content(call[0].told):
            call[0].told_by = node.told


def _sums_up(node: Node, linked: list[Node]) -> bool:
    """A span whose counts are not those of a call inside it holds their totals, or only the last one's."""
    record = node.record
    if record.guard or not record.metered:
        return False
    inner = (other.record for other in linked if other.above is node)
    return any(
        one.kind == "agent" or (one.metered and not one.failed and not _same_counts(record, one)) for one in inner
    )


def _fits(node: Node, other: Node, call: list[Node]) -> bool:
    """Whether `node` tells of the call that `other` is a part of."""
    record = node.record
    if record.guard and any(member.record.guard for member in call):
        return False
    if node.above is other:
        return not _failed_try(node, other) and not any(member.above is other for member in call)
    if other.above is node:
        return not _failed_try(other, node)
    rivals = (member for member in call if member.record.library == record.library and not _nested(node, member))
    return same_response(record, other.record) or not any(rivals)


def _failed_try(inner: Node, outer: Node) -> bool:
    return inner.record.failed and not (outer.record.failed or inner.record.metered) and inner.record.kind == "step"


def _nested(node: Node, other: Node) -> bool:
    return node.above is other or other.above is node


def _merit(node: Node) -> tuple[object, ...]:
    """A guard knows best. Then a session log, the fullest counts, and the span nearest the wire."""
    record = node.record
    exact = record.metered and not record.estimated
    cached = record.cache_read_tokens + record.cache_write_tokens
    start_ns, end_ns, key = node.place
    length = end_ns - start_ns
    imported = (record.output_tokens, record.tools_asked) if record.from_session_log else ()
    knows_more = record.failed if record.kind == "tool" else record.compaction
    return bool(record.guard), imported, record.metered, exact, cached, knows_more, -length, -start_ns, key


def _distance(node: Node, other: Node) -> tuple[object, ...]:
    one, two = node.record, other.record
    related = _nested(node, other) or same_response(one, two)
    apart_ns = abs(one.start_ns - two.start_ns) + abs(one.end_ns - two.end_ns)
    return not related, abs(one.output_tokens - two.output_tokens), apart_ns, other.place


def _content(record: Record) -> int:
    parts = record.asked, record.answers, record.reply, record.user_message, record.arguments, record.result
    return sum(map(bool, parts))


def _overlap(one: Record, other: Record) -> int:
    return min(one.end_ns, other.end_ns) - max(one.start_ns, other.start_ns)


def _same_counts(one: Record, other: Record) -> bool:
    """A library may leave out the cache or the thoughts, or count a stream's output one too high."""
    inputs = one.input_tokens in (other.input_tokens, _fresh(other)) or other.input_tokens == _fresh(one)
    return inputs and (abs(one.output_tokens - other.output_tokens) <= 1 or one.estimated != other.estimated)


def _fresh(step: Record) -> int:
    return step.input_tokens - step.cache_read_tokens - step.cache_write_tokens


MAX_HOPS = 64  # ancestors looked at, which also ends a cycle of parents
_MAX_NEIGHBOURS = 500  # on each side in time
_MAX_WITH_ONE_ID = 200  # past this it is no id, but a constant

by_place = attrgetter("place")


class _LetGo(Struct, gc=False):
    """What a trimmed tree knows of the nodes before `place`."""

    place: Place
    spans: IdSet  # their keys
    leads: IdSet  # their response ids, and the keys of the spans that they wait for
    end_ns: int = 0  # of the call that ended last


class Tree:
    __slots__ = (
        *("_by_library", "_by_response", "_libraries", "_links", "_longest_ns", "_messages", "_touched", "_unsettled"),
        *("let_go", "spans", "waiting"),
    )

    def __init__(self) -> None:
        self.spans: dict[str, Node | str] = {}  # by trace and span id; of an ordinary span, only its parent's key
        self.waiting: dict[str, list[Node]] = {}  # by the ancestor that has not arrived
        self._by_response: dict[str, list[Node]] = {}
        self._libraries: dict[str, str] = {}  # for each kind, while only one library reports it
        self._by_library: dict[tuple[str, str], list[Node]] = {}
        self._links: dict[Node, list[Node]] = {}
        self._longest_ns = 0  # of the imported calls that are indexed by time
        self._messages: dict[str, list[Record]] = {}  # log events, by the span whose content they hold
        self._unsettled: list[Node] = []
        self._touched: list[Node] = []
        self.let_go: _LetGo | None = None

    def __contains__(self, key: str) -> bool:
        return key in self.spans or (self.let_go is not None and key in self.let_go.spans)

    def add(self, records: dict[str, Record]) -> tuple[list[Node], list[Node]]:
        """The new nodes, and those whose ancestors or standing as a copy may have changed."""
        spans, new = self.spans, []
        if self.let_go:
            self._check_unrelated(*records, *(record.response_id for record in records.values() if record.response_id))
        for key, record in records.items():
            if record.message:
                self._check_unrelated(record.trace_id + record.parent_id)
                spans[key] = record.trace_id + record.parent_id
                self._messages.setdefault(record.trace_id + record.parent_id, []).append(record)
            elif record.kind != "other" or record.user_message:
                spans[key] = node = Node(record, (record.start_ns, record.end_ns, key), record.start_ns)
                new.append(node)
            else:
                spans[key] = record.parent_id and record.trace_id + record.parent_id
        if self.waiting:
            for key in records:
                for node in self.waiting.pop(key, ()):
                    self._climb(node)
                    self._touched.append(node)
        libraries = self._libraries
        for node in new:
            record = node.record
            if record.parent_id:
                self._climb(node)
            if record.response_id:
                self._match_response(node)
            if libraries.setdefault(record.kind, record.library) != record.library and record.kind in ("step", "tool"):
                self._match_in_time(node)
        if self._messages:
            self._join_messages(records)
        if self._unsettled:
            self._settle()
        touched, self._touched = self._touched, []
        return new, touched

    def trim(self, old: list[Node], kept: list[Node]) -> None:
        """Lets go of the spans that are neither `kept` nor their ancestors. `old` are the nodes before those."""
        first = kept[0].place
        gone = self.let_go = self.let_go or _LetGo(first, IdSet(), IdSet())
        gone.place = first
        gone.end_ns = max([gone.end_ns, *(node.place[1] for node in old if node.record.kind in ("step", "tool"))])
        needed = self._with_ancestors(kept)
        gone.spans.update(self.spans.keys() - needed)
        self.spans = {key: span for key, span in self.spans.items() if key in needed}
        for key, nodes in list(self.waiting.items()):
            if key in needed:  # two old ones are enough to show a worker, and that its span changes old events
                early = [node for node in nodes if node.place < first]
                self.waiting[key] = early[:2] + [node for node in nodes if node.place >= first]
            else:
                gone.leads.add(key)
                del self.waiting[key]
        for key in [key for key, events in self._messages.items() if events[-1].start_ns < first[0]]:
            if key not in needed:
                gone.leads.add(key)
                del self._messages[key]
        for id in {node.record.response_id for node in old}:
            if 0 < len(self._by_response.get(id, ())) < _MAX_WITH_ONE_ID:
                gone.leads.add(id)
                del self._by_response[id]
        for nodes in self._by_library.values():
            del nodes[: bisect_left(nodes, first, key=by_place)]
        self._links = {node: others for node, others in self._links.items() if node.place >= first}

    def _with_ancestors(self, nodes: list[Node]) -> set[str]:
        """Their keys, with those of ancestors that have not arrived."""
        keys: set[str] = set()
        for node in nodes:
            key = node.place[2]
            while key and key not in keys:
                keys.add(key)
                span = self.spans.get(key, "")
                key = span if isinstance(span, str) else span.record.trace_id + span.record.parent_id
        return keys

    def _check_unrelated(self, *ids: str) -> None:
        if (gone := self.let_go) and any(id in gone.leads or id in gone.spans for id in ids):
            raise NeedsWholeRun

    def _join_messages(self, records: dict[str, Record]) -> None:
        keys = {record.trace_id + record.parent_id if record.message else key for key, record in records.items()}
        for key in keys & self._messages.keys():
            if isinstance(node := self.spans.get(key), Node) and node.record.kind == "step":
                node.with_logs = with_messages(node.record, self._messages[key])
                self._touched.append(node)
                if node in self._links:
                    self._unsettled.append(node)

    def _climb(self, node: Node) -> None:
        key = node.record.trace_id + node.record.parent_id
        found, hops = self.spans.get(key), 0
        while type(found) is str and found and hops < MAX_HOPS:
            key, found, hops = found, self.spans.get(found), hops + 1
        node.open_ancestor = key if found is None else ""
        if type(found) is Node:
            self._hang(node, found)
        elif found is None:
            if self.let_go:
                self._check_unrelated(key)
            waiting = self.waiting.setdefault(key, [])
            waiting.append(node)
            if len(waiting) == 2:  # from now on that ancestor stands for a worker
                self._touched.append(waiting[0])

    def _hang(self, node: Node, above: Node) -> None:
        ancestor: Node | None = above
        hops = 0
        while ancestor and hops < MAX_HOPS:
            if ancestor is node:  # the parents form a cycle
                return
            if node.earliest_ns < ancestor.earliest_ns:
                ancestor.earliest_ns = node.earliest_ns
            ancestor, hops = ancestor.above, hops + 1
        node.above = above
        if above.record.kind != "agent" and wraps(above.record, node.record):
            self._link(node, above)

    def _match_response(self, node: Node) -> None:
        others = self._by_response.setdefault(node.record.response_id, [])
        if len(others) < _MAX_WITH_ONE_ID:
            for other in others:
                if same_response(node.record, other.record):
                    self._link(node, other)
            others.append(node)

    def _match_in_time(self, node: Node) -> None:
        """Calls are indexed by time only once a second library reports them."""
        kind = node.record.kind
        if self.let_go and (self._libraries[kind] or node.record.start_ns - SLACK_NS <= self.let_go.end_ns):
            raise NeedsWholeRun
        if self._libraries[kind]:
            self._libraries[kind] = ""
            earlier = [other for other in self.spans.values() if isinstance(other, Node) and other.record.kind == kind]
            for other in sorted(earlier, key=by_place):
                self._index(other)
        else:
            self._index(node)

    def _index(self, node: Node) -> None:
        record = node.record
        own = self._by_library.setdefault((record.kind, record.library), [])
        place = bisect_left(own, node.place, key=by_place)
        if place < len(own) and own[place] is node:
            return
        insort(own, node, place, key=by_place)
        if record.from_session_log:
            self._longest_ns = max(self._longest_ns, record.end_ns - record.start_ns)
        for (kind, _), others in self._by_library.items():
            if kind == record.kind and others is not own:
                for other in _near(record, others, LEAD_NS + self._longest_ns):
                    if side_by_side(record, other.record):
                        self._link(node, other)

    def _link(self, node: Node, other: Node) -> None:
        self._links.setdefault(node, []).append(other)
        self._links.setdefault(other, []).append(node)
        self._unsettled.append(node)

    def _settle(self) -> None:
        done: set[Node] = set()
        for node in self._unsettled:
            if node not in done:
                group, frontier = {node}, [node]
                while frontier:
                    fresh = set(self._links[frontier.pop()]) - group
                    if self.let_go and any(one.place < self.let_go.place for one in fresh):
                        raise NeedsWholeRun
                    group |= fresh
                    frontier += fresh
                before = [(member, member.is_copy, member.told_by) for member in group]
                settle(group, self._links)
                self._touched += [one for one, was, told in before if one.is_copy != was or one.told_by is not told]
                done |= group
        self._unsettled.clear()


def _near(record: Record, others: list[Node], lead_ns: int) -> list[Node]:
    """Those that start near enough to be copies."""
    middle = bisect_left(others, (record.start_ns,), key=by_place)
    first = bisect_left(others, (record.start_ns - lead_ns,), max(middle - _MAX_NEIGHBOURS, 0), key=by_place)
    last = bisect_left(others, (record.end_ns + SLACK_NS + 1,), middle, key=by_place)
    ended_by = record.start_ns - SLACK_NS
    return [other for other in others[first : min(last, middle + _MAX_NEIGHBOURS)] if other.place[1] >= ended_by]
