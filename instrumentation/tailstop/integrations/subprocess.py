"""A Python program that a run starts stays in that run."""

import os
from typing import Any

import msgspec

from tailstop.integrations import around
from tailstop.sdk import context
from tailstop.startup import environment

ENV_POSITION = 10  # among Popen's arguments


def hook(subprocess: Any) -> None:
    at_start = dict(os.environ)

    @around(subprocess.Popen, "__init__")
    def start(original: Any, process: Any, *args: Any, **options: Any) -> None:
        if (context.entered() or context.SCOPE_VARIABLE in os.environ) and len(args) <= ENV_POSITION:
            given = os.environ if options.get("env") is None else options["env"]
            own = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
            scope = context.current().scope
            # A supervisor points other programs at its gateway, unless this one has chosen their address itself.
            offered = msgspec.json.decode(os.environ.get("TAILSTOP_CHILD_ENVIRONMENT", "{}"), type=dict[str, str])
            addresses = {name: value for name, value in offered.items() if own.get(name) == at_start.get(name)}
            options["env"] = {**own, **addresses, **environment(scope, own)}
        original(process, *args, **options)
