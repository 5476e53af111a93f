"""`tailstop doctor`."""

import logging

import click
import msgspec

from tailstop.errors import log
from tailstop_cli.options import config_option, json_option
from tailstop_cli.terminal import print_json, printable

COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command()
@json_option
@config_option
def doctor(as_json: bool) -> None:
    """Check this machine's set-up, and say what to do about each fault.

    It exits with 1 if it finds a fault.
    """
    from tailstop_cli.doctor import examine

    log.setLevel(logging.CRITICAL)  # the findings say the same
    findings = examine()
    if as_json:
        print_json({"findings": msgspec.to_builtins(findings)})
    else:
        for finding in findings:
            level = click.style(f"{finding.level:8}", fg=COLOURS[finding.level])
            click.echo(f"{level}{finding.check:15}{printable(finding.text)}")
            if finding.advice:
                click.echo(" " * 23 + printable(finding.advice))
    if any(finding.level == "fault" for finding in findings):
        raise SystemExit(1)
