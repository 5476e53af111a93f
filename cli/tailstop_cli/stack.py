"""Collector, gateway and dashboard, each in its own process."""

import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import click

from tailstop.access import TOKEN_VARIABLES, Access, listen
from tailstop.client import Client
from tailstop.config.file import ConfigFile
from tailstop.errors import TailstopError, log
from tailstop.home import home, local_address, local_url
from tailstop_cli import child

RESTART_SECONDS = 1.0


def require_server_extra() -> None:
    if not all(importlib.util.find_spec(name) for name in ("duckdb", "fastapi", "streamlit", "aiohttp")):
        raise TailstopError('this needs the `server` extra: in the Tailstop checkout, run pip install ".[server]"')


def port_option(name: str, default: int, help: str) -> Callable[[Any], Any]:
    return click.option(name, default=default, type=click.IntRange(0, 65535), show_default=True, help=help)


def collector_options(command: Any) -> Any:
    command = port_option("--grpc-port", 4317, "OTLP over gRPC; 0 for none.")(command)
    command = port_option("--port", 4318, "OTLP over HTTP, and the API.")(command)
    return click.option("--host", default="127.0.0.1", show_default=True, help="Off loopback, needs tokens.")(command)


def stack_options(command: Any) -> Any:
    command = click.option("--no-dashboard", is_flag=True, help="Start no dashboard.")(command)
    command = port_option("--dashboard-port", 8501, "The dashboard.")(command)
    return collector_options(port_option("--gateway-port", 4319, "The gateway; 0 for none.")(command))


def is_healthy(url: str, query: str = "") -> bool:
    try:
        Client(url).request("GET", f"/healthz{query}").drain_conn()
    except TailstopError:
        return False
    return True


def check_free(host: str, port: int, option: str) -> int:
    with listen(host, port, option) as probe:
        return int(probe.getsockname()[1])


@dataclass
class Stack:
    host: str
    port: int
    grpc_port: int
    gateway_port: int
    dashboard_port: int
    no_dashboard: bool
    _processes: dict[str, subprocess.Popen[bytes]] = field(default_factory=dict)

    def __enter__(self) -> Self:
        self._check()
        self.url = local_url(self.host, self.port)
        self.gateway_url = local_url(self.host, self.gateway_port) if self.gateway_port else None
        self.dashboard_url = None if self.no_dashboard else local_url(self.host, self.dashboard_port)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: sys.exit(0))
        for name, wanted in {"collector": True, "gateway": self.gateway_url, "dashboard": self.dashboard_url}.items():
            if wanted:
                self._start(name)
        return self

    def __exit__(self, *_: object) -> None:
        for process in reversed(self._processes.values()):  # the collector goes last, to take the last spans
            child.stop(process)

    def wait_until_ready(self) -> None:
        while not is_healthy(self.url, "?only=calls"):  # with a full disk it must still start, for `delete`
            for name, process in self._processes.items():
                if process.poll() is not None:
                    raise TailstopError(f"the {name} did not start")
            time.sleep(0.05)
        lines = {
            "Dashboard": self.dashboard_url,
            "OTLP": self.url + (f"  (gRPC on port {self.grpc_port})" if self.grpc_port else ""),
            "API": f"{self.url}/docs",
            "Gateway": self.gateway_url,
            "Data": home(),
            "Config": self._config if self._config.exists() else "none, so only the built-in rules and budget apply",
        }
        click.echo("\n".join(f"{name:<10} {value}" for name, value in lines.items() if value))

    def keep_running(self) -> None:
        while True:
            time.sleep(RESTART_SECONDS)
            for name, process in self._processes.items():
                if process.poll() is not None:
                    log.error("The %s ended with status %s; starting it again.", name, process.returncode)
                    self._start(name)

    def _check(self) -> None:
        require_server_extra()
        Access(self.host)
        self._config = ConfigFile().path
        if (owner := local_address()) and owner.is_alive():
            raise TailstopError(f"the collector at {owner.url} (process {owner.pid}) already owns {home()}")
        self.port = check_free(self.host, self.port, "--port")
        if not self.no_dashboard:
            self.dashboard_port = check_free(self.host, self.dashboard_port, "--dashboard-port")
        for port, option in ((self.grpc_port, "--grpc-port"), (self.gateway_port, "--gateway-port")):
            check_free(self.host, port, option)

    def _start(self, name: str) -> None:
        env = {key: value for key, value in os.environ.items() if key not in ("TAILSTOP_URL", "TAILSTOP_TOKEN")}
        if name == "collector":
            arguments = ["tailstop_cli", "collector", f"--port={self.port}", f"--grpc-port={self.grpc_port}"]
            arguments += [f"--gateway-url={self.gateway_url or ''}", f"--dashboard-url={self.dashboard_url or ''}"]
        elif name == "gateway":
            arguments = ["tailstop_cli", "gateway", f"--port={self.gateway_port}"]
            env["TAILSTOP_TOKEN"] = env.get(TOKEN_VARIABLES["agent"], "")
        else:
            arguments = ["tailstop_dashboard", f"--port={self.dashboard_port}"]
            env["TAILSTOP_URL"] = self.url
        self._processes[name] = child.start(*arguments, f"--host={self.host}", env=env)
