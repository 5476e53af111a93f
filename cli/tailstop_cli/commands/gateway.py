import click

from tailstop.access import Access, listen
from tailstop.config.file import ConfigFile
from tailstop.home import local_url
from tailstop_cli.main import config_option
from tailstop_cli.stack import port_option, require_server_extra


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
def command(host: str, port: int, drain_seconds: float) -> None:
    """Start the gateway alone. It guards the model and MCP calls of programs in any language."""
    require_server_extra()
    from tailstop.gateway.server import serve_until_signalled

    access, config_file = Access(host), ConfigFile()
    with listen(host, port, "--port") as listener:
        if not port:
            click.echo(local_url(host, listener.getsockname()[1]))
        serve_until_signalled(listener, access, config_file, drain_seconds)
