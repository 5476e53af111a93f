"""Adding, changing and removing named entries of `tailstop.yaml`, in their own lines only.

Only the settings whose value differs are written. The new text is then read back, and refused unless it says exactly
what was asked for. That is what stops an edit from reaching another entry through an anchor.
"""

from typing import Any

import msgspec
from msgspec import structs
from ruamel.yaml.error import YAMLError

from tailstop.config.outline import Node, Outline, Splice, written
from tailstop.config.yaml import read_config
from tailstop.core.budgets import Budget
from tailstop.core.config import Config
from tailstop.core.rules import Rule
from tailstop.core.webhooks import Webhook
from tailstop.errors import TailstopError

Entry = Rule | Budget | Webhook
SHAPES: dict[str, type[Entry]] = {"rules": Rule, "budgets": Budget, "webhooks": Webhook}
BYTE_ORDER_MARK = "\ufeff"


def edited(text: str, config: Config, section: str, entries: list[object], remove: list[str]) -> str:
    """`config` is what `text` says. To remove one entry and add one is to rename it, in its place."""
    before: list[Entry] = getattr(config, section)
    new = {entry.name: entry for entry in (_checked(given, section) for given in entries)}
    gone = [index for index, old in enumerate(before) if old.name in remove and old.name not in new]
    changed = {index: new.pop(old.name) for index, old in enumerate(before) if old.name in new}
    if len(gone) == len(new) == 1:
        changed[gone.pop()] = new.popitem()[1]
    after = [changed.get(index, old) for index, old in enumerate(before) if index not in gone] + [*new.values()]
    wanted = structs.replace(config, **{section: after})
    if wanted == config:
        return text
    _check_notified(wanted, config)

    mark = BYTE_ORDER_MARK * text.startswith(BYTE_ORDER_MARK)
    draft = _Draft(text.removeprefix(mark), section)
    draft.change({index: _differences(before[index], entry) for index, entry in changed.items()})
    draft.add([*new.values()])
    draft.remove(gone)
    result = mark + draft.outline.text
    if read_config(result) != (wanted, []):
        raise _not_alone()
    return result


def _checked(entry: object, section: str) -> Entry:
    try:
        return msgspec.convert(msgspec.to_builtins(entry), SHAPES[section])
    except msgspec.ValidationError as error:
        raise TailstopError(f"an entry for {section} is not valid: {error}") from None


def _check_notified(wanted: Config, config: Config) -> None:
    gone = {webhook.name for webhook in config.webhooks} - {webhook.name for webhook in wanted.webhooks}
    notifying: list[Rule | Budget] = [*wanted.rules, *wanted.budgets]
    for entry in notifying:
        for name in gone.intersection(entry.notify or []):
            raise TailstopError(
                f'the {type(entry).__name__.lower()} "{entry.name}" notifies the webhook "{name}"; take it out of that'
                " `notify` first, or change both at once in the file's text"
            )


def _not_alone() -> TailstopError:
    return TailstopError(
        "this cannot be changed without changing other entries, as when they share settings through an anchor"
        " (`&name`), so nothing was saved; edit the file's text instead"
    )


def _settings(entry: Entry) -> dict[str, Any]:
    """Those that must be written: the ones that differ from their defaults, and `per` beside `every`."""
    settings: dict[str, Any] = msgspec.to_builtins(entry)
    for field in msgspec.structs.fields(entry):
        if getattr(entry, field.name) == field.default:  # msgspec leaves out only the very same object
            settings.pop(field.encode_name, None)
    if isinstance(entry, Budget) and entry.every:
        settings["per"] = entry.per
    return settings


def _differences(old: Entry, new: Entry) -> dict[str, tuple[object, bool]]:
    """By setting, its new value and whether it must be written."""
    was, needed = _settings(old), _settings(new)
    return {
        name: (value, name in needed)
        for name, value in structs.asdict(new).items()
        if value != getattr(old, name) or (name in needed and name not in was)
    }


class _Draft:
    """Each step reads the text anew, so that no two splices overlap."""

    def __init__(self, text: str, section: str) -> None:
        self.section = section
        if text and not text.endswith("\n"):
            text += "\r\n" if "\r\n" in text else "\n"
        self.outline = Outline(text)

    def change(self, changes: dict[int, dict[str, tuple[object, bool]]]) -> None:
        splices, dropped = [], {}
        for index, settings in changes.items():
            entry = self._entries()[index]
            if settings and entry.kind != "mapping":
                raise _not_alone()
            inherits = "<<" in entry.pairs  # then a default must be spelled out, or the inherited value would show
            dropped[index] = [name for name, (_, needed) in settings.items() if not needed and not inherits]
            kept = {name: value for name, (value, _) in settings.items() if name not in dropped[index]}
            splices += [self.outline.set(entry, name, value) for name, value in kept.items()]
        self._apply(splices)
        removals = [self.outline.remove_keys(self._entries()[index], names) for index, names in dropped.items()]
        self._apply([splice for removal in removals for splice in removal])

    def add(self, entries: list[Entry]) -> None:
        if not entries:
            return
        settings = [_settings(entry) for entry in entries]
        lines = "\n".join(
            "- " + "\n  ".join(f"{name}: {written(value)}" for name, value in each.items()) for each in settings
        )
        self._apply(self._new_section())
        listed, outline, root = self._list(), self.outline, self._root()
        if listed.items or (listed.flow and root.flow):
            self._apply([outline.add(listed, written(settings)[1:-1] if listed.flow else lines)])
        elif root.flow:
            self._apply([outline.set(root, self.section, settings)])
        else:  # the section is empty, `null` or `[]`
            key = root.pairs[self.section][0]
            blank = Splice(len(outline.text[: listed.start].rstrip(" ")), listed.end)
            self._apply([blank, outline.below(listed.end, outline.column(key.start) + 2, lines)])

    def remove(self, indexes: list[int]) -> None:
        if indexes:
            listed = self._list()
            self._apply(self.outline.remove_items(listed, indexes))

    def _new_section(self) -> list[Splice]:
        root, end = self.outline.root, len(self.outline.text)
        if root is None or root.kind != "mapping":
            return [*([Splice(root.start, root.end)] if root else []), Splice(end, end, f"{self.section}:\n")]
        if self.section in root.pairs:
            return []
        return [self.outline.add(root, f"{self.section}:" + " []" * root.flow)]

    def _root(self) -> Node:
        root = self.outline.root
        if not root or self.section not in root.pairs or root.pairs[self.section][1].kind == "alias":
            raise _not_alone()
        return root

    def _entries(self) -> list[Node]:
        listed = self._root().pairs[self.section][1]
        return [listed] if listed.kind == "mapping" else listed.items

    def _list(self) -> Node:
        if (listed := self._root().pairs[self.section][1]).kind == "mapping":
            self._apply(self.outline.as_list(listed))
        return self._root().pairs[self.section][1]

    def _apply(self, splices: list[Splice]) -> None:
        if splices:
            try:
                self.outline = Outline(self.outline.spliced(splices))
            except YAMLError:
                raise _not_alone() from None
