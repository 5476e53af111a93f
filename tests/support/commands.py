"""The `tailstop` command as a process."""

import contextlib
import os
import subprocess
import sys

import psutil

from tests.support.waiting import free_port

TAILSTOP = [sys.executable, "-m", "tailstop_cli"]


def tailstop(*arguments, env=None, **options):
    command = [*TAILSTOP, *map(str, arguments)]
    return subprocess.run(command, env=os.environ | (env or {}), capture_output=True, text=True, timeout=120, **options)


@contextlib.contextmanager
def started(*arguments, env=None, **options):
    command = [*TAILSTOP, *map(str, arguments)]
    with subprocess.Popen(
        command, env=os.environ | (env or {}), stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def free_ports():
    """The ports by name, and the options of `up` that ask for them."""
    ports = {name: free_port() for name in ("port", "grpc-port", "gateway-port", "dashboard-port")}
    return ports, [f"--{name}={port}" for name, port in ports.items()]


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
