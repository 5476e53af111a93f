"""The environment that keeps another program in a run, whatever its language.

A Python that has Tailstop guards itself: PYTHONPATH makes it load `boot/sitecustomize.py`, and TAILSTOP_SCOPE names the
run. Any other program gets base URLs that point to a gateway in this process, and name the run in their path. That
gateway is only a listening socket until a program connects, so starting `git` costs next to nothing.
"""

import asyncio
import contextlib
import json
import os
import re
import select
import shutil
import socket
import sys
import threading
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakSet

from tailstop import process
from tailstop.access import listen
from tailstop.config.file import ConfigFile
from tailstop.core.upstreams import BUILT_IN_UPSTREAMS, Upstream
from tailstop.errors import log
from tailstop.gateway.addresses import BASE_PATHS, base_urls
from tailstop.guard.scope import Scope
from tailstop.guard.transport import sending
from tailstop.home import home, local_url, remote_url
from tailstop.sdk import context
from tailstop.sdk.libraries import REPLACED_VARIABLE, restore_base_urls
from tailstop.sdk.runtime import runtime

BOOT_FOLDER = str(Path(__file__).parent / "boot")
SUPERVISORS_VARIABLE = "TAILSTOP_SUPERVISORS"
HELD_KEY = "held-by-the-gateway"
# Each of these sends some client to a provider without a look at the base URLs that we set.
BYPASSING_VARIABLES = (
    "AZURE_OPENAI_ENDPOINT",
    "CLAUDE_CODE_USE_BEDROCK",
    "CLAUDE_CODE_USE_FOUNDRY",
    "CLAUDE_CODE_USE_VERTEX",
    "GOOGLE_GENAI_USE_VERTEXAI",
    "OPENAI_API_BASE",
)


