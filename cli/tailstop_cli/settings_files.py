"""Changes single values in another program's JSON or TOML settings, and leaves the rest of the text as it is."""

import json
import os
import re
import tempfile
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

import tomlkit

from tailstop.errors import TailstopError

Keys = tuple[str, ...]

_BOM = "\ufeff"
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|//[^\r\n]*|/\*.*?\*/', re.DOTALL)
_SPACE = re.compile(r"[\s,:]*")
_decode_at = json.JSONDecoder().raw_decode


class SettingsFile:
    def __init__(self, path: Path, text: str | None = None) -> None:
        """Reads the file, unless `text` is given. One that is missing is empty."""
        self.path, self._is_toml = path, path.suffix == ".toml"
        try:
            self.text = text if text is not None else path.read_bytes().decode() if path.exists() else ""
            self.values()
        except ValueError as error:
            raise TailstopError(f"{path} cannot be read, so nothing was changed: {error}") from error

    def values(self) -> dict[str, Any]:
        text = self.text.removeprefix(_BOM)
        values = tomllib.loads(text) if self._is_toml else json.loads(_without_comments(text).rstrip() or "{}")
        if not isinstance(values, dict):
            raise ValueError("it is not a JSON object")
        return values

    def get(self, keys: Keys) -> Any:
        value: Any = self.values()
        for depth, key in enumerate(keys):
            if not isinstance(value, dict):
                raise TailstopError(f'{self.path}: "{".".join(keys[:depth])}" must hold settings by name')
            if (value := value.get(key)) is None:
                break
        return value

    def set(self, keys: Keys, value: Any) -> None:
        """None removes the key."""
        if self.get(keys) == value:
            return
        bom, crlf = _BOM * self.text.startswith(_BOM), "\r\n" in self.text
        text = self.text.removeprefix(_BOM).replace("\r\n", "\n")
        text = _set_in_toml(text, keys, value) if self._is_toml else _set_in_json(text, keys, value)
        self.text = bom + (text.replace("\n", "\r\n") if crlf else text)
        try:
            worked = self.get(keys) == value
        except ValueError:
            worked = False
        if not worked:
            raise TailstopError(f'{self.path}: "{".".join(keys)}" could not be changed safely; edit it by hand')


def write_whole(path: Path, text: str, *, private: bool) -> None:
    """All at once, and through a link. A file keeps its permissions, unless it must become private."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=f".{path.name}.")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(text.encode())
            file.flush()
            os.fsync(descriptor)
        if path.exists() and not private:
            Path(draft).chmod(path.stat().st_mode)
        Path(draft).replace(path)
    finally:
        Path(draft).unlink(missing_ok=True)


def _set_in_toml(text: str, keys: Keys, value: Any) -> str:
    document = tomlkit.parse(text)
    table: Any = document
    for key in keys[:-1]:
        if key not in table:
            table[key] = tomlkit.table()
        table = table[key]
    table.pop(keys[-1], None)
    if value is not None:
        table[keys[-1]] = _inline(value)
    return tomlkit.dumps(document)


def _inline(value: Any) -> Any:
    """A table with a heading of its own would capture the keys that follow it."""
    if not isinstance(value, dict):
        return value
    table = tomlkit.inline_table()
    table.update({key: _inline(inner) for key, inner in value.items()})
    return table


class _Member(NamedTuple):
    key: str
    start: int
    value_start: int
    end: int


def _without_comments(text: str) -> str:
    """Spaces take their place, so that positions stay the same. Gemini CLI allows comments."""
    return _STRING_OR_COMMENT.sub(lambda found: found[0] if found[0][0] == '"' else re.sub(".", " ", found[0]), text)


def _skip(bare: str, at: int) -> int:
    space = _SPACE.match(bare, at)
    return space.end() if space else at


def _members(bare: str, brace: int) -> tuple[list[_Member], int]:
    """Of the object that opens at `brace`, and where it closes."""
    members, at = [], _skip(bare, brace + 1)
    while bare[at] != "}":
        key, key_end = _decode_at(bare, at)
        value_start = _skip(bare, key_end)
        members.append(_Member(key, at, value_start, _decode_at(bare, value_start)[1]))
        at = _skip(bare, members[-1].end)
    return members, at


def _set_in_json(text: str, keys: Keys, value: Any) -> str:
    text += "" if _without_comments(text).strip() else "\n{}\n" if text.strip() else "{}\n"
    bare = _without_comments(text)
    brace, step = bare.index("{"), next(iter(re.findall(r'^([ \t]+)"', bare, re.MULTILINE)), "  ")
    for depth, key in enumerate(keys, 1):
        members, close = _members(bare, brace)
        member = next((member for member in reversed(members) if member.key == key), None)
        if member is None or depth == len(keys) or bare[member.value_start] != "{":
            break
        brace = member.value_start
    if member and value is None:
        if comma := re.compile(r"\s*,").match(bare, member.end):
            return text[: member.start].rstrip(" \t") + text[comma.end() :].removeprefix("\n")
        before = text[: member.start]
        if len(members) > 1:
            last_comma = bare.rindex(",", 0, member.start)
            before = before[:last_comma] + before[last_comma + 1 :]
        return before.rstrip(" \t") + text[member.end :].removeprefix("\n")
    for inner in reversed(keys[depth:]):
        value = {inner: value}
    shown = json.dumps(value, indent=step, ensure_ascii=False).replace("\n", "\n" + step * depth)
    if member:
        return text[: member.value_start] + shown + text[member.end :]
    before = text[:close] if not members else f"{text[: members[-1].end]},{text[members[-1].end : close]}"
    return f"{before.rstrip()}\n{step * depth}{json.dumps(key)}: {shown}\n{step * (depth - 1)}{text[close:]}"
