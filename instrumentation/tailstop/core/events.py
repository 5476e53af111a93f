"""What happens in a run, as every guard, the collector and backtests hand it to the facts.

Text is held as fingerprints. 0 means missing or redacted, and equals nothing, not even another 0.
Money is in nanodollars and time in Unix nanoseconds.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

NANOS_PER_USD = 1_000_000_000
NS_PER_SECOND = 1_000_000_000
_HANDOFF_PREFIXES = ("transfer_to_", "transfer_back_to_", "handoff", "hand_off")

Fingerprint = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Size = Annotated[int, Meta(ge=0, le=2**40)]


class Usage(Struct, gc=False, omit_defaults=True):
    input_tokens: Size = 0  # cache reads and writes included
    output_tokens: Size = 0  # reasoning included
    cache_read_tokens: Size = 0
    cache_write_tokens: Size = 0
    cache_write_1h_tokens: Size = 0  # the part of the writes that lives for an hour
    reasoning_tokens: Size = 0
    web_searches: Size = 0
    # Anything else that may have a price, by genai-prices' name for it: `input_audio_tokens`, `audio_seconds`.
    # Tokens counted here are also in the counts above.
    units: dict[str, Annotated[float, Meta(ge=0, le=2**40)]] | None = None
    passes: "tuple[Pass, ...]" = ()  # the parts of the counts above that are billed by themselves
    stated_nanos: Annotated[int, Meta(ge=0, le=2**60)] | None = None  # the provider's own figure for the whole call


class Pass(Struct, gc=False):
    """Work inside one call that has a price of its own, such as an advisor's answer or a hosted tool's picture."""

    model: str  # empty for the call's own
    usage: Usage


class Prompt(Struct, gc=False, omit_defaults=True):
    """What a guard saw of a request. Sizes are bytes of its JSON."""

    tools: Fingerprint = 0
    system: Fingerprint = 0
    reply: Fingerprint = 0  # the one that it got
    follows: Fingerprint = 0  # the last reply in it
    # What became of the messages of the request that got that reply. Empty when the guard did not see that one.
    edit: Literal["", "none", "rewritten", "dropped", "replaced"] = ""
    changed_message: Size = 0  # the first, counting from 1
    fixed_chars: Size = 0  # the tools and the system prompt
    reply_chars: Size = 0  # these three are new in it
    result_chars: Size = 0
    message_chars: Size = 0
    uncached: bool = False  # its API caches only on request, and it does not ask


class Billed(Struct, array_like=True, gc=False):
    """A step's usage as the provider reported it, and what that cost."""

    input_tokens: int
    output_tokens: int
    cache_read_tokens: int
    cache_write_tokens: int
    reasoning_tokens: int
    cost_parts: tuple[int, ...]  # see `Cost.parts`
    read_rate: float | None  # for a token from the cache; None when the source gives no cache counts
    long_cache: bool  # its cache writes live for an hour or more
    prompt: Prompt | None = None


class Step(Struct, tag=True, gc=False, omit_defaults=True):
    """One model call."""

    start_ns: int
    end_ns: int
    agent: str = ""  # the name
    worker: str = ""  # tells apart agents of one name that work side by side
    depth: int = 0
    model: str = ""
    tokens: int = 0  # input and output
    context_tokens: int = 0
    cost_nanos: int = 0
    estimated: bool = False
    failed: bool = False
    user_message: Fingerprint = 0  # the latest user message before the call
    reply: Fingerprint = 0
    blank: bool = False  # the reply is known to hold neither text nor a tool call
    tools_asked: int = 0
    compaction: bool = False
    new_turn: bool = False  # its source knows that a person has just spoken; otherwise `Turns` works that out
    billed: Billed | None = None  # None when its usage is a guess


class ToolCall(Struct, tag=True, gc=False, omit_defaults=True):
    start_ns: int
    end_ns: int
    agent: str = ""
    worker: str = ""
    depth: int = 0
    tool: str = ""
    arguments: Fingerprint = 0
    result: Fingerprint = 0
    failed: bool = False
    tokens: int = 0
    cost_nanos: int = 0
    result_chars: int | None = None


class Mark(Struct, tag=True, gc=False, omit_defaults=True):
    """Structure that costs nothing: an agent starts, hands off, enters a state or reports its progress."""

    start_ns: int
    end_ns: int
    kind: Literal["agent", "handoff", "state", "progress"]
    agent: str = ""
    worker: str = ""
    depth: int = 0
    name: str = ""  # the agent handed to, the state entered, or the agent around one that starts
    value: Fingerprint = 0  # what `progress` reported


Event = Step | ToolCall | Mark


def handoff_target(tool: str) -> str | None:
    """The agent that a handoff tool names, or "" if it names none. None for any other tool."""
    if not tool.startswith(_HANDOFF_PREFIXES):
        return None
    return tool.replace(" to ", "_to_", 1).partition("_to_")[2]
