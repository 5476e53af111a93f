"""Counts a tool call once, though a hook, an MCP guard and every retry of a request may each report it."""

from msgspec import Struct

from tailstop.core.events import ToolCall
from tailstop.core.fingerprints import of_arguments

TRANSCRIPT = "transcript"
REMEMBERED_KEYS = 128
REMEMBERED_CALLS = 64
_NO_ARGUMENTS = of_arguments({})


class Report(Struct, array_like=True, gc=False):
    call: ToolCall
    key: int  # the same whenever this source reports this call
    source: str  # TRANSCRIPT, or the name of the guard that the call passed through


class Counted(Struct, array_like=True, gc=False):
    """A call that was counted as it ran, which other sources may still report."""

    tool: str
    arguments: int
    sources: list[str]


class Tally(Struct, array_like=True, gc=False):
    keys: bytes = b""  # eight bytes each, so that saving them costs one copy
    awaited: list[Counted] = []

    def counts(self, report: Report) -> bool:
        """Whether this report is the first of its call."""
        key = report.key.to_bytes(8)
        if key in self.keys:
            return False
        self.keys = self.keys[-8 * REMEMBERED_KEYS :] + key
        if counted := self._earlier(report):
            counted.sources.append(report.source)
            if report.source == TRANSCRIPT:
                self.awaited.remove(counted)
            return False
        if report.source != TRANSCRIPT:
            self.awaited.append(Counted(report.call.tool, report.call.arguments, [report.source]))
            del self.awaited[:-REMEMBERED_CALLS]
        return True

    def _earlier(self, report: Report) -> Counted | None:
        """The name counts most, since a hook sees defaults and conversions that the model never wrote.

        A function may also be named otherwise than the tool that it serves, and is then known by its arguments.
        """
        call = report.call
        by_arguments = report.source == TRANSCRIPT and call.arguments not in (0, _NO_ARGUMENTS)

        def likeness(counted: Counted) -> tuple[bool, bool]:
            return same_tool(counted.tool, call.tool), counted.arguments == call.arguments

        best = max((one for one in self.awaited if report.source not in one.sources), key=likeness, default=None)
        named, equal = likeness(best) if best else (False, False)
        return best if named or (equal and by_arguments) else None


def same_tool(one: str, other: str) -> bool:
    """Clients put an MCP server's name before its tools' names, as in `mcp__files__read`."""
    short, long = sorted((one, other), key=len)
    return long == short or (long.endswith(short) and long[-len(short) - 1] in "_-./:")
