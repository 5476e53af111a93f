"""Opening, saving and deleting one entry of the file, without touching the rest or another person's edit."""

import json
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
import streamlit as st

from tailstop.core.budgets import Budget
from tailstop.core.rules import Rule
from tailstop.core.webhooks import Webhook
from tailstop.errors import TailstopError
from tailstop_dashboard import api, links, widgets
from tailstop_dashboard.table import Column, table

Entry = TypeVar("Entry", Rule, Budget, Webhook)
DRAFT = "draft-"
FORM_PARAMETERS = ("tab", "edit", "new", "like", "when", "task", "label")


class Section(Generic[Entry]):
    """The list `name` of the file. The URL's `edit` names the entry that is open."""

    def __init__(self, name: str, shape: type[Entry], state: api.Json, built_in: Sequence[Entry] = ()) -> None:
        self.name, self.noun, self.state = name, name.removesuffix("s"), state
        self.shape: type[Entry] = shape
        self.built_in: Sequence[Entry] = built_in
        self.entries: dict[str, api.Json] = {entry["name"]: entry for entry in state["config"].get(name, [])}
        self.editing = st.query_params.get("edit")

    def is_open(self, *openers: str) -> bool:
        if self.editing is not None and self.editing not in self.entries and self.key("opened") not in st.session_state:
            widgets.notice("orange", f'There is no {self.noun} named "{self.editing}".')
            return False
        return any(name in st.query_params for name in ("edit", "new", *openers))

    def show_list(self, columns: Sequence[Column[Entry]], explanation: str) -> None:
        forget_drafts()
        with st.card(self.name.capitalize(), caption=explanation) as card:
            card.header_extras.button(
                f"New {self.noun}",
                icon=":material/add:",
                type="primary",
                on_click=links.change,
                kwargs={"new": 1, "edit": None},
            )
            if self.entries:
                entries = [msgspec.convert(entry, self.shape) for entry in self.entries.values()]
                table(
                    self.name, entries, columns, link=lambda entry: links.link("rules", tab=self.name, edit=entry.name)
                )
            else:
                widgets.quiet(f"There is no {self.noun} yet.")

    def key(self, field: str) -> str:
        """A widget's key. Each form has its own, so it never shows what was typed into another."""
        return DRAFT + json.dumps([field, *map(st.query_params.get_all, FORM_PARAMETERS)])

    def kept(self, field: str) -> dict[str, Any]:
        """Arguments for a field whose typing outlasts a visit to another page, until the list is shown again."""
        return {"key": self.key(field), "persist_state": "session"}

    def opened(self) -> api.Json:
        """The entry as it was when its form appeared."""
        return dict(st.session_state.setdefault(self.key("opened"), self.entries.get(self.editing or "", {})))

    def typed(self, start: api.Json, field: str, label: str, placeholder: str = "", hint: str | None = None) -> str:
        text: str = st.text_input(label, start.get(field, ""), **self.kept(field), placeholder=placeholder, help=hint)
        return text.strip()

    def name_and(self, start: api.Json, field: str, options: Sequence[str], hint: str | None = None) -> api.Json:
        """A form's first row: the name, and one choice whose first option is the default."""
        left, right = st.columns(2)
        with left:
            name = self.typed(start, "name", "Name")
        default = start.get(field, options[0])
        chosen = right.segmented_control(
            field.capitalize(),
            options,
            default=default,
            required=True,
            format_func=str.capitalize,
            **self.kept(field),
            help=hint,
        )
        return {"name": name, field: chosen}

    def checked(self, fields: api.Json) -> Entry | None:
        """The opened entry with these fields, or None after saying what is wrong."""
        merged = {name: value for name, value in (self.opened() | fields).items() if value not in (None, "")}
        try:
            return msgspec.convert(merged, self.shape)
        except msgspec.ValidationError as error:
            widgets.notice("orange", widgets.sentence(str(error).replace("`$.", "`")))
            return None

    def text_with(self, entry: Entry | None) -> str:
        """The file's present text, with `entry` in place of the one that is open."""
        entries = [] if entry is None else [msgspec.to_builtins(entry)]
        remove = [self.editing] if self.editing and (entry is None or entry.name != self.editing) else []
        edit = {"text": self.state["text"], "section": self.name, "entries": entries, "remove": remove}
        return str(api.post("config/edit", edit)["text"])

    def buttons(self, entry: Entry | None, *, blocked: str = "") -> None:
        """Save, cancel and delete, for a horizontal container. Their failures appear at the foot of the page."""
        # Not disabled for a form that is incomplete, since the click is what hands over the latest typing.
        save_clicked = st.button("Save", type="primary", disabled=bool(blocked), help=blocked or None)
        st.button("Cancel", on_click=st.query_params.from_dict, args=[{"tab": self.name}], type="tertiary")
        original = next((each for each in self.built_in if each.name == self.editing), None)
        if self.editing in self.entries and msgspec.to_builtins(original) != self.entries[self.editing]:
            st.space("stretch")
            with st.popover("Restore the built-in one" if original else "Delete", type="tertiary"):
                if st.button("Yes, take it out of the file"):
                    self._save(None)
        if save_clicked and entry is None:
            raise TailstopError(f"Nothing was saved, because the {self.noun} is not complete.")
        if save_clicked and not blocked:
            self._save(entry)

    def _save(self, entry: Entry | None) -> None:
        now = self.entries.get(self.editing or "", {})
        if now != self.opened():
            st.session_state[self.key("opened")] = now
            raise TailstopError(
                f"Nothing was saved, because someone else has changed this {self.noun} since you opened it. "
                f"It is now {json.dumps(now, ensure_ascii=False) if now else 'deleted'}. Save again to replace it."
            )
        if entry is not None and entry.name != self.editing and entry.name in self.entries:
            raise TailstopError(f'Nothing was saved, because there is already a {self.noun} named "{entry.name}".')
        gone = "Restored the built-in" if any(each.name == self.editing for each in self.built_in) else "Removed the"
        done = f'{gone} {self.noun} "{self.editing}".' if entry is None else f'Saved the {self.noun} "{entry.name}".'
        save(self.text_with(entry), self.state["version"], done, self.name)


