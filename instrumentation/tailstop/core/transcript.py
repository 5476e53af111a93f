"""A run's transcript as the API gives it, for the Run page and for `tailstop show`."""

from typing import Literal

from msgspec import Struct

from tailstop.core.format import duration, marked_money, money, plural, short
from tailstop.core.runs import Flag, RunSummary

Match = Literal["same", "other arguments", "other results", "different"]

CAPTURE_ADVICE = (
    "No text was captured for these steps. To read prompts, arguments and results, set `capture_content: true` in "
    "`tailstop.yaml`, switch content on in the library that sends the spans, or run `tailstop import --content`."
)


class Text(Struct):
    text: str = ""
    chars: int = 0  # of the whole, of which `text` may be only a part


class Message(Struct):
    role: str
    content: Text


class Call(Struct, kw_only=True):
    tool: str
    span_id: str = ""  # empty for a call that is known only from the messages
    subject: str = ""  # its main argument, on one line
    arguments: Text
    result: Text
    result_chars: int | None = None  # a source may give this without the text
    failed: bool = False
    cost_usd: float = 0.0
    start_seconds: float = 0.0  # from the start of the run
    seconds: float = 0.0
    repeats_step: int = 0  # the first step that made this call with this result, if that was an earlier call

    @property
    def figures(self) -> list[str]:
        told = [
            "failed" * self.failed,
            f"as in step {self.repeats_step:,}" * bool(self.repeats_step),
            f"{short(self.result_chars)} chars" * bool(self.result_chars),
            money(self.cost_usd) * bool(self.cost_usd),
            duration(self.seconds) * (self.seconds >= 0.0005),
        ]
        return list(filter(None, told))


class Note(Struct):
    """What happened at a step beside its calls."""

    kind: Literal["kill", "rule", "guard", "move"]
    text: str


class Row(Struct, kw_only=True):
    """One step with the calls that it asked for. A fold of steps that only repeat has each call once."""

    step: int
    last_step: int
    steps: int
    turn: int
    span_id: str = ""  # empty in a run that has only tool calls
    agent: int = 0  # its place in `Transcript.agents`
    model: str = ""
    start_seconds: float = 0.0
    seconds: float = 0.0  # of the model calls
    context_tokens: int = 0
    output_tokens: int = 0
    cost_usd: float = 0.0  # its calls included
    cost_estimated: bool = False
    error: str = ""  # empty unless the model call failed
    messages: list[Message] = []  # what is new in its prompt, less the results that stand with their calls
    reply: Text
    calls: list[Call] = []
    more_calls: int = 0  # beyond `calls`
    parallel: bool = False  # some of its calls ran at the same time
    looping: bool = False  # it is a fold, or a repeat within the run's worst loop
    notes: list[Note] = []

    @property
    def label(self) -> str:
        return f"{self.step:,}" if self.step == self.last_step else f"{self.step:,} to {self.last_step:,}"

    @property
    def cost(self) -> str:
        return marked_money(self.cost_usd, self.cost_estimated)

    @property
    def figures(self) -> list[str]:
        if not self.span_id:
            return []
        most = "≤" * (self.steps > 1)  # a fold has its largest prompt
        return [f"{most}{short(self.context_tokens)} in", f"{short(self.output_tokens)} out", duration(self.seconds)]


class Turn(Struct):
    number: int
    step: int
    steps: int
    cost_usd: float
    cost_estimated: bool

    @property
    def figures(self) -> list[str]:
        return [plural(self.steps, "step"), marked_money(self.cost_usd, self.cost_estimated)]


class Agent(Struct):
    name: str
    parent: int | None  # the place of the agent that started it or handed over to it
    level: int = 0  # in the tree
    depth: int = 0  # the same, but a handoff does not count
    handoff: bool = False
    step: int = 0  # its first
    steps: int = 0
    errors: int = 0
    cost_usd: float = 0.0
    cost_estimated: bool = False
    start_seconds: float = 0.0
    end_seconds: float = 0.0

    @property
    def figures(self) -> list[str]:
        failures = [f"{self.errors:,} failed"] if self.errors else []
        return [plural(self.steps, "step"), marked_money(self.cost_usd, self.cost_estimated), *failures]


class Landmarks(Struct):
    """Steps worth a jump, each list in order. A long list has only those nearest to the page."""

    errors: list[int]
    loops: list[int]
    costliest: list[int]  # by cost, the highest first


class Transcript(Struct, kw_only=True):
    steps: int  # in a run with no model call, each tool call counts as one
    page: int
    pages: int  # a search does not know its last page, and gives one more than `page` while more may follow
    rows: list[Row]
    turn_count: int
    turns: list[Turn]  # those of these rows
    agents: list[Agent]  # each after its parent
    landmarks: Landmarks
    has_text: bool


class Pair(Struct):
    """A line of a comparison. A side is None where that run has no step to match."""

    left: Row | None
    right: Row | None
    match: Match

    @property
    def sign(self) -> str:
        return {"same": "=", "different": "≠"}.get(self.match, "≈")


class Comparison(Struct, kw_only=True):
    other: RunSummary
    page: int
    pages: int
    pairs: list[Pair]
    parting: int | None  # the place among this page's pairs at which the runs part, if it is on this page
    summary: str


class Snapshot(Struct):
    """The last messages of a killed run, as its guard saved them."""

    messages: list[Message]


def flag_name(run: RunSummary, flag: Flag) -> str:
    """Only a guard can deliver a nudge, and a kill is a mere flag on a run that had ended."""
    done = {"alert": "alerted", "nudge": "nudged", "kill": "killed"}[flag.action]
    happened = not flag.shadow and (flag.action == "alert" or (flag.action == "nudge" and run.guarded))
    return done if happened else f"would have {done}"
