"""How a supervised program's model calls are made to pass a guard."""

import asyncio
import contextlib
import importlib.util
import json
import os
import re
import select
import shutil
import sys
import threading
from pathlib import Path
from typing import Any

from tailstop.access import TOKEN_VARIABLES, listen
from tailstop.config.file import ConfigFile
from tailstop.core.upstreams import Upstream
from tailstop.errors import TailstopError
from tailstop.gateway.addresses import BASE_PATHS, base_urls
from tailstop.guard import Scope
from tailstop.home import collector_address, local_url
from tailstop.startup import environment
from tailstop_cli.stack import is_healthy

HELD_KEY = "held-by-the-gateway"


def is_our_python(command: list[str]) -> bool:
    """Whether the command is this Python, or a script that names it, so that the guard can stand inside it."""
    program = Path(shutil.which(command[0]) or command[0]).absolute()
    with contextlib.suppress(OSError, IndexError), program.open("rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline(500)).split()
            command = (words[1:] if words[0].endswith("/env") else words) + command
            program = Path(shutil.which(command[0]) or command[0]).absolute()
    own_options = re.match(r"(-\S+ )*", " ".join(command[1:]) + " ")
    isolated = re.search(r"(^| )-[a-zA-Z]*[IES]", own_options[0] if own_options else "")
    return program.parent == Path(sys.executable).parent and program.name.startswith("python") and not isolated


class Routing:
    def __init__(self, command: list[str], config_file: ConfigFile) -> None:
        self._config_file = config_file
        self._in_process = is_our_python(command)
        self._has_gateway = importlib.util.find_spec("aiohttp") is not None
        self._own = [_own_upstream(variable) for variable in BASE_PATHS if os.environ.get(variable)]
        # A shared gateway knows nothing of this program's own addresses, or of a config that only it was given.
        address = collector_address()
        plain = not self._own and not os.environ.get("TAILSTOP_TOKEN") and not config_file.current().upstreams
        self._url = address.gateway_url if address and plain else None
        if self._url and not is_healthy(self._url):
            self._url = None
        if not (self._in_process or self._has_gateway or self._url):
            raise TailstopError(
                f"{command[0]} is not the Python that Tailstop is installed in, so its calls must pass a gateway. "
                'That needs the `server` extra: in the Tailstop checkout, run pip install ".[server]"'
            )

    def environment(self, scope: Scope) -> dict[str, str]:
        variables = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLES["admin"]}
        variables |= environment(scope)
        if self._has_gateway and not self._url:
            self._url = self._open_gateway()
        if not self._url:
            return variables
        routed = base_urls(self._url, run=scope.run.id, task=scope.run.task)
        for variable in filter(os.environ.get, BASE_PATHS):  # the program's own address has any /v1 in it
            routed[variable] = routed[variable].removesuffix("/v1")
        upstreams = self._config_file.current().upstreams
        routed |= {upstream.api_key_env: HELD_KEY for upstream in upstreams if upstream.api_key_env}
        return variables | ({"TAILSTOP_CHILD_ENVIRONMENT": json.dumps(routed)} if self._in_process else routed)

    def _open_gateway(self) -> str:
        listener = listen("127.0.0.1", 0, "port")

        def serve_when_called() -> None:
            if self._in_process:  # most such programs never call it, and need not wait for its imports
                select.select([listener], [], [])
            from tailstop.gateway.server import serve

            with listener:
                asyncio.run(serve(listener, None, self._config_file, self._own))

        threading.Thread(target=serve_when_called, daemon=True).start()
        return local_url(*listener.getsockname())


def _own_upstream(variable: str) -> Upstream:
    name: Any = BASE_PATHS[variable].partition("/")[0]
    try:
        return Upstream(name=name, api=name, url=os.environ[variable].rstrip("/"))
    except ValueError as error:
        raise TailstopError(f"{variable} cannot be put behind the gateway: {error}") from error
