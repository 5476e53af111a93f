"""A run's running figures."""

from msgspec import Struct

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Event, Step, ToolCall

PEAK_COLUMNS = ("depth", "agents", "handoffs", "repeats", "loop_began", "loop_ended")


class Facts(Struct, array_like=True, gc=False):
    steps: int = 0
    tool_calls: int = 0
    tokens: int = 0
    cost_nanos: int = 0
    context_tokens: int = 0
    errors: int = 0
    started_ns: int = 0
    latest_ns: int = 0
    last_failed_tool: str = ""
    tripped: tuple[str, ...] = ()
    last: int = 0
    repeats: int = 0

    @property
    def cost_usd(self) -> float:
        return self.cost_nanos / NANOS_PER_USD

    @property
    def seconds(self) -> float:
        return (self.latest_ns - self.started_ns) / NS_PER_SECOND

    def add(self, event: Event) -> None:
        self.started_ns = self.started_ns or event.start_ns
        self.latest_ns = max(self.latest_ns, event.end_ns)
        if isinstance(event, Step | ToolCall):
            self.tokens += event.tokens
            self.cost_nanos += event.cost_nanos
            self.errors += event.failed
        if isinstance(event, Step):
            self.steps += 1
            self.context_tokens = event.context_tokens
        elif isinstance(event, ToolCall):
            self.tool_calls += 1
            call = event.arguments and event.result and event.arguments ^ event.result
            self.repeats = self.repeats + 1 if call and call == self.last else 1
            self.last = call

    def amend(self, tokens: int, cost_nanos: int) -> None:
        self.tokens += tokens
        self.cost_nanos += cost_nanos

    def resume(self, rule: str, stopped_ns: int = 0) -> None:
        self.tripped += (rule,)
        self.repeats = 0
        self.started_ns += stopped_ns

    def peaks(self) -> tuple[int, ...]:
        return (0, 0, 0, self.repeats, 0, 0)
