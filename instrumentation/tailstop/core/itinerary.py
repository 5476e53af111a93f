"""Where a run has been among its task's states, and where it may go."""

from collections.abc import Mapping

from msgspec import Struct

from tailstop.core.format import plural
from tailstop.core.policies import State

REMEMBERED_TURNS = 8


class Itinerary(Struct, omit_defaults=True):
    """A turn is a step of a graph, whose nodes run side by side and run again when the graph is resumed."""

    latest: str = ""
    visits: dict[str, int] = {}
    turns: dict[str, list[str]] = {}  # the states entered in each, oldest first
    refused: int = 0

    def origins(self, turn: str) -> list[str]:
        """The states that a move in this turn can come from."""
        before = [states for name, states in self.turns.items() if name != turn]
        if turn in self.turns:
            return before[-1] if before else [self.latest]
        return before[-1] if before and self.latest in before[-1] else [self.latest]

    def objection(self, states: Mapping[str, State], origins: list[str], to: str) -> str:
        if to not in states:
            return f"there is no such state; the states are {', '.join(states)}"
        following = [states[origin].next if origin in states else None for origin in origins]
        if all(names is not None and to not in names for names in following):
            allowed = ", ".join(dict.fromkeys(name for names in following for name in names or ()))
            return f"{origins[-1]} leads only to {allowed}" if allowed else f"no state follows {origins[-1]}"
        if (most := states[to].max_visits) and self.visits.get(to, 0) >= most:
            return f"it has had the {plural(most, 'visit')} that it allows"
        return ""

    def arrive(self, state: str, turn: str, visit: bool) -> None:
        if turn and state not in self.turns.get(turn, ()):
            earlier = list(self.turns.items())[1 - REMEMBERED_TURNS :] or [("", [self.latest])]
            self.turns = {**dict(earlier), turn: [*self.turns.get(turn, ()), state]}
        self.visits[state] = self.visits.get(state, 0) + visit
        self.latest = state
