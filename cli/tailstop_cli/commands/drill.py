import contextlib
import sys

import click

from tailstop_cli.main import config_option
from tailstop_cli.terminal import printable


@click.command()
@config_option
def command() -> None:
    """Prove that the breaker works here. It costs nothing, and no run is stored.

    Your webhooks get a `run.killed` event that is marked as a drill.
    """
    from tailstop.config.file import ConfigFile
    from tailstop.home import remote_url
    from tailstop.sdk.runtime import Runtime
    from tailstop_cli.drill.checks import Drill
    from tailstop_cli.drill.receiver import own_receiver

    config_file, failed = ConfigFile(), False
    with contextlib.ExitStack() as stack:
        if not config_file.current().webhooks and not remote_url():
            stack.enter_context(own_receiver(config_file))
        runtime = Runtime(None, None)
        stack.callback(runtime.close)
        for finding in Drill(runtime).findings():
            mark = click.style("ok    ", fg="green") if finding.passed else click.style("FAILED", fg="red", bold=True)
            click.echo(f"{mark} {finding.check} ({printable(finding.detail)})")
            failed |= not finding.passed
    sys.exit(int(failed))