def forget_drafts() -> None:
    for key in [key for key in st.session_state if str(key).startswith(DRAFT)]:
        del st.session_state[key]


def save(text: str, version: str, message: str, tab: str) -> None:
    api.client().put("config", {"text": text, "version": version})
    st.session_state["saved"] = message
    links.follow(links.link("rules", tab=tab))


def scope_fields(section: Section[Any], start: api.Json, tasks: list[str], labels: list[str]) -> api.Json:
    """Which runs a rule or a budget applies to."""
    left, right = st.columns(2)
    task = start.get("task", "*")
    options = list(dict.fromkeys(["*", task, *tasks]))
    chosen = [f"{name}={value}" for name, value in start.get("labels", {}).items()]
    return {
        "task": left.selectbox(
            "Task",
            options,
            options.index(task),
            format_func=lambda name: "Any task" if name == "*" else name,
            accept_new_options=True,
            **section.kept("task"),
            help="Choose one, or type a pattern such as `support-*`.",
        ),
        "labels": parse_labels(
            right.multiselect(
                "Labels",
                dict.fromkeys([*labels, *chosen]),
                chosen,
                accept_new_options=True,
                select_all=False,
                placeholder="Any label",
                **section.kept("labels"),
                help="Each is `name=value`, and a run must have them all.",
            )
        ),
    }


def parse_labels(labels: list[str]) -> dict[str, str]:
    return {name: value if equals else "*" for name, equals, value in (label.partition("=") for label in labels)}


def scope_of(entry: Rule | Budget) -> str:
    return ", ".join(["any task" if entry.task == "*" else entry.task, *map("=".join, entry.labels.items())])
