"""The checks of `tailstop doctor`. They send no webhook, start no run and change no setting."""

import os
import shutil
import stat
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec import Struct

from tailstop import webhooks
from tailstop.client import ApiError, Client, CollectorDown
from tailstop.coding_clis import CLIS
from tailstop.config.file import ConfigError, ConfigFile
from tailstop.core.config import Config
from tailstop.errors import TailstopError
from tailstop.export import spool
from tailstop.home import collector_address, home, remote_url
from tailstop.ledger import Deliveries, Figures, NotAllowed, open_ledger
from tailstop_cli import cli_setup

LOW_DISK_BYTES = 1 << 30


class Finding(Struct):
    level: Literal["ok", "warning", "fault"]
    text: str
    advice: str = ""
    check: str = ""


def examine() -> list[Finding]:
    findings = []
    for name, check in CHECKS.items():
        found: list[Finding] = []
        try:
            found.extend(check())
        except (TailstopError, OSError) as error:
            found.append(Finding("fault", str(error)))
        for finding in found:
            finding.check = name
        findings += found
    return findings


def _home() -> Iterator[Finding]:
    folder = home()
    nearest = next(one for one in (folder, *folder.absolute().parents) if one.exists())
    if not nearest.is_dir() or not os.access(nearest, os.W_OK | os.X_OK):
        yield Finding("fault", f"{nearest} is not a folder that you can write to", "Set TAILSTOP_HOME to one that is.")
        return
    yield Finding("ok", str(folder) if nearest == folder else f"{folder} will be made at first use")
    if nearest == folder and folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        yield Finding("warning", "other users can look into it", f"Run: chmod 700 {folder}")
    if (free := shutil.disk_usage(nearest).free) < LOW_DISK_BYTES:
        yield Finding("warning", f"its disk has {free >> 20} MB free", "Free some space, or set retention_days.")


def _configuration() -> Iterator[Finding]:
    try:
        file = ConfigFile()
    except ConfigError as error:
        yield from (Finding("fault", fault, "Correct the file.") for fault in error.faults)
        return
    config = file.current()
    counts = f"{len(config.budgets)} budgets, {len(config.rules)} rules, {len(config.webhooks)} webhooks"
    yield Finding("ok", f"{file.path}: {counts}" if file.path.exists() else "no file, so the built-in limits apply")


def _collector() -> Iterator[Finding]:
    try:
        client = Client()
        client.get("/healthz")
    except CollectorDown as error:
        if remote_url():
            yield Finding("fault", str(error), "Until it answers, calls under a ceiling are refused.")
        else:
            advice = "Guards still enforce. Run `tailstop up` to see their runs."
            yield Finding("warning", "none runs on this home", advice)
        if waiting := len(list(spool.folder_for(remote_url()).glob("*.jsonl"))):
            yield Finding("ok", f"{waiting} files of spans wait for it in the spool")
    except ApiError as error:
        yield Finding("fault", f"it is not healthy: {error}", "Its log has the details.")
    else:
        yield Finding("ok", client.url)


def _token() -> Iterator[Finding]:
    try:
        state = Client().get("config")
    except CollectorDown:
        yield Finding("ok", "not checked, since no collector answers")
    except ApiError as error:
        if error.status == 403:
            yield Finding("ok", "it is accepted, but not for administration")
        else:
            yield Finding("fault", str(error), "Put a token from `tailstop tokens` in TAILSTOP_TOKEN.")
    else:
        yield Finding("ok", "it is accepted" if os.environ.get("TAILSTOP_TOKEN") else "the collector asks for none")
        for fault in state["faults"]:
            yield Finding("fault", f"the collector keeps its last good configuration: {fault}", "Correct the file.")


def _ledger() -> Iterator[Finding]:
    if not remote_url() and not home().exists():
        yield Finding("ok", "it will be made at first use")
        return
    try:
        open_ledger().do(Figures())
    except NotAllowed as refusal:
        yield Finding("ok", f"it answers; {refusal}")
    except TailstopError as error:
        yield Finding("fault", str(error), "Until it answers, calls under a ceiling are refused.")
    else:
        yield Finding("ok", "it answers")


def _webhooks() -> Iterator[Finding]:
    try:
        config = ConfigFile().current()
    except ConfigError:
        config = Config()
    for hook in config.webhooks:
        if fault := webhooks.setup_fault(hook):
            yield Finding("fault", f"{hook.name}: {fault}", "Set it for the collector and for the agents.")
        elif hook.format == "standard" and not hook.secret_env:
            advice = "Put a secret from `tailstop webhooks secret` in a variable, and name that in secret_env."
            yield Finding("warning", f"{hook.name} is not signed", advice)
        else:
            yield Finding("ok", f"{hook.name} is set up; `tailstop webhooks test` sends it an event")
    yield from _failed_deliveries()
    if not config.webhooks:
        yield Finding("ok", "none is in this machine's configuration")


def _failed_deliveries() -> Iterator[Finding]:
    try:
        deliveries = open_ledger().do(Deliveries(100)) if remote_url() or home().exists() else []
    except TailstopError:  # the ledger's own check reports that
        return
    latest = {delivery.webhook: delivery for delivery in reversed(deliveries) if delivery.attempts}
    for name, delivery in latest.items():
        if delivery.error and delivery.state != "cancelled":
            advice = f"Repair the endpoint, then run: tailstop webhooks retry {delivery.id}"
            yield Finding("fault", f"{name}: its latest delivery failed: {delivery.error}", advice)


def _hooks() -> Iterator[Finding]:
    connected = [(cli, words) for cli in CLIS if (words := cli_setup.installed_hook(cli)) is not None]
    address = collector_address()
    for cli, words in connected:
        advice = f"Run: tailstop connect {cli.name} --write"
        if not words:
            yield Finding("fault", f"{cli.title} was connected, but its hook is gone", advice)
        elif not shutil.which(words[0]):
            yield Finding("fault", f"{cli.title}'s hook runs {words[0]}, which is gone", advice)
        elif address and address.url not in words:
            yield Finding("fault", f"{cli.title}'s hook does not report to {address.url}", advice)
        else:
            yield Finding("ok", f"{cli.title} is connected")
    if not connected:
        yield Finding("ok", "no coding CLI is connected")


CHECKS: dict[str, Callable[[], Iterator[Finding]]] = {
    "home": _home,
    "configuration": _configuration,
    "collector": _collector,
    "token": _token,
    "ledger": _ledger,
    "webhooks": _webhooks,
    "hooks": _hooks,
}
