import click

from tailstop_cli.main import config_option
from tailstop_cli.stack import collector_options, require_server_extra


@click.command()
@collector_options
@click.option("--gateway-url", hidden=True)
@click.option("--dashboard-url", hidden=True)
@config_option
def command(host: str, port: int, grpc_port: int, gateway_url: str | None, dashboard_url: str | None) -> None:
    """Start the collector alone."""
    require_server_extra()
    from tailstop_collector.server import serve

    serve(host, port, grpc_port, gateway_url or None, dashboard_url or None)
