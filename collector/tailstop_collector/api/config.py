"""Reading, checking and saving the configuration."""

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Response
from msgspec import Struct, structs

from tailstop.config import budget_sheet
from tailstop.config.file import ConfigError, ConfigFile, merged, parse
from tailstop.core.config import Config
from tailstop.errors import TailstopError
from tailstop.webhooks import unset_variable
from tailstop_collector.api.plumbing import Asker, Parts, RawBody, answer, body_of, on_ledger_threads, returns

router = APIRouter(tags=["configuration"])

# Whoever knows a webhook's address can post to it.
HIDDEN_URL = "https://hidden.invalid"
HIDDEN_TEXT = "# Only an admin can see this file's text.\n"


class ConfigState(Struct):
    path: str
    text: str
    version: str
    faults: list[str]
    config: Config  # the last good one, built-in entries included
    unset_variables: list[str]  # those that its webhooks name, and the collector's environment lacks


class Draft(Struct):
    text: str


class NewText(Draft):
    version: str


class ConfigEdit(Draft):
    section: Literal["rules", "budgets", "webhooks"]
    entries: list[dict[str, Any]] = []
    remove: list[str] = []


@router.get("/config")
@on_ledger_threads
def get_config(parts: Parts, caller: Asker) -> Response:
    """The file's text, its faults, and the configuration in force. Only an admin gets the text and the addresses."""
    if caller.role == "admin":
        return _state_of(parts.config_file)
    file = parts.config_file
    config = file.current().with_built_ins()
    webhooks = [structs.replace(hook, url=hook.url and HIDDEN_URL) for hook in config.webhooks]
    faults = ["only an admin can see them"] if file.faults else []
    config = structs.replace(config, webhooks=webhooks, upstreams=[])
    return answer(ConfigState(str(file.path), HIDDEN_TEXT, "", faults, config, _unset_variables(config)))


def _state_of(file: ConfigFile) -> Response:
    config = file.current().with_built_ins()
    return answer(ConfigState(str(file.path), *file.read(), file.faults, config, _unset_variables(config)))


def _unset_variables(config: Config) -> list[str]:
    return sorted(filter(None, map(unset_variable, config.webhooks)))


@router.put("/config", openapi_extra=returns(dict, takes=NewText))
@on_ledger_threads
def save_config(parts: Parts, body: Annotated[NewText, body_of(NewText)]) -> Response:
    """Replace the file's text. 409 if it has changed since `version` was read."""
    parts.config_file.save(body.text, body.version)
    parts.publish()
    return _state_of(parts.config_file)


@router.post("/config/edit", openapi_extra=returns(Draft, takes=ConfigEdit))
def edit_text(body: Annotated[ConfigEdit, body_of(ConfigEdit)]) -> Response:
    """The text with entries added, replaced or removed by name, and every other line as it was. Nothing is saved."""
    if not all(isinstance(entry.get("name"), str) for entry in body.entries):
        raise TailstopError("each entry needs a name")
    return answer(Draft(merged(body.text, body.section, list(body.entries), body.remove)))


@router.post("/config/check", openapi_extra=returns(dict[str, list[str]], takes=Draft))
def check_text(body: Annotated[Draft, body_of(Draft)]) -> Response:
    try:
        parse(body.text)
    except ConfigError as error:
        return answer({"faults": error.faults})
    return answer({"faults": []})


@router.post("/budgets/sheet")
def read_sheet(data: RawBody, name: str = "the sheet") -> Response:
    """The budgets in a CSV sheet, which is the request's body. Nothing is saved."""
    return answer({"budgets": budget_sheet.parse(data, name)})
