"""Python imports this at its start when this folder leads PYTHONPATH. That Python may not have Tailstop."""

import importlib
import os
import sys


def _import_the_one_we_hide() -> None:
    folder = os.path.dirname(__file__)  # noqa: PTH120
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop("sitecustomize")
    try:
        importlib.import_module("sitecustomize")
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


def _switch_on() -> None:
    try:
        from tailstop.sdk.runtime import switch_on
    except ModuleNotFoundError:
        if os.environ.get("TAILSTOP_INSTRUMENTED_PID") == str(os.getpid()):
            sys.stderr.write(f"Tailstop is not installed for {sys.executable}, so this program is not guarded.\n")
    else:
        switch_on()


try:
    _import_the_one_we_hide()
finally:
    _switch_on()
