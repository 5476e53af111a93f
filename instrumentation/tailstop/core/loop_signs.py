"""The signs that a run goes round in circles: what each one counts, and how it is put into words."""

import json
from fnmatch import fnmatchcase
from typing import Annotated

from msgspec import Meta, Struct, structs

from tailstop.core.fingerprints import EXEMPT, parsed
from tailstop.core.selectors import selects

MAX_NAME = 80  # characters of a tool's or a state's name that are kept
TOOLS_NAMED = 3  # in a story

Signs = dict[str, int]  # the loop facts that the latest event raised; all others are 0


class Exemption(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    """Calls that raise no loop fact. Each value is a pattern, and all must match."""

    tool: str = "*"
    task: str = "*"
    arguments: dict[str, str] = {}

    def __post_init__(self) -> None:
        if self.tool == self.task == "*" and not self.arguments:
            raise ValueError("it would exempt every call; give tool, task or arguments")


class LoopSettings(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    exempt_tools: list[str] = []  # names or patterns
    exempt: list[Exemption] = []
    wait_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 30

    def for_task(self, task: str) -> "LoopSettings":
        """With every tool that is exempt in this task, whatever its arguments, in `exempt_tools`."""
        tools = [one.tool for one in self.exempt if not one.arguments and fnmatchcase(task, one.task)]
        return structs.replace(self, exempt_tools=self.exempt_tools + tools)

    def exempt_flag(self, task: str, tool: str, arguments: object) -> int:
        """EXEMPT or 0, for the arguments' fingerprint. It is asked where their text is still at hand."""
        given = parsed(arguments) if self.exempt else None
        if not isinstance(given, dict):
            return 0
        texts = {
            name: value if isinstance(value, str) else json.dumps(value, default=repr) for name, value in given.items()
        }
        return EXEMPT * any(
            one.arguments and selects(one.task, one.arguments, task, texts) and fnmatchcase(tool, one.tool)
            for one in self.exempt
        )


class Sign(Struct, frozen=True):
    meaning: str
    phrase: str  # follows "The run" or "You"
    shows_at: int  # from here on the run's story tells of a loop
    high_at: int  # `rules suggest` looks for a level below this


SIGNS = {
    "repeats": Sign(
        "Times that this call got this result, or failed, in the last 24 calls with no change between.",
        "called {tool} with the same arguments and result {count} times",
        shows_at=3,
        high_at=6,
    ),
    "stuck_checks": Sign(
        "Times that this call got this result across changes, like a test that says the same after each edit.",
        "got the same result from the same call to {tool} {count} times across changes",
        shows_at=7,
        high_at=12,
    ),
    "same_errors": Sign(
        "Times that this error came back in the last 12 calls, whatever the arguments.",
        "got the same error from {tool} {count} times",
        shows_at=5,
        high_at=12,
    ),
    "stale_calls": Sign(
        "Calls in a row that repeated an earlier call and its result, or an earlier error.",
        "made {count} calls in a row to {tool} that only repeated earlier calls or errors",
        shows_at=6,
        high_at=19,
    ),
    "errors_in_8": Sign(
        "Failed calls among the last 8, when this one failed too.",
        "had {count} calls to {tool} fail in quick succession",
        shows_at=7,
        high_at=8,
    ),
    "errors_in_24": Sign(
        "Failed calls among the last 24, when this one failed too.",
        "had {count} calls to {tool} fail, with few successes between",
        shows_at=16,
        high_at=24,
    ),
    "thrashing": Sign(
        "Times that this call failed with this error, while at least 3 other calls of the last 24 failed too.",
        "got the same error from the same call to {tool} {count} times amid other failures",
        shows_at=4,
        high_at=8,
    ),
    "stale_results": Sign(
        "Calls in a row whose result had been seen before, whatever the arguments. Receipts are left out.",
        "got nothing new from {count} calls in a row to {tool}",
        shows_at=14,
        high_at=23,
    ),
    "stalled_steps": Sign(
        "Steps made while `run.progress` reported nothing new. Up to 4 count between two reports.",
        "reported no progress for {count} steps",
        shows_at=8,
        high_at=16,
    ),
    "idle_replies": Sign(
        "Replies in a row that had no tool call and were blank or said before.",
        "gave {count} blank or repeated replies in a row",
        shows_at=4,
        high_at=8,
    ),
    "swelling_steps": Sign(
        "Steps in a row in which the context grew, with no tool call and no new message.",
        "grew the context {count} times in a row with no tool call and no new message",
        shows_at=8,
        high_at=12,
    ),
    "bounces": Sign(
        "Handoffs that repeated an earlier one, with no new work between them.",
        "handed the task back and forth {count} times with no new work",
        shows_at=4,
        high_at=8,
    ),
    "compactions": Sign(
        "Compactions of the context in quick succession, with no new work between them.",
        "compacted the context {count} times with no new work between",
        shows_at=3,
        high_at=6,
    ),
    "retries": Sign(
        "Model calls that failed one after another.",
        "had {count} model calls in a row fail",
        shows_at=15,
        high_at=15,
    ),
}


class Loop(Struct, array_like=True, gc=False, frozen=True):
    """The calls, or the steps, that one sign has counted."""

    sign: str
    count: int
    tools: tuple[str, ...]  # one more than TOOLS_NAMED means that there were others
    first_step: int
    last_step: int
    other_nanos: int  # what the run had spent on all else by the last step
    run_nanos: int  # and in all

    @property
    def nanos(self) -> int:
        return self.run_nanos - self.other_nanos

    @property
    def weight(self) -> tuple[int, int]:
        """Loops are compared by their cost, and where models are free by their length."""
        return self.nanos, self.count

    def with_call(self, tool: str, step: int, nanos: int, run_nanos: int) -> "Loop":
        tools = self.tools if tool in self.tools else (*self.tools, tool)[: TOOLS_NAMED + 1]
        return Loop(self.sign, self.count + 1, tools, self.first_step, step, run_nanos - self.nanos - nanos, run_nanos)
