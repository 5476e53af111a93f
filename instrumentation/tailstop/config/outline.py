"""Where each value of a YAML text stands, and the splices that add, replace or remove one and touch nothing else.

An item of a list owns the comments right above it at its own indent, and those right below it that are indented
further. Every other comment line belongs to the file and stays.
"""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, NamedTuple

from ruamel.yaml import YAML, events

_PLAIN = re.compile(r"(?!(null|true|false|yes|no|on|off|y|n)$)[a-z]([\w ./<>=()*+-]*[\w)*])?", re.IGNORECASE | re.ASCII)


class Splice(NamedTuple):
    start: int
    end: int
    text: str = ""


@dataclass
class Node:
    kind: str  # scalar, alias, list or mapping
    start: int
    end: int
    text: str = ""  # a scalar's
    flow: bool = False  # in brackets or braces
    items: list["Node"] = field(default_factory=list)  # a mapping's keys and values take turns

    @property
    def pairs(self) -> dict[str, tuple["Node", "Node"]]:
        return {key.text: (key, value) for key, value in zip(self.items[::2], self.items[1::2], strict=True)}


class Outline:
    """The text must be valid YAML and end with a line break."""

    def __init__(self, text: str) -> None:
        self.text = text
        parsed = YAML(typ="safe", pure=True).parse(text.replace("\u00a0", " "))
        first = next((event for event in parsed if isinstance(event, events.NodeEvent)), None)
        self.root = self._node(first, parsed) if first else None

    def _node(self, event: Any, rest: Iterator[Any]) -> Node:
        start, end = event.start_mark.index, event.end_mark.index
        if isinstance(event, events.AliasEvent):
            return Node("alias", start, end)
        if isinstance(event, events.ScalarEvent):
            return Node("scalar", start, start + len(self.text[start:end].rstrip()), event.value)
        kind = "list" if isinstance(event, events.SequenceStartEvent) else "mapping"
        node = Node(kind, start, end, flow=bool(event.flow_style))
        while not isinstance(event := next(rest), events.CollectionEndEvent):
            item = self._node(event, rest)
            if item.start == item.end and node.items:  # the parser puts a missing value where the next thing begins
                item.start = item.end = self.text.find(":", node.items[-1].end) + 1
            node.items.append(item)
        node.end = event.end_mark.index if node.flow else node.items[-1].end
        return node

    def spliced(self, splices: Iterable[Splice]) -> str:
        newline, parts, at = "\r\n" if "\r\n" in self.text else "\n", [], 0
        for splice in sorted(splices, key=lambda splice: splice[:2]):
            parts += [self.text[at : splice.start], splice.text.replace("\n", newline)]
            at = splice.end
        return "".join([*parts, self.text[at:]])

    def set(self, mapping: Node, name: str, value: object) -> Splice:
        if name not in mapping.pairs:
            return self.add(mapping, f"{name}: {written(value)}")
        key, old = mapping.pairs[name]
        if old.start == old.end:
            return Splice(old.start, old.end, f" {written(value)}")
        flush = not mapping.flow and self.column(old.start) <= self.column(key.start)  # as only a list may be
        return Splice(old.start, old.end, "  " * flush + written(value))

    def add(self, parent: Node, lines: str) -> Splice:
        """After the last item of a list or pair of a mapping. For a list without brackets, give the dash too."""
        if parent.flow:
            at = parent.items[-1].end if parent.items else parent.end - 1
            return Splice(at, at, ", " * bool(parent.items) + lines)
        first = parent.items[0]
        column = self.column(self._dash(first) if parent.kind == "list" else first.start)
        return self.below(parent.end, column, lines)

    def below(self, end: int, column: int, lines: str) -> Splice:
        at = self._after_comments(end, column)
        return Splice(at, at, "".join(f"{' ' * column}{line}\n" for line in lines.split("\n")))

    def remove_items(self, parent: Node, gone: Iterable[int]) -> list[Splice]:
        if parent.flow:
            return self._remove_in_brackets([Splice(item.start, item.end) for item in parent.items], {*gone})
        splices = []
        for index in gone:
            dash = self._dash(parent.items[index])
            start, column = self._line_start(dash), self.column(dash)
            while self.text.startswith(" " * column + "#", above := self._line_start(max(start - 1, 0))) and start:
                start = above
            splices.append(Splice(start, self._after_comments(parent.items[index].end, column)))
        return splices

    def remove_keys(self, mapping: Node, names: list[str]) -> list[Splice]:
        spans = [Splice(key.start, value.end) for key, value in mapping.pairs.values()]
        gone = {index for index, name in enumerate(mapping.pairs) if name in names}
        if mapping.flow:
            return self._remove_in_brackets(spans, gone)
        return [self._whole_lines(spans[index]) for index in gone]

    def as_list(self, mapping: Node) -> list[Splice]:
        """Makes a lone mapping the one item of a list."""
        if mapping.flow:
            return [Splice(mapping.start, mapping.start, "["), Splice(mapping.end, mapping.end, "]")]
        first = mapping.items[0].start
        later = [first + found.end() for found in re.finditer("\n", self.text[first : mapping.end])]
        return [Splice(first, first, "- "), *(Splice(at, at, "  ") for at in later)]

    def column(self, at: int) -> int:
        return at - self._line_start(at)

    def _remove_in_brackets(self, spans: list[Splice], gone: Collection[int]) -> list[Splice]:
        """Each takes the comma after it, but for those at the end, which take the one before."""
        last_kept = max((index for index in range(len(spans)) if index not in gone), default=len(spans))
        splices = []
        for index in gone:
            start, end, _ = spans[index]
            if index > last_kept and "#" not in self.text[spans[last_kept].end : spans[-1].end]:
                start = spans[index - 1].end
            elif comma := re.compile(r"\s*, *").match(self.text, end):
                end = comma.end()
            splices.append(Splice(start, end))
        return splices

    def _whole_lines(self, span: Splice) -> Splice:
        start = self._line_start(span.start)
        return span if self.text[start : span.start].strip() else Splice(start, self._next_line(span.end))

    def _dash(self, item: Node) -> int:
        start = self._line_start(item.start)
        while not (found := re.compile(r"[ \u00a0]*-").match(self.text, start)) and start:
            start = self._line_start(start - 1)
        return found.end() - 1 if found else item.start

    def _after_comments(self, end: int, column: int) -> int:
        at, deeper = self._next_line(end), re.compile(f" {{{column + 1},}}#")
        while deeper.match(self.text, at):
            at = self._next_line(at)
        return at

    def _line_start(self, at: int) -> int:
        return self.text.rfind("\n", 0, at) + 1

    def _next_line(self, at: int) -> int:
        return self.text.find("\n", at) + 1 or len(self.text)


def written(value: object) -> str:
    """A value on one line, which reads the same inside and outside brackets."""
    if isinstance(value, dict):
        return "{" + ", ".join(f"{written(name)}: {written(each)}" for name, each in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(written, value))}]"
    if isinstance(value, float):
        return f"{Decimal(repr(value)).normalize():f}"
    if isinstance(value, str) and _PLAIN.fullmatch(value):
        return value
    quoted = json.dumps(value, ensure_ascii=False)
    return "".join(letter if letter.isprintable() else f"\\U{ord(letter):08x}" for letter in quoted)
