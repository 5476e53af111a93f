"""What a coding CLI's file declares."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tailstop.coding_clis.session_log import Line, LogReader
from tailstop.core.values import name_of

Attributes = dict[str, Any]
Role = Literal["step", "tool", "agent", "other"]
Moment = Literal["prompt", "before", "after"]  # the last two are of a tool call
Settings = dict[tuple[str, ...], Any]  # each value by the keys that lead to it

# Attributes that `Telemetry.restate` may add, beside those of the GenAI conventions.
SUBAGENT = "tailstop.cli.subagent"  # the id of the subagent that made the call
SPAWNED = "tailstop.cli.spawned"  # a subagent that this tool call started, and that has a session id of its own


class Telemetry(Struct, frozen=True, kw_only=True):
    """One kind of a CLI's log events or spans. Each function is given one's name and attributes."""

    name: str
    speaks: Callable[[str, Attributes], bool]  # may look only at `name_prefix`, the operation and which keys there are
    name_prefix: str = ""
    role: Callable[[str, Attributes], Role | None]
    restate: Callable[[str, Attributes], Attributes]  # attributes to read as if it had them
    keys: Mapping[str, tuple[str, ...]]  # the attributes that hold each thing, by the collector's names for those
    partial_usage: bool = False  # its counts are known to fall short


class HookEvent(Struct, frozen=True, kw_only=True):
    """What a CLI has told its hook."""

    moment: Moment
    session: str
    worker: str = ""  # empty for the main agent
    tool: str = ""
    call_id: str = ""
    arguments: Any = None
    result: Any = None
    failed: bool = False


class Connection(Struct, frozen=True, kw_only=True):
    """How a CLI is to reach a collector."""

    url: str
    token: str
    subscription: bool = False


def stop_turn(event: str, message: str) -> Line:
    return {"continue": False, "stopReason": message}


def deny_tool(event: str, reason: str) -> Line:
    denial = {"hookEventName": event, "permissionDecision": "deny", "permissionDecisionReason": reason}
    return {"hookSpecificOutput": denial}


class Hooks(Struct, frozen=True, kw_only=True):
    """A CLI's hooks. All three list them alike in a JSON file, and give a hook one JSON object on standard input."""

    file: str  # in the settings folder
    events: Mapping[str, Moment]  # by the CLI's names
    mark: str = ""  # a field that only this CLI's events have
    timeout: int  # in the CLI's unit
    outcome: Callable[[Line], tuple[Any, bool]]  # a finished tool call's result, and whether it failed
    stop: Callable[[str, str], Line] = stop_turn  # the answer that refuses, given the event's name and the message


class CodingCli(Struct, frozen=True, kw_only=True):
    name: str  # its command
    title: str
    telemetry: tuple[Telemetry, ...]
    session_headers: tuple[str, ...] = ()  # of its model calls
    # From a model call's headers and its session: the subagent's id and depth, or None for the main agent.
    subagent_in: Callable[[Mapping[str, str], str], tuple[str, int] | None] = lambda headers, session: None
    settings_folder: str  # inside the user's home
    folder_variable: str  # names another place for it
    variable_names_home: bool = False  # the variable stands for the user's home, not for the folder itself
    logs_folder: str  # inside the settings folder
    logs_pattern: str  # inside that
    wrote: Callable[[Line], bool]  # whether a line shows that a file is one of its session logs
    reader: Callable[[Path], LogReader]
    task: str  # the usual name of its service
    sent: Callable[[Mapping[str, str]], bool]  # whether a model call with these headers is from a person's session
    on_subscription: Callable[[Mapping[str, str]], bool] = lambda headers: False
    is_prompt: Callable[[str], bool]  # whether a person wrote some of this user message
    hooks: Hooks
    telemetry_file: str  # in the settings folder
    telemetry_settings: Callable[[Connection], Settings]
    left_to_do: Callable[[Connection], str] = lambda connection: ""  # what no settings file can do for the user

    def hook_event(self, line: Line) -> HookEvent | None:
        """None for an event that says nothing to Tailstop."""
        moment = self.hooks.events.get(name_of(line.get("hook_event_name")))
        worker, prompt = name_of(line.get("agent_id")), line.get("prompt")
        if not moment or not (session := name_of(line.get("session_id"))):
            return None
        if moment == "prompt" and (worker or not self.is_prompt(prompt if isinstance(prompt, str) else "")):
            return None
        result, failed = self.hooks.outcome(line) if moment == "after" else (None, False)
        return HookEvent(
            moment=moment,
            session=session,
            worker=worker,
            tool=name_of(line.get("tool_name")),
            call_id=name_of(line.get("tool_use_id")),
            arguments=line.get("tool_input"),
            result=result,
            failed=failed,
        )

    def settings_path(self) -> Path:
        if not (moved := os.environ.get(self.folder_variable)):
            return Path.home() / self.settings_folder
        return Path(moved, self.settings_folder if self.variable_names_home else "")

    def logs_path(self) -> Path | None:
        """The folder of this user's session logs, if there are any. No file is opened."""
        try:
            folder = self.settings_path() / self.logs_folder
            return folder if any(folder.glob(self.logs_pattern)) else None
        except (OSError, RuntimeError):  # the second is for a user who has no home
            return None
