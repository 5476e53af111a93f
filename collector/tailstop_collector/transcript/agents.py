"""A run's agents as a tree, by who started whom.

An agent's parent is the one whose span encloses its own, else the one that its start names, else the one that handed
over to it. Merely working one after the other makes no agent the parent of another.
"""

from collections import Counter
from itertools import pairwise

from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD, Mark
from tailstop.core.transcript import Agent
from tailstop_collector.runs.dedupe import Node
from tailstop_collector.transcript.outline import Lane, Outline, OutlineStep

MAX_AGENTS = 60
MAX_APART = 24  # with more workers than this, those of one name and one parent are shown as one
UNNAMED, OTHERS = "agent", "(others)"


class Worker(Struct):
    lane: Lane
    depth: int
    parent: "Worker | None" = None
    handoff: bool = False
    steps: list[OutlineStep] = []
    needed: bool = False  # it has steps, or started one that has

    @property
    def name(self) -> str:
        return self.lane[0] or UNNAMED


class AgentTree(Struct):
    agents: list[Agent]  # depth first
    places: dict[Lane, int]
    moves: list[tuple[str, str]]  # by name, each time that one agent started another or passed the work on


def tree_of(outline: Outline) -> AgentTree:
    if "agents" not in outline.cache:
        workers, handoffs = _workers(outline)
        agents, places = _arranged(outline, workers)
        started = [(one.parent.name, one.name) for one in workers if one.parent and not one.handoff]
        outline.cache["agents"] = AgentTree(agents, places, started + (handoffs or _turn_taking(outline, workers)))
    tree: AgentTree = outline.cache["agents"]
    return tree


def _workers(outline: Outline) -> tuple[list[Worker], list[tuple[str, str]]]:
    """Each comes after its parent. Also gives the handoffs."""
    enclosing = {
        node.record.span_id: node.above.record.span_id if node.above else node.record.parent_id
        for node in outline.nodes
        if node.record.kind == "agent"
    }
    workers: dict[Lane, Worker] = {}
    by_id: dict[str, Worker] = {}
    by_name: dict[tuple[str, int], Worker] = {}  # the latest to be active, as in the next
    by_depth: dict[int, Worker] = {}
    handed: dict[str, Worker] = {}  # by the name of the agent that is to go on
    handoffs = []

    def seen(lane: Lane, depth: int, outer: str = "") -> Worker:
        if (worker := workers.get(lane)) is None:
            parent = (
                by_id.get(enclosing.get(lane[1], "-")) or by_name.get((outer, depth - 1)) or by_depth.get(depth - 1)
            )
            giver = handed.pop(lane[0], None)
            worker = workers[lane] = by_id[lane[1]] = Worker(lane, depth, giver or parent, handoff=bool(giver))
        by_name[lane[0], depth] = by_depth[depth] = worker
        return worker

    def see(marks: list[Mark]) -> None:
        for mark in marks:
            worker = seen((mark.agent, mark.worker), mark.depth, mark.name if mark.kind == "agent" else "")
            if mark.kind == "handoff" and mark.name:
                handed[mark.name] = worker
                handoffs.append((worker.name, mark.name))

    see(outline.marks.get(0, []))
    for step in outline.steps:
        if step.node and step.lane not in workers and step.lane[1] not in enclosing:  # it has no span of its own
            enclosing[step.lane[1]] = _agent_above(step.node, step.lane[1])
        seen(step.lane, step.event.depth).steps.append(step)
        if step.number in outline.marks:
            see(outline.marks[step.number])
    return _without_idle(list(workers.values())), handoffs


def _agent_above(node: Node, own: str) -> str:
    """The id of the nearest agent's span around this one, unless that is its own worker."""
    while node.above and node.record.kind != "agent":
        node = node.above
    return node.record.span_id if node.record.kind == "agent" and node.record.span_id != own else "-"


