"""What a coding CLI's file declares."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal

from msgspec import Struct

from tailstop.coding_clis.session_log import Line, LogReader

Attributes = dict[str, Any]
Role = Literal["step", "tool", "agent", "other"]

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
