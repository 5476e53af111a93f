"""How a run's spans relate: which lies inside which, and which may be copies of one another."""

from bisect import bisect_left, insort
from operator import attrgetter

from tailstop_collector.normalize.record import Record
from tailstop_collector.runs import dedupe
from tailstop_collector.runs.dedupe import Node

MAX_HOPS = 64  # ancestors looked at, which also ends a cycle of parents
_MAX_NEIGHBOURS = 500  # on each side in time
_MAX_WITH_ONE_ID = 200  # past this it is no id, but a constant

by_place = attrgetter("place")


class Tree:
    __slots__ = ("_by_library", "_by_response", "_libraries", "_links", "_touched", "_unsettled", "spans", "waiting")

    def __init__(self) -> None:
        self.spans: dict[str, Node | str] = {}  # by trace and span id; of an ordinary span, only its parent's key
        self.waiting: dict[str, list[Node]] = {}  # by the ancestor that has not arrived
        self._by_response: dict[str, list[Node]] = {}
        self._libraries: dict[str, str] = {}  # for each kind, while only one library reports it
        self._by_library: dict[tuple[str, str], list[Node]] = {}
        self._links: dict[Node, list[Node]] = {}
        self._unsettled: list[Node] = []
        self._touched: list[Node] = []

    def add(self, records: dict[str, Record]) -> tuple[list[Node], list[Node]]:
        """The new nodes, and those whose ancestors or standing as a copy may have changed."""
        spans, new = self.spans, []
        for key, record in records.items():
            if record.kind != "other" or record.user_message:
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
        if self._unsettled:
            self._settle()
        touched, self._touched = self._touched, []
        return new, touched

    def _climb(self, node: Node) -> None:
        key = node.record.trace_id + node.record.parent_id
        found, hops = self.spans.get(key), 0
        while type(found) is str and found and hops < MAX_HOPS:
            key, found, hops = found, self.spans.get(found), hops + 1
        node.open_ancestor = key if found is None else ""
        if type(found) is Node:
            self._hang(node, found)
        elif found is None:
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
        if above.record.kind != "agent" and dedupe.wraps(above.record, node.record):
            self._link(node, above)

    def _match_response(self, node: Node) -> None:
        others = self._by_response.setdefault(node.record.response_id, [])
        if len(others) < _MAX_WITH_ONE_ID:
            for other in others:
                if dedupe.same_response(node.record, other.record):
                    self._link(node, other)
            others.append(node)

    def _match_in_time(self, node: Node) -> None:
        """Calls are indexed by time only once a second library reports them."""
        kind = node.record.kind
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
        for (kind, _), others in self._by_library.items():
            if kind == record.kind and others is not own:
                for other in _near(record, others):
                    if dedupe.side_by_side(record, other.record):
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
                    group |= fresh
                    frontier += fresh
                before = [(member, member.is_copy, member.told_by) for member in group]
                dedupe.settle(group, self._links)
                self._touched += [one for one, was, told in before if one.is_copy != was or one.told_by is not told]
                done |= group
        self._unsettled.clear()


def _near(record: Record, others: list[Node]) -> list[Node]:
    """Those that start near enough to be copies."""
    middle = bisect_left(others, (record.start_ns,), key=by_place)
    first = bisect_left(others, (record.start_ns - dedupe.LEAD_NS,), max(middle - _MAX_NEIGHBOURS, 0), key=by_place)
    last = bisect_left(others, (record.end_ns + dedupe.SLACK_NS + 1,), middle, key=by_place)
    ended_by = record.start_ns - dedupe.SLACK_NS
    return [other for other in others[first : min(last, middle + _MAX_NEIGHBOURS)] if other.place[1] >= ended_by]
