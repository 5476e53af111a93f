"""tailstop instrument -- CMD"""

import os

import click

from tailstop.errors import TailstopError
from tailstop_cli.main import config_option


@click.command("instrument", context_settings={"allow_interspersed_args": False})
@config_option
@click.argument("program", nargs=-1, required=True, type=click.UNPROCESSED, metavar="-- COMMAND...")
def command(program: tuple[str, ...]) -> None:
    """Trace and guard an unmodified Python program, such as a server. It is never ended."""
    from tailstop.config.file import ConfigFile
    from tailstop.startup import environment

    ConfigFile()  # a bad file stops the start, not the first call
    variables = {**os.environ, **environment(), "TAILSTOP_INSTRUMENTED_PID": str(os.getpid())}
    try:
        os.execvpe(program[0], program, variables)
    except OSError as error:
        raise TailstopError(f"Cannot start {program[0]!r}: {error.strerror}") from error
