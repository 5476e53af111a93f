from typing import Any

import click

from tailstop_cli.main import config_option
from tailstop_cli.stack import Stack, stack_options


@click.command()
@stack_options
@config_option
def command(**options: Any) -> None:
    """Start the collector, the gateway and the dashboard."""
    with Stack(**options) as stack:
        stack.wait_until_ready()
        stack.keep_running()
