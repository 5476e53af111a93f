"""The signs that a run goes round in circles: what each one counts, and how it is put into words."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_NAME = 80  # characters of a tool's or a state's name that are kept

Signs = dict[str, int]  # the loop facts that the latest event raised; all others are 0


class LoopSettings(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    exempt_tools: list[str] = []  # names or patterns
    wait_seconds: Annotated[float, Meta(gt=0, le=1e9)] = 30


class Sign(Struct, frozen=True):
    meaning: str
    phrase: str  # follows "The run" or "You"
    nudge_at: int
    kill_at: int


SIGNS = {
    "repeats": Sign(
        "Times that this call got this result, or failed, in the last 24 calls with no change between.",
        "called {tool} with the same arguments and result {count} times",
        nudge_at=3,
        kill_at=5,
    ),
    "stuck_checks": Sign(
        "Times that this call got this result across changes, like a test that says the same after each edit.",
        "got the same result from the same call to {tool} {count} times across changes",
        nudge_at=6,
        kill_at=9,
    ),
    "same_errors": Sign(
        "Times that this error came back in the last 12 calls, whatever the arguments.",
        "got the same error from {tool} {count} times",
        nudge_at=4,
        kill_at=7,
    ),
    "stale_calls": Sign(
        "Calls in a row that repeated an earlier call and its result, or an earlier error.",
        "made {count} calls in a row to {tool} that only repeated earlier calls or errors",
        nudge_at=4,
        kill_at=7,
    ),
    "errors_in_8": Sign(
        "Failed calls among the last 8, when this one failed too.",
        "had {count} of 8 tool calls fail (the latest to {tool})",
        nudge_at=5,
        kill_at=7,
    ),
    "errors_in_24": Sign(
        "Failed calls among the last 24, when this one failed too.",
        "had {count} of 24 tool calls fail (the latest to {tool})",
        nudge_at=13,  # edit and test cycles fail half of their calls; above that, errors_in_8 has nudged already
        kill_at=13,
    ),
    "thrashing": Sign(
        "Times that this call failed with this error, while at least 3 other calls of the last 24 failed too.",
        "got the same error from the same call to {tool} {count} times amid other failures",
        nudge_at=2,
        kill_at=3,
    ),
    "stale_results": Sign(
        "Calls in a row whose result had been seen before, whatever the arguments. Receipts are left out.",
        "got nothing new from {count} calls in a row to {tool}",
        nudge_at=10,
        kill_at=16,
    ),
    "stalled_steps": Sign(
        "Steps made while `run.progress` reported nothing new. Up to 4 count between two reports.",
        "reported no progress for {count} steps",
        nudge_at=8,
        kill_at=16,
    ),
    "idle_replies": Sign(
        "Replies in a row that had no tool call and were blank or said before.",
        "gave {count} blank or repeated replies in a row",
        nudge_at=4,
        kill_at=8,
    ),
    "swelling_steps": Sign(
        "Steps in a row in which the context grew, with no tool call and no new message.",
        "grew the context {count} times in a row with no tool call and no new message",
        nudge_at=8,
        kill_at=12,
    ),
    "bounces": Sign(
        "Handoffs that repeated an earlier one, with no new work between them.",
        "handed the task back and forth {count} times with no new work",
        nudge_at=4,
        kill_at=8,
    ),
    "compactions": Sign(
        "Compactions of the context in quick succession, with no new work between them.",
        "compacted the context {count} times with no new work between",
        nudge_at=3,
        kill_at=6,
    ),
    "retries": Sign(
        "Model calls that failed one after another.",
        "had {count} model calls in a row fail",
        nudge_at=15,
        kill_at=15,
    ),
}


class Loop(Struct, array_like=True, gc=False):
    """A stretch of a run in which a sign stood high."""

    sign: str
    count: int
    tools: tuple[str, ...]
    first_step: int
    last_step: int
    nanos_before: int  # what the run had cost before the first step
    nanos_after: int
    outgrown: bool = False  # it has gone on for longer than the count reaches back

    @property
    def severity(self) -> float:
        return self.count / SIGNS[self.sign].kill_at
