"""The `tailstop` command."""
