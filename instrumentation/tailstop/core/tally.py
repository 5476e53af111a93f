"""Counts a tool call once, though a hook, an MCP guard and every retry of a request may each report it."""

from msgspec import Struct

from tailstop.core.events import ToolCall

TRANSCRIPT = "transcript"
REMEMBERED_KEYS = 128
REMEMBERED_CALLS = 64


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
        """Equal arguments only break ties, since a hook sees defaults and conversions that the model never wrote."""
        alike = [
            counted
            for counted in self.awaited
            if report.source not in counted.sources and same_tool(counted.tool, report.call.tool)
        ]
        return max(alike, key=lambda counted: counted.arguments == report.call.arguments, default=None)


def same_tool(one: str, other: str) -> bool:
    """Clients put an MCP server's name before its tools' names, as in `mcp__files__read`."""
    short, long = sorted((one, other), key=len)
    return long == short or (long.endswith(short) and long[-len(short) - 1] in "_-./:")