def python_environment(scope: Scope | None = None, base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """What to add to `base` so that every Python started with it is guarded, and joins the run of `scope`."""
    path = base.get("PYTHONPATH")  # an empty entry in it means the current folder
    others = [entry for entry in path.split(os.pathsep) if entry != BOOT_FOLDER] if path else []
    added = {"PYTHONPATH": os.pathsep.join([BOOT_FOLDER, *others])}
    if scope:
        added[context.SCOPE_VARIABLE] = context.encode(scope)
    # The child may work in another folder, and must still find the same ledger and rules.
    config = base.get("TAILSTOP_CONFIG") or os.environ.get("TAILSTOP_CONFIG") or "tailstop.yaml"
    if Path(config).is_file():
        added["TAILSTOP_CONFIG"] = str(Path(config).absolute())
    added["TAILSTOP_HOME"] = str(Path(base.get("TAILSTOP_HOME") or home()).expanduser().absolute())
    if url := base.get("TAILSTOP_URL") or remote_url():
        added["TAILSTOP_URL"] = url
    return added


def environment_in_run(given: Mapping[str, str], scope: Scope, folder: Path) -> dict[str, str]:
    """The whole environment of a program that this process starts inside a run."""
    supervised = SUPERVISORS_VARIABLE in os.environ
    variables = {**given, **python_environment(scope, given)}
    return through_gateway(variables, scope, runtime().config_file, use_file_upstreams=supervised, folder=folder)


def through_gateway(
    given: Mapping[str, str],
    scope: Scope,
    config_file: ConfigFile,
    *,
    use_file_upstreams: bool,
    url: str = "",
    folder: Path = Path(),
) -> dict[str, str]:
    """`given` with base URLs that join the run, at the gateway `url` or else at one in this process.

    With `use_file_upstreams` the configuration's upstreams apply, and the program gets none of their keys.
    `folder` is where the program will work.
    """
    variables = dict(given)
    restore_base_urls(variables)
    _warn_of_gaps(variables, scope)
    left_alone = _left_to_dotenv(variables, folder)
    before = {name: variables.get(name) for name in BASE_PATHS if name not in left_alone}
    upstreams = {} if use_file_upstreams else {upstream.name: upstream for upstream in BUILT_IN_UPSTREAMS}
    for name, address in list(before.items()):
        api: Any = BASE_PATHS[name].partition("/")[0]
        try:
            if address:
                upstreams[api] = Upstream(name=api, api=api, url=address.rstrip("/"))
        except ValueError as error:
            warn_once(f"No ceiling holds a child process's calls to {name}, as no gateway can forward there: {error}")
            del before[name]
    url = url or _gateway_for(config_file, list(upstreams.values())).url
    ours = base_urls(url, run=scope.run.id, task=scope.run.task, agent=scope.agent or None, state=scope.state or None)
    for name, address in before.items():
        variables[name] = ours[name].removesuffix("/v1") if address else ours[name]  # its own address has any /v1
    held_keys = [one.api_key_env for one in config_file.current().upstreams if one.api_key_env and use_file_upstreams]
    if held_keys:  # it has no key with which to go back to its own addresses
        variables |= dict.fromkeys(held_keys, HELD_KEY)
    else:
        variables[REPLACED_VARIABLE] = json.dumps({name: [variables[name], was] for name, was in before.items()})
    _bypass_proxies(variables)
    return variables


def is_our_python(command: Sequence[str]) -> bool:
    """Whether the command is this Python, or a script that names it, so that the guard can stand inside it."""
    program = Path(shutil.which(command[0]) or command[0]).absolute()
    with contextlib.suppress(OSError, IndexError), program.open("rb") as file:
        if file.read(2) == b"#!":
            words = os.fsdecode(file.readline(500)).split()
            command = [*(words[1:] if words[0].endswith("/env") else words), *command]
            program = Path(shutil.which(command[0]) or command[0]).absolute()
    own_options = re.match(r"(-\S+ )*", " ".join(command[1:]) + " ")
    isolated = re.search(r"(^| )-[a-zA-Z]*[IES]", own_options[0] if own_options else "")
    return program.parent == Path(sys.executable).parent and program.name.startswith("python") and not isolated


class LocalGateway:
    """A gateway on loopback, on a thread of its own, which loads when the first program connects."""

    def __init__(self, config_file: ConfigFile, upstreams: list[Upstream]) -> None:
        self.config_file, self.upstreams = config_file, upstreams
        self.listener = listen("127.0.0.1", 0, "port")
        self.url = local_url(*self.listener.getsockname())
        _start_system_thread(self._serve)

    def _serve(self) -> None:
        sending.set(True)  # else the SDK's hooks would guard what the gateway forwards
        with self.listener:
            try:
                _wait_until_readable(self.listener)
                with process.importing():
                    from tailstop.gateway.server import serve
                asyncio.run(serve(self.listener, None, self.config_file, self.upstreams))
            except Exception as error:
                log.error("The model calls of child processes will fail, since Tailstop's gateway did: %s", error)


_gateways: list[LocalGateway] = []
_children: WeakSet[Any] = WeakSet()


def remember(child: Any) -> None:
    """Takes a Popen, to warn of if it outlives the gateway."""
    _children.add(child)
    process.at_exit(process.ExitStage.SETTLE_CALLS, _warn_of_survivors)


def _gateway_for(config_file: ConfigFile, upstreams: list[Upstream]) -> LocalGateway:
    for gateway in _gateways:
        if gateway.config_file is config_file and gateway.upstreams == upstreams:
            return gateway
    _gateways.append(gateway := LocalGateway(config_file, upstreams))
    return gateway


def _start_system_thread(work: Any) -> None:
    """Under gevent a Thread is a greenlet, which would stand still while the application waits in `os.system`."""
    monkey = sys.modules.get("gevent.monkey")
    if monkey and monkey.is_module_patched("threading"):
        monkey.get_original("_thread", "start_new_thread")(work, ())
    else:
        with context.inside(None):
            threading.Thread(target=work, name="tailstop-gateway", daemon=True).start()


def _wait_until_readable(listener: socket.socket) -> None:
    waiting = select.poll()  # unlike select(), it takes a descriptor above 1,023
    waiting.register(listener, select.POLLIN)
    waiting.poll()


def _left_to_dotenv(variables: Mapping[str, str], folder: Path) -> set[str]:
    """The base URLs that only a `.env` file sets. Ours would win, and send the program's key to another provider."""
    names = set()
    for file in (folder / ".env", folder / ".env.local"):
        text = file.read_text(errors="replace") if file.is_file() and os.access(file, os.R_OK) else ""
        for name in BASE_PATHS:
            if not variables.get(name) and re.search(rf"^[^#\n]*\b{name}\s*[=:]", text, re.MULTILINE):
                names.add(name)
                warn_once(
                    f"{file.absolute()} sets {name}. No ceiling holds a child process's calls to that address, unless "
                    f"the child is a Python that has Tailstop, or you set {name} in its environment too"
                )
    return names


def _bypass_proxies(variables: dict[str, str]) -> None:
    if any(variables.get(name) for name in ("http_proxy", "HTTP_PROXY", "HTTPS_PROXY", "all_proxy", "ALL_PROXY")):
        direct = variables.get("no_proxy") or variables.get("NO_PROXY") or ""
        if direct != "*" and "127.0.0.1" not in direct.split(","):
            variables["no_proxy"] = variables["NO_PROXY"] = f"{direct},127.0.0.1".lstrip(",")


def _warn_of_gaps(variables: Mapping[str, str], scope: Scope) -> None:
    unless = "unless the child is a Python that has Tailstop"
    for name in BYPASSING_VARIABLES:
        if variables.get(name, "").lower() not in ("", "0", "false"):
            warn_once(f"A child process has {name} set. No ceiling holds the calls that it sends that way, {unless}")
    if os.environ.get("TAILSTOP_LEDGER") and not variables.get("TAILSTOP_LEDGER"):  # it holds a password
        warn_once(
            "A child process was not given TAILSTOP_LEDGER. If it is a Python, it will not share the run's spending"
        )
    if scope.policy or any(agent.ceilings.given() for agent in scope.agents):
        warn_once(
            f"The run's ceilings hold a child process. An agent's ceilings and a policy given in code do not, {unless}"
        )


@cache
def warn_once(message: str) -> None:
    log.warning(message)


def _warn_of_survivors() -> None:
    for child in list(_children):
        words = [child.args] if isinstance(child.args, str | bytes | os.PathLike) else child.args
        command = [os.fsdecode(word) for word in words]
        if child.poll() is None and not is_our_python(command):
            warn_once(
                f"Process {child.pid} was started inside a run and outlives this program. Its model calls go through "
                "this program, so they will now fail. Wait for it, or start it outside the run with `tailstop run`"
            )


def _forget_the_parents() -> None:
    for gateway in _gateways:
        gateway.listener.close()
    _gateways.clear()
    _children.clear()


process.after_fork(_forget_the_parents)
