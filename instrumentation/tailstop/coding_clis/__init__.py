"""The coding CLIs. Each one's file holds all that is known of it: its telemetry, its headers, its logs and its hook.

This package needs only the base install and imports nothing heavy.
"""

from tailstop.coding_clis import claude_code, codex, gemini_cli
from tailstop.coding_clis.session_log import Line
from tailstop.coding_clis.types import CodingCli

CLIS = (claude_code.CLI, codex.CLI, gemini_cli.CLI)
BY_NAME = {cli.name: cli for cli in CLIS}


def cli_that_sent(line: Line) -> CodingCli:
    """For a hook that was installed without the CLI's name. Claude Code's events have no mark of their own."""
    return next((cli for cli in CLIS if cli.hooks.mark and cli.hooks.mark in line), claude_code.CLI)
