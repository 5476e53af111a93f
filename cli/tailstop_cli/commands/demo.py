import os
import shutil
import tempfile
import threading
from importlib.resources import files
from pathlib import Path
from typing import Any

import click

from tailstop.access import TOKEN_VARIABLES
from tailstop.client import Client
from tailstop_cli.stack import Stack, stack_options


@click.command()
@stack_options
def command(**options: Any) -> None:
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
