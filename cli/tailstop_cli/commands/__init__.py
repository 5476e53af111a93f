"""One file for each command, which it names `command`. Slow imports wait until the command runs."""
