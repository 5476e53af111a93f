"""Connects a coding CLI to a collector by editing its settings, and takes that back.

A record beside the settings keeps each file as it was and as it was left. A file that nobody has touched since goes
back to its old bytes. In any other, only the values that are still ours go back.
"""

import re
import shlex
import sys
from pathlib import Path
from typing import Any

import msgspec

from tailstop.coding_clis.types import CodingCli, Connection
from tailstop.errors import TailstopError
from tailstop_cli.settings_files import Keys, SettingsFile, write_whole

RECORD = "tailstop-connect.json"
TOKEN_FILE = "tailstop-token"
_OUR_COMMAND = re.compile(r"""(?:^|[/\s'"])tailstop(?:_cli)?['"]? hook(?:\s|$)""")
_LISTS = ("OTEL_RESOURCE_ATTRIBUTES",)  # settings that hold several things, parted by commas


class Edit(msgspec.Struct):
    before: str | None  # None when there was no such file
    after: str
    values: list[tuple[Keys, Any]]  # those that were set, but for the hooks


def planned(cli: CodingCli, to: Connection, files: dict[str, SettingsFile]) -> list[str]:
    """Puts our settings into the files' text, and names the values of the user's that they replace."""
    telemetry, replaced = files[cli.telemetry_file], []
    for keys, value in cli.telemetry_settings(to).items():
        if (old := telemetry.get(keys)) and keys[-1] in _LISTS:
            value = f"{old},{value}"
        elif old not in (None, value):
            replaced.append(".".join(keys))
        telemetry.set(keys, value)
    hooks = files[cli.hooks.file]
    ours = {"hooks": [{"type": "command", "command": _command(cli, to), "timeout": cli.hooks.timeout}]}
    for event in cli.hooks.events:
        hooks.set(("hooks", event), [*_others(hooks, event), ours])
    return replaced


def file_names(cli: CodingCli) -> list[str]:
    return list(dict.fromkeys([cli.telemetry_file, cli.hooks.file]))


def connect(cli: CodingCli, to: Connection) -> list[str]:
    """Connecting again replaces the earlier connection. Gives the names of the user's values that were replaced."""
    folder = cli.settings_path()
    before = _unconnected(cli)
    files = {name: SettingsFile(folder / name, text or "") for name, text in before.items()}
    replaced = planned(cli, to, files)
    values = {cli.telemetry_file: [(keys, files[cli.telemetry_file].get(keys)) for keys in cli.telemetry_settings(to)]}
    record = {name: Edit(before[name], file.text, values.get(name, [])) for name, file in files.items()}
    write_whole(folder / RECORD, msgspec.json.encode(record).decode(), private=True)
    if to.token:
        write_whole(folder / TOKEN_FILE, to.token, private=True)
    else:
        (folder / TOKEN_FILE).unlink(missing_ok=True)
    for file in files.values():
        write_whole(file.path, file.text, private=bool(to.token) and to.token in file.text)
    return replaced


def disconnect(cli: CodingCli) -> bool:
    """False if there was nothing to take back."""
    folder, changed = cli.settings_path(), False
    for name, text in _unconnected(cli).items():
        path = folder / name
        if path.exists() and text != SettingsFile(path).text:
            changed = True
            if text is None:
                path.resolve().unlink()
            else:
                write_whole(path, text, private=False)
    for name in (TOKEN_FILE, RECORD):
        (folder / name).unlink(missing_ok=True)
    return changed


def installed_hook(cli: CodingCli) -> list[str] | None:
    """The words of our hook's command. They are empty if the CLI was connected and an event has lost its hook."""
    if not (cli.settings_path() / RECORD).exists():
        return None
    file, commands = SettingsFile(cli.settings_path() / cli.hooks.file), []
    for event in cli.hooks.events:
        others = _others(file, event)
        groups = [group for group in file.get(("hooks", event)) or [] if group not in others]
        commands.append(next((hook["command"] for group in groups for hook in group["hooks"] if _is_ours(hook)), ""))
    return shlex.split(commands[0]) if all(commands) else []


def _unconnected(cli: CodingCli) -> dict[str, str | None]:
    """Each file's text without our settings, or None where there should be no file."""
    folder, texts = cli.settings_path(), dict[str, str | None]()
    record = _read_record(folder / RECORD)
    for name in file_names(cli):
        file, edit = SettingsFile(folder / name), record.get(name)
        if edit and edit.after == file.text:
            texts[name] = edit.before
            continue
        old = SettingsFile(file.path, (edit.before or "") if edit else file.text)
        for keys, value in edit.values if edit else ():
            if file.get(keys) == value:
                _put_back(file, old, keys, old.get(keys))
        for event in cli.hooks.events if name == cli.hooks.file else ():
            if (others := _others(file, event)) != (file.get(("hooks", event)) or []):
                _put_back(file, old, ("hooks", event), others or None)
        texts[name] = file.text if file.path.exists() else None
    return texts


def _put_back(file: SettingsFile, old: SettingsFile, keys: Keys, value: Any) -> None:
    file.set(keys, value)
    if file.get(keys[:-1]) == {} and old.get(keys[:-1]) is None:
        file.set(keys[:-1], None)


def _read_record(path: Path) -> dict[str, Edit]:
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Edit]) if path.exists() else {}
    except msgspec.DecodeError as error:
        raise TailstopError(f"{path} is damaged ({error}); delete it, and check the telemetry settings") from error


def _others(file: SettingsFile, event: str) -> list[Any]:
    """The event's groups of hooks, without ours."""
    groups = file.get(("hooks", event)) or []
    if not isinstance(groups, list):
        raise TailstopError(f'{file.path}: "hooks.{event}" must be a list')
    others = []
    for group in groups:
        hooks = group.get("hooks") if isinstance(group, dict) else None
        if not isinstance(hooks, list) or not any(map(_is_ours, hooks)):
            others.append(group)
        elif kept := [hook for hook in hooks if not _is_ours(hook)]:
            others.append(group | {"hooks": kept})
    return others


def _is_ours(hook: Any) -> bool:
    return isinstance(hook, dict) and bool(_OUR_COMMAND.search(str(hook.get("command"))))


def _command(cli: CodingCli, to: Connection) -> str:
    """With its whole path, since the CLI may be started where `tailstop` is not on the PATH."""
    script = Path(sys.executable).with_name("tailstop")
    program = [str(script)] if script.exists() else [sys.executable, "-P", "-m", "tailstop_cli"]
    token = ["--token-file", str(cli.settings_path().absolute() / TOKEN_FILE)] if to.token else []
    return shlex.join([*program, "hook", cli.name, "--url", to.url, *token])
