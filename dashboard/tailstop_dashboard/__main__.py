import click

from tailstop.errors import TailstopError
from tailstop_dashboard.server import serve


@click.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="Any address but loopback needs tokens.")
@click.option("--port", type=click.IntRange(1, 65535), default=8501, show_default=True)
def main(host: str, port: int) -> None:
    """Serve the dashboard of the collector at TAILSTOP_URL, or of the one that owns TAILSTOP_HOME."""
    try:
        serve(host, port)
    except TailstopError as error:
        raise click.ClickException(str(error)) from error


main(prog_name="python -m tailstop_dashboard")
