"""Where the command starts. The hook has no time to import the rest."""

import sys


def start() -> None:
    if sys.argv[1:2] == ["hook"] and {"-h", "--help"}.isdisjoint(sys.argv):
        from tailstop_cli import hook

        hook.run(sys.argv[2:])
    else:
        from tailstop_cli.main import main

        main(prog_name="tailstop")


if __name__ == "__main__":
    start()
