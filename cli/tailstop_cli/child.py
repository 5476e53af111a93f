"""Runs a module as a process that ends when its parent does, however the parent ends."""

import os
import runpy
import subprocess
import sys
import threading
from collections.abc import Mapping


def start(module: str, *arguments: str, env: Mapping[str, str] | None = None) -> subprocess.Popen[bytes]:
    # In a session of its own, Ctrl-C reaches only the parent, which then stops its children in order.
    command = [sys.executable, "-P", "-m", __spec__.name, module, *arguments]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=env, start_new_session=True)


def stop(process: subprocess.Popen[bytes], seconds: float = 20) -> None:
    process.terminate()
    try:
        process.wait(seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def _exit_with_parent() -> None:
    os.read(0, 1)  # the parent holds the pipe's other end, and never writes
    os._exit(1)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    sys.argv = sys.argv[1:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
