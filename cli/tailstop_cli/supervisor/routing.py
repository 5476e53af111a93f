"""The environment of a supervised program, which makes its model calls pass a guard."""

import os

from tailstop.access import TOKEN_VARIABLES
from tailstop.config.file import ConfigFile
from tailstop.gateway.addresses import BASE_PATHS
from tailstop.guard.scope import Scope
from tailstop.home import collector_address
from tailstop.sdk.children import is_our_python, python_environment, through_gateway
from tailstop_cli.stack import is_healthy


def environment(command: list[str], scope: Scope, config_file: ConfigFile) -> dict[str, str]:
    variables = {name: value for name, value in os.environ.items() if name != TOKEN_VARIABLES["admin"]}
    variables |= python_environment(scope)
    if is_our_python(command):  # it guards itself, and routes the programs that it starts
        return variables
    return through_gateway(variables, scope, config_file, use_file_upstreams=True, url=_shared_gateway(config_file))


def _shared_gateway(config_file: ConfigFile) -> str:
    """That of `tailstop up`, unless this program has addresses or upstreams of its own, which it would not know."""
    address = collector_address()
    url = address and address.gateway_url
    has_own = any(map(os.environ.get, [*BASE_PATHS, "TAILSTOP_TOKEN"])) or config_file.current().upstreams
    return url if url and not has_own and is_healthy(url) else ""
