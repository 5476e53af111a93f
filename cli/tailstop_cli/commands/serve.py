"""Commands that start Tailstop's servers, and the tokens that those take."""

import os
import shutil
import tempfile
import threading
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from tailstop.access import TOKEN_VARIABLES, Access, listen
from tailstop.client import Client
from tailstop.config.file import ConfigFile
from tailstop.home import local_url
from tailstop_cli.options import config_option
from tailstop_cli.stack import Stack, collector_options, port_option, require_server_extra, stack_options


@click.command()
@stack_options
@config_option
def up(**options: Any) -> None:
    """Start the collector, the gateway and the dashboard."""
    with Stack(**options) as stack:
        stack.wait_until_ready()
        stack.keep_running()


@click.command()
@collector_options
@click.option("--gateway-url", hidden=True)
@click.option("--dashboard-url", hidden=True)
@config_option
def collector(host: str, port: int, grpc_port: int, gateway_url: str | None, dashboard_url: str | None) -> None:
    """Start the collector alone."""
    require_server_extra()
    from tailstop_collector.server import serve

    serve(host, port, grpc_port, gateway_url or None, dashboard_url or None)


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Off loopback, needs tokens.")
@port_option("--port", 4319, "0 takes a free one.")
@click.option(
    "--drain-seconds",
    type=click.FloatRange(0),
    default=15,
    show_default=True,
    help="How long calls in flight may go on after SIGTERM.",
)
@config_option
def gateway(host: str, port: int, drain_seconds: float) -> None:
    """Start the gateway alone. It guards the model and MCP calls of programs in any language."""
    require_server_extra()
    from tailstop.gateway.server import serve_until_signalled

    access, config_file = Access(host), ConfigFile()
    with listen(host, port, "--port") as listener:
        if not port:
            click.echo(local_url(host, listener.getsockname()[1]))
        serve_until_signalled(listener, access, config_file, drain_seconds)


@click.command()
@stack_options
def demo(**options: Any) -> None:
    """Start everything on throwaway data, with simulated agents that go wrong and get killed. No key is needed."""
    with tempfile.TemporaryDirectory(prefix="tailstop-demo-", ignore_cleanup_errors=True) as home:
        _isolate(Path(home))
        with Stack(**options) as stack:
            from tailstop_cli.demo.agents import Agents
            from tailstop_cli.demo.history import history

            agents, past = Agents(stack.dashboard_url), history()
            stack.wait_until_ready()
            click.echo(f"\nTo use commands on the demo: export TAILSTOP_URL={stack.url}\nCtrl-C ends and erases it.\n")
            threading.Thread(target=agents.work, daemon=True).start()
            client = Client(stack.url, os.environ.get(TOKEN_VARIABLES["admin"]))
            try:
                client.request("POST", "/v1/traces", past, "application/x-protobuf", **{"import": 1}).drain_conn()
                stack.keep_running()
            finally:
                threading.excepthook = lambda _: None  # agents that are under way lose their home and provider


def _isolate(home: Path) -> None:
    """Nothing of the user's set-up is read or written: no store, ledger, webhook or other backend."""
    for name in list(os.environ):
        if name.startswith(("TAILSTOP_", "OTEL_")) and name not in TOKEN_VARIABLES.values():
            del os.environ[name]
    config = shutil.copy(str(files("tailstop_cli.demo") / "tailstop.yaml"), str(home))
    token = os.environ.get(TOKEN_VARIABLES["agent"], "")
    os.environ.update(TAILSTOP_HOME=str(home), TAILSTOP_CONFIG=str(config), TAILSTOP_TOKEN=token, no_proxy="127.0.0.1")
