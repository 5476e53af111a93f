"""A run in a sentence or two. It names tools and states, and never holds a prompt, an argument or a result."""

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.facts import Facts
from tailstop.core.format import money, plural
from tailstop.core.loop_signs import SIGNS, TOOLS_NAMED, Loop

_AGENT_NODES = {"agent", "model", "tools"}
_TIMES = {1: "once", 2: "twice", 3: "three times"}


def story(facts: Facts, loop: Loop | None = None) -> str:
    """Tells of the given loop, else of the run's costliest."""
    loop = loop or facts.worst_loop
    text = _of_loop(loop, facts) if loop else _of_totals(facts)
    return f"{text} {_of_states(facts)}" if _states_tell(facts) else text


def what_repeats(loop: Loop) -> str:
    names = [f"`{tool}`" for tool in loop.tools[:TOOLS_NAMED]] + ["others"] * (len(loop.tools) > TOOLS_NAMED)
    *others, last = names or ["a tool"]
    tools = f"{', '.join(others)} and {last}" if others else last
    return SIGNS[loop.sign].phrase.format(tool=tools, count=f"{loop.count:,}")


def _dollars(nanos: int) -> str:
    return money(nanos / NANOS_PER_USD)


def _of_loop(loop: Loop, facts: Facts) -> str:
    text = what_repeats(loop)
    text = text[0].upper() + text[1:]
    if not loop.last_step:
        return f"{text}."
    first, last = max(1, loop.first_step), loop.last_step
    text += f" in step {last}" if first == last else f" in steps {first} to {last}"
    if not facts.cost_nanos:
        return f"{text}."
    nanos = min(max(0, loop.nanos), facts.cost_nanos)
    return f"{text}, which cost {_dollars(nanos)} of {_dollars(facts.cost_nanos)}."


def _of_totals(facts: Facts) -> str:
    text = f"Made {plural(facts.steps, 'step')} and {plural(facts.tool_calls, 'tool call')}"
    if (agents := facts.agents - facts.reentries) > 1:
        text += f" with {agents:,} agents" + (f", nested {facts.depth} deep," if facts.depth > 1 else "")
    text += f" for {_dollars(facts.cost_nanos)}."
    if facts.errors:
        text += f" {plural(facts.errors, 'call')} failed"
        text += f", most recently `{facts.last_failed_tool}`." if facts.last_failed_tool else "."
    return text


def _states_tell(facts: Facts) -> bool:
    """Any agent with tools goes between two nodes from its first steps on, which says nothing of this run."""
    states = facts.states or {}
    if any(visits.first_step > 2 for visits in states.values()):
        return True
    return not (states.keys() <= _AGENT_NODES or any(visits.returns for visits in states.values()))


def _of_states(facts: Facts) -> str:
    states = facts.states or {}
    newest = next(reversed(states))
    text = f"Entered {newest} at step {states[newest].first_step}"
    favourite = max(states, key=lambda name: states[name].returns)
    if returns := states[favourite].returns:
        times = _TIMES.get(returns, f"{returns:,} times")
        text += f" and returned to {'it' if favourite == newest else favourite} {times}"
    return f"{text}."
