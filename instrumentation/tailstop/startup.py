"""Switches Tailstop on in a program that has never heard of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tailstop.home import home, remote_url
from tailstop.sdk import runtime
from tailstop.sdk.context import SCOPE_VARIABLE, encode, inherited_scope

if TYPE_CHECKING:
    from tailstop.guard.scope import Scope

__all__ = ["Instrumentor", "environment", "inherited_scope"]

BOOT_FOLDER = str(Path(__file__).parent / "sdk" / "boot")


def environment(scope: "Scope | None" = None, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What to add to `base` so that every Python started with it is guarded, and joins the run of `scope`."""
    others = [entry for entry in base.get("PYTHONPATH", "").split(os.pathsep) if entry and entry != BOOT_FOLDER]
    added = {"PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *others])}
    if scope:
        added[SCOPE_VARIABLE] = encode(scope)
    # The child may work in another folder, and must still find the same ledger and rules.
    config = base.get("TAILSTOP_CONFIG") or os.environ.get("TAILSTOP_CONFIG") or "tailstop.yaml"
    if Path(config).is_file():
        added["TAILSTOP_CONFIG"] = str(Path(config).absolute())
    added["TAILSTOP_HOME"] = str(Path(base.get("TAILSTOP_HOME") or home()).expanduser().absolute())
    if url := base.get("TAILSTOP_URL") or remote_url():
        added["TAILSTOP_URL"] = url
    return added


class Instrumentor:
    """The entry point that `opentelemetry-instrument` loads."""

    def instrument(self, **_: Any) -> None:
        runtime.switch_on()

    def uninstrument(self, **_: Any) -> None:
        runtime.shutdown()
