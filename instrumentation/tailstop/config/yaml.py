"""From YAML text to a Config.

A value is read as the type of its setting, not as YAML guesses it, so that `release: 1.10` stays "1.10".
"""

import difflib
import math
import re
from collections.abc import Iterable
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

import msgspec
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode, SequenceNode

from tailstop.core.budgets import Budget
from tailstop.core.config import Config

Fault = tuple[int, str]

INVALID: Any = object()
SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
CURLY_QUOTES = tuple("\u201c\u201d\u201e\u2018\u2019")
WANTED = {int: "a whole number", float: "a plain number", bool: "true or false", str: "text"}


def read_config(text: str) -> tuple[Config, list[Fault]]:
    try:
        root = YAML(typ="safe", pure=True).compose(_as_typed(text))
    except MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        problem = " ".join(filter(None, [error.context, error.problem]))
        hint = "; indent with spaces, not tabs" if "'\\t'" in problem else ""
        return Config(), [(mark.line + 1, f"not valid YAML: {problem}{hint}")]
    except (YAMLError, RecursionError) as error:
        return Config(), [(1, f"not valid YAML: {str(error).splitlines()[0]}")]
    if root is None or _is_null(root):
        return Config(), []
    reader = _ConfigReader()
    config = reader.value(root, Config, "")
    reader.check_names()
    return config, sorted(reader.faults)


