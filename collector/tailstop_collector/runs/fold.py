"""A run's facts after its events so far, taken back and redone when a span arrives out of order."""

from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec import Struct, field

from tailstop.core.accounts import InnerAccounts
from tailstop.core.events import Event, ToolCall
from tailstop.core.facts import Facts
from tailstop.core.profile import MAX_NAMES, OTHER_NAMES, Profile
from tailstop.core.verdicts import Verdict

CHECKPOINT_EVENTS = 64
MOST = 2**63 - 1

See = Callable[[Event], Sequence[Verdict]]


class Restart(Struct, array_like=True):
    """A person resumed the run, or a new step reopened it."""

    events: int
    rule: str = ""  # that was resumed
    stopped_ns: int = 0


class Position(Struct, array_like=True):
    facts: Facts = field(default_factory=lambda: Facts(profile=Profile()))
    events: int = 0
    restarts: int = 0
    tools: dict[str, list[int]] = {}  # uses, errors, nanoseconds
    kill_rules: tuple[str, ...] = ()  # tripped since the last restart
    inner: InnerAccounts | None = None  # only under a budget for an agent or a tool


_unpack = msgspec.msgpack.Decoder(Position).decode


class Fold(Struct, array_like=True):
    now: Position = field(default_factory=Position)
    restarts: list[Restart] = []

    def rewind(self, events: int, checkpoints: list[bytes]) -> None:
        """Go back far enough that only the first `events` remain folded."""
        if events < self.now.events:
            del checkpoints[events // CHECKPOINT_EVENTS :]
            self.now = _unpack(checkpoints[-1]) if checkpoints else Position()

    def trim(self, settled: int, checkpoints: list[bytes]) -> int:
        """Frees what only a rewind to before `settled` events would need. Returns the first event that it may need."""
        passed = min(settled, self.now.events) // CHECKPOINT_EVENTS
        spare = max(min(passed, len(checkpoints)) - 1, 0)
        checkpoints[:spare] = [b""] * spare
        return passed * CHECKPOINT_EVENTS

    def restart(self, rule: str = "", stopped_ns: int = 0) -> None:
        events = max([self.now.events, *(pending.events for pending in self.restarts[self.now.restarts :])])
        self.restarts.append(Restart(events, rule, stopped_ns))
        self._apply_restarts()

    def advance(self, events: list[Event], first: int, see: See, checkpoints: list[bytes]) -> Iterator[Verdict]:
        """Hands the new events to `see`, which adds them to `self.now`, and yields each verdict as it falls.

        `first` is the place of `events[0]` in the run. Verdicts from before a restart are left out, since they have
        been dealt with.
        """
        now, count = self.now, first + len(events)
        self._apply_restarts()
        while now.events < count:
            pending = self.restarts[now.restarts :]
            boundary = (now.events // CHECKPOINT_EVENTS + 1) * CHECKPOINT_EVENTS
            end = min(count, boundary, *(restart.events for restart in pending))
            for event in events[now.events - first : end - first]:
                if type(event) is ToolCall:
                    _count_use(now.tools, event)
                for verdict in see(event):
                    self.note(verdict)
                    if not pending:
                        yield verdict
            now.events = end
            if end == (len(checkpoints) + 1) * CHECKPOINT_EVENTS:
                checkpoints.append(msgspec.msgpack.encode(now))
            self._apply_restarts()
        self._apply_restarts(all_left=True)  # spans may have moved to another run since

    def note(self, verdict: Verdict) -> None:
        if verdict.action == "kill" and not verdict.shadow:
            self.now.kill_rules += (verdict.rule,)

    def _apply_restarts(self, all_left: bool = False) -> None:
        now = self.now
        for restart in self.restarts[now.restarts :]:
            if restart.events > now.events and not all_left:
                return
            # A rule that tripped while the run was killed or had ended could not act, so it gets another chance.
            now.facts.tripped = tuple(rule for rule in now.facts.tripped if rule not in now.kill_rules)
            now.kill_rules = ()
            if restart.rule:
                now.facts.resume(restart.rule, restart.stopped_ns)
                now.facts.turns.end()
            now.restarts += 1


def figures_of(name: str, uses: dict[str, list[int]], width: int) -> list[int]:
    return uses.setdefault(name if len(uses) < MAX_NAMES or name in uses else OTHER_NAMES, [0] * width)


def _count_use(tools: dict[str, list[int]], call: ToolCall) -> None:
    use = tools.get(call.tool) or figures_of(call.tool, tools, 3)
    use[0] += 1
    use[1] += call.failed
    use[2] += call.end_ns - call.start_ns
    if use[2] > MOST:  # a sender that counts in seconds makes calls of fifty years
        use[2] = MOST
