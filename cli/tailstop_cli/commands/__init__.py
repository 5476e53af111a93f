"""The commands, by subject. Slow imports wait until a command runs, so that `tailstop --help` starts quickly."""