def _as_typed(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\u00a0", " ")  # pasting from a web page brings no-break spaces


def _is_null(node: Node) -> bool:
    return str(node.tag).endswith(":null")


def _choices(kind: Any) -> list[Any]:
    """The bare types that a setting can take."""
    if get_origin(kind) is Annotated:
        return _choices(get_args(kind)[0])
    if get_origin(kind) in (Union, UnionType):
        return [choice for member in get_args(kind) for choice in _choices(member)]
    return [kind]


def _is_struct(kind: Any) -> bool:
    return isinstance(kind, type) and issubclass(kind, msgspec.Struct)


def _suggestion(word: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(word.lower(), known, n=1)
    return f'did you mean "{close[0]}"?' if close else f"choose from {', '.join(known)}"


class _ConfigReader:
    def __init__(self) -> None:
        self.faults: list[Fault] = []
        self.entries: dict[type, list[tuple[Node, Any]]] = {}

    def fault(self, node: Node, where: str, message: str) -> Any:
        self.faults.append((node.start_mark.line + 1, where + message))
        return INVALID

    def value(self, node: Node, kind: Any, where: str) -> Any:
        choices = _choices(kind)
        struct = next(filter(_is_struct, choices), None)
        containers = {get_origin(choice): get_args(choice) for choice in choices if get_origin(choice) in (list, dict)}
        takes_scalar = any(c is not NoneType and not _is_struct(c) and get_origin(c) not in containers for c in choices)
        if isinstance(node, ScalarNode) and takes_scalar:
            return self.scalar(node, kind, where)
        if isinstance(node, MappingNode) and struct:
            return self.struct(node, struct, where)
        if isinstance(node, MappingNode) and dict in containers:
            pairs = self.pairs(node, where).items()
            values = {key: self.value(value, containers[dict][1], f"{where}{key}: ") for key, (_, value) in pairs}
            return INVALID if INVALID in values.values() else values
        if list in containers:
            items = node.value if isinstance(node, SequenceNode) else [node]
            listed = [self.value(item, containers[list][0], where) for item in items]
            return INVALID if INVALID in listed else listed
        wanted = "a single value" if takes_scalar else "settings, written as `key: value`"
        return self.fault(node, where, f"expected {wanted}")

    def pairs(self, node: MappingNode, where: str) -> dict[str, tuple[Node, Node]]:
        seen: set[str] = set()
        for key, _ in node.value:
            if str(key.value) in seen and not getattr(node, "merge", None):
                self.fault(key, where, f'"{key.value}" is given twice')
            seen.add(str(key.value))
        if "<<" in seen:
            try:
                YAML(typ="safe", pure=True).constructor.flatten_mapping(node)
            except (YAMLError, RecursionError):
                self.fault(node, where, '"<<" needs an alias of other settings')
        return {str(key.value): (key, value) for key, value in node.value}

    def struct(self, node: MappingNode, kind: Any, where: str) -> Any:
        fields = {field.encode_name: field for field in msgspec.structs.fields(kind)}
        pairs = self.pairs(node, where)
        if "name" in pairs and "name" in fields:
            where = f'{kind.__name__.lower()} "{pairs["name"][1].value}": '
        values = {}
        for key, (key_node, value) in pairs.items():
            if key not in fields:
                self.fault(key_node, where, f'unknown key "{key}"; {_suggestion(key, fields)}')
            elif not _is_null(value):
                values[fields[key].name] = self.value(value, fields[key].type, f"{where}{key}: ")
            elif not value.value and any(choice in WANTED for choice in _choices(fields[key].type)):
                values[fields[key].name] = self.fault(key_node, where, f"{key} has no value")
        for key, field in fields.items():
            if field.required and field.name not in values:
                values[field.name] = self.fault(node, where, f'"{key}" is missing')
        if kind is Budget and "every" in values and "per" not in values:  # the default would give each run the sum
            values["per"] = self.fault(node, where, "`every` needs `per`: write `per: all` for all runs together")
        if any(value is INVALID for value in values.values()):
            return INVALID
        try:
            entry = kind(**values)
        except ValueError as error:
            blamed = next((pairs[word][0] for word in re.findall(r"\w+", str(error))[:1] if word in pairs), node)
            return self.fault(blamed, where, str(error))
        self.entries.setdefault(kind, []).append((node, entry))
        return entry

    def scalar(self, node: ScalarNode, kind: Any, where: str) -> Any:
        text: Any = node.value
        choices = _choices(kind)
        words = [word for choice in choices if get_origin(choice) is Literal for word in get_args(choice)]
        if not node.style and text.startswith(CURLY_QUOTES):
            return self.fault(node, where, f'{text} has curly quotes; use straight ones (")')
        if bool in choices:
            text = SWITCHES.get(text.lower(), text)
        elif words and text.lower() in words:
            text = text.lower()
        elif str not in choices and re.fullmatch(r"[\d_]*\.?\d+", text):
            text = float(text.replace("_", "")) if "." in text else int(text.replace("_", "")[:40])
        try:
            value = msgspec.convert(text, kind, strict=False)
        except msgspec.ValidationError as error:
            wanted = next((WANTED[choice] for choice in choices if choice in WANTED), "")
            bound = "".join(re.findall(r" [<>]=? \S+$", str(error)))
            advice = _suggestion(node.value, words) if words else f"expected {wanted}{bound}" if wanted else error
            return self.fault(node, where, f'"{node.value}" will not do; {advice}')
        if isinstance(value, float) and not math.isfinite(value):
            return self.fault(node, where, f'"{node.value}" will not do; expected {WANTED[float]}')
        return value

    def check_names(self) -> None:
        """Faults that only show between entries."""
        named = {kind.__name__.lower(): found for kind, found in self.entries.items() if hasattr(kind, "name")}
        for noun, entries in named.items():
            seen = set()
            for node, entry in entries:
                if entry.name in seen:
                    self.fault(node, f'{noun} "{entry.name}": ', f"another {noun} has this name")
                seen.add(entry.name)
        webhooks = [entry.name for _, entry in named.get("webhook", [])]
        for noun, entries in named.items():
            for node, entry in entries:
                for name in getattr(entry, "notify", None) or []:
                    if name not in webhooks and not any(f'webhook "{name}"' in fault for _, fault in self.faults):
                        self.fault(node, f'{noun} "{entry.name}": ', f'notify: there is no webhook "{name}"')