def _without_idle(workers: list[Worker]) -> list[Worker]:
    """Leaves out those with no step below them, and a wrapper around the whole run that made none itself."""
    for worker in reversed(workers):
        worker.needed |= bool(worker.steps)
        if worker.parent:
            worker.parent.needed |= worker.needed
    children = Counter(one.parent.lane for one in workers if one.parent and one.needed)
    for worker in workers:
        if worker.parent and not worker.parent.needed:
            worker.parent = None
        if not (worker.steps or worker.parent) and (children[worker.lane] < 2 or not worker.lane[0]):
            worker.needed = False
    return [worker for worker in workers if worker.needed]


def _turn_taking(outline: Outline, workers: list[Worker]) -> list[tuple[str, str]]:
    """Where nothing tells of handoffs: one outermost agent ended its step, and another went on."""
    roots = {worker.lane for worker in workers if not worker.parent and worker.lane[0]}
    if len(roots) < 2:
        return []
    steps = [step.event for step in outline.steps if step.lane in roots]
    if any(one.end_ns > other.start_ns for one, other in pairwise(steps)):  # they work side by side
        return []
    return [(one.agent, other.agent) for one, other in pairwise(steps) if one.agent != other.agent]


def _arranged(outline: Outline, workers: list[Worker]) -> tuple[list[Agent], dict[Lane, int]]:
    apart = len(workers) <= MAX_APART
    keys: dict[object, int] = {}
    agents: list[Agent] = []
    places: dict[Lane, int] = {}
    lineage: list[dict[str, int]] = []  # of each agent, by name, itself and those that handed over to it
    for worker in workers:
        parent = places[worker.parent.lane] if worker.parent else None
        name, earlier = worker.name, lineage[parent] if worker.handoff and parent is not None else {}
        key = (parent, name, worker.lane[1] if apart and parent is not None and not worker.handoff else "")
        if key not in keys and len(agents) >= MAX_AGENTS:
            key, name, parent = (None, OTHERS, ""), OTHERS, None
        if name not in earlier and key not in keys:
            keys[key] = len(agents)
            lineage.append(earlier | {name: len(agents)})
            agents.append(agent := Agent(name, parent, handoff=worker.handoff))
            if parent is not None:
                agent.level, agent.depth = agents[parent].level + 1, agents[parent].depth + (not worker.handoff)
        places[worker.lane] = earlier[name] if name in earlier else keys[key]  # a handoff back makes no new agent
        _count(agents[places[worker.lane]], worker.steps, outline)
    _number(agents)
    order = _depth_first(agents, None)
    for agent in agents:
        agent.parent = None if agent.parent is None else order.index(agent.parent)
    return [agents[place] for place in order], {lane: order.index(place) for lane, place in places.items()}


def _count(agent: Agent, steps: list[OutlineStep], outline: Outline) -> None:
    if not steps:
        return
    if not agent.steps or steps[0].number < agent.step:
        agent.step, agent.start_seconds = steps[0].number, outline.seconds(steps[0].event.start_ns)
    end_ns = max([steps[-1].event.end_ns, *(call.event.end_ns for call in steps[-1].calls)])
    agent.end_seconds = max(agent.end_seconds, outline.seconds(end_ns))
    agent.steps += len(steps)
    agent.errors += sum(step.failed for step in steps)
    agent.cost_usd += sum(step.cost_nanos for step in steps) / NANOS_PER_USD
    agent.cost_estimated |= any(step.estimated for step in steps)


def _number(agents: list[Agent]) -> None:
    totals, so_far = Counter(agent.name for agent in agents), Counter[str]()
    for agent in agents:
        if totals[agent.name] > 1:
            so_far[agent.name] += 1
            agent.name += f" {so_far[agent.name]}"


def _depth_first(agents: list[Agent], parent: int | None) -> list[int]:
    children = [place for place, agent in enumerate(agents) if agent.parent == parent]
    return [place for child in children for place in (child, *_depth_first(agents, child))]
