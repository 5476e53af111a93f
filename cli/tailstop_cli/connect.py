"""How a command reaches the ledger: through the collector if one runs, else directly."""

from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar

from tailstop.client import Client, CollectorDown
from tailstop.home import remote_url

T = TypeVar("T")


def ask_collector_or_ledger(request: Callable[[Client], Any], operation: Callable[[ModuleType], Any]) -> Any:
    """Makes the request, or, when no collector runs on this home, sends the operation that means the same.

    `operation` is handed `tailstop.ledger`, which is slow to import and not needed while a collector runs.
    """
    try:
        return request(Client())
    except CollectorDown:
        if remote_url():
            raise
    from tailstop import ledger

    return ask_ledger(operation(ledger))


def ask_ledger(operation: Any) -> Any:
    from tailstop.config.file import ConfigFile
    from tailstop.ledger import open_ledger

    return open_ledger(ConfigFile()).do(operation)


def read_ledger(operation: Any, route: str, shape: type[T], **query: Any) -> T:
    """A reader's token may not use the ledger itself, and gets the same from the API's route of this name."""
    import msgspec

    from tailstop.ledger import NotAllowed

    try:
        found = ask_ledger(operation)
    except NotAllowed:
        if not remote_url():
            raise
        found = Client().get(route, **query)[route]
    return msgspec.convert(found, shape)
