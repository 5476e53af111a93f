"""Which of the spans that may report one call counts. The order in which they came plays no part."""

from collections.abc import Iterable

from msgspec import Struct

from tailstop.core.events import NS_PER_SECOND
from tailstop_collector.normalize.record import LOG, Record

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
        return _same_tool(outer, inner) if outer.kind == "tool" else inside or _same_counts(outer, inner)
    return inside and outer.tool == inner.tool and outer.arguments in (0, inner.arguments)


def same_response(one: Record, other: Record) -> bool:
    """Some servers give every reply the same id, so the counts or the times must agree too."""
    if not one.response_id or one.response_id != other.response_id or (one.guard and other.guard):
        return False
    if one.library != other.library and _overlap(one, other) >= 0:
        return True
    return not (one.metered and other.metered) or _same_counts(one, other)


def side_by_side(one: Record, other: Record) -> bool:
    """Two libraries' spans that share no id and no parentage."""
    overlap, shorter = _overlap(one, other), min(one.end_ns - one.start_ns, other.end_ns - other.start_ns)
    logged = not shorter or one.library.endswith(LOG) or other.library.endswith(LOG)
    if overlap <= (-SLACK_NS if logged else 0) or abs(one.start_ns - other.start_ns) > LEAD_NS:
        return False
    if ids_differ(one.response_id, other.response_id):
        return False
    if one.kind == "tool":
        return _same_tool(one, other)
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
        if fitting and _content(node.record) > _content(call[0].told_by or call[0].record):
            call[0].told_by = node.record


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
    """A guard knows best. Then the fullest counts, and then the span nearest the wire."""
    record = node.record
    exact = record.metered and not record.estimated
    cached = record.cache_read_tokens + record.cache_write_tokens
    start_ns, end_ns, key = node.place
    length = end_ns - start_ns
    return bool(record.guard), record.metered, exact, cached, record.compaction, -length, -start_ns, key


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


def _same_tool(one: Record, other: Record) -> bool:
    """An MCP client may put the server's name before the tool's."""
    shorter, longer = sorted((one.tool, other.tool), key=len)
    return longer == shorter or longer.endswith(("_" + shorter, "." + shorter, "/" + shorter))
