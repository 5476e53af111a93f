"""What a session log is read into, whichever CLI wrote it.

A CLI's `LogReader` is shown the lines in order, and tells a `Thread` for each agent what happened. The thread pairs
tool calls with their results, works out when each model call began, and adds the finished ones to `LogReader.calls`.
Only the calls that are still open stay in memory.
"""

from abc import ABC, abstractmethod
from datetime import UTC, datetime
from pathlib import Path, PureWindowsPath
from typing import Any

from msgspec import Struct

Line = dict[str, Any]


class Speaker(Struct, frozen=True, kw_only=True):
    """The agent that made a call, and where."""

    session: str
    task: str  # the service's name in the CLI's telemetry
    project: str = ""
    agent: str = ""
    worker: str = ""  # empty for the main agent
    depth: int = 0


class Reply(Struct, kw_only=True):
    """One model call."""

    key: str  # the same in every copy of it, also in a session that was forked from this one
    speaker: Speaker
    start_ns: int
    end_ns: int
    prompt: str | None  # the message that it is the first to answer
    response_id: str = ""
    model: str = ""
    usage: Any = None  # in the provider's own shape
    text: str = ""
    tools_asked: int = 0
    compaction: bool = False


class ToolUse(Struct, kw_only=True):
    key: str
    speaker: Speaker
    start_ns: int
    end_ns: int
    call_id: str
    tool: str
    arguments: Any
    result: Any = None  # text, unless it holds an image or the like
    failed: bool = False


Call = Reply | ToolUse


class Thread:
    """One agent's conversation."""

    def __init__(self, calls: list[Call]) -> None:
        self.reply: Reply | None = None  # the latest, which later lines may still add to
        self._calls = calls
        self._open_tools: dict[str, ToolUse] = {}
        self._prompt: str | None = None
        self._ready_ns = 0  # when the model could be called again

    def prompt(self, text: str, at_ns: int) -> None:
        """Tool calls that are still open were interrupted, and have no result."""
        self._calls += self._open_tools.values()
        self._open_tools.clear()
        self._prompt, self._ready_ns = text, at_ns

    def wait_until(self, at_ns: int) -> None:
        self._ready_ns = max(self._ready_ns, at_ns)

    def begin_reply(self, key: str, speaker: Speaker, at_ns: int) -> Reply:
        """A log has no time for the request, so the call is taken to begin when its input was there."""
        self.end_reply()
        start_ns = min(self._ready_ns or at_ns, at_ns)
        self.reply = Reply(key=key, speaker=speaker, start_ns=start_ns, end_ns=at_ns, prompt=self._prompt)
        self._prompt = None
        return self.reply

    def end_reply(self) -> None:
        if reply := self.reply:
            self.wait_until(reply.end_ns)
            if reply.usage:
                self._calls.append(reply)
        self.reply = None

    def ask(self, reply: Reply, *, key: str, call_id: str, tool: str, arguments: Any, at_ns: int) -> None:
        reply.tools_asked += 1
        self._open_tools[call_id] = ToolUse(
            key=key,
            speaker=reply.speaker,
            start_ns=at_ns,
            end_ns=at_ns,
            call_id=call_id,
            tool=tool,
            arguments=arguments,
        )

    def answer(self, call_id: str, result: Any, at_ns: int, *, failed: bool = False) -> None:
        self.wait_until(at_ns)
        if use := self._open_tools.pop(call_id, None):
            use.result, use.failed, use.end_ns = result, failed, max(at_ns, use.start_ns)
            self._calls.append(use)


class LogReader(ABC):
    def __init__(self, path: Path) -> None:
        self.path = path
        self.calls: list[Call] = []  # the caller takes them out

    @abstractmethod
    def take(self, line: Line) -> None:
        """Ignores an unknown kind of line. A known kind with a wrong shape raises one of `FAULTS`."""

    @abstractmethod
    def finish(self) -> None:
        """A tool call that has no result yet is left for a later reading of the log."""


FAULTS = (KeyError, IndexError, TypeError, AttributeError, ValueError, OverflowError)


def time_of(text: str) -> int:
    """An ISO time as Unix nanoseconds."""
    moment = datetime.fromisoformat(text)
    seconds = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    if not 0 < seconds < 1 << 32:
        raise ValueError(f"{text} is no time of a session")
    return round(seconds * 1e6) * 1000


def project_of(folder: str) -> str:
    """The last part of a path from any system."""
    return PureWindowsPath(folder).name


def text_of(content: Any) -> str:
    """The text of a message's blocks."""
    if isinstance(content, list):
        return "\n".join(filter(None, map(text_of, content)))
    text = content.get("text") if isinstance(content, dict) else content
    return text if isinstance(text, str) else ""


def result_of(content: Any) -> Any:
    """A tool's result as text, unless that would leave out a block."""
    is_text = isinstance(content, list) and all(isinstance(block, dict) and "text" in block for block in content)
    return text_of(content) if is_text else content
