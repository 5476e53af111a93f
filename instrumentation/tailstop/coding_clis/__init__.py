"""The coding CLIs. Each one's file holds all that is known of it: its telemetry, its headers and its session logs.

This package needs only the base install and imports nothing heavy, so that a short-lived command can use it.
"""

from tailstop.coding_clis import claude_code, codex, gemini_cli

CLIS = (claude_code.CLI, codex.CLI, gemini_cli.CLI)
