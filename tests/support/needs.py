"""Skips for what a plain machine lacks."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def program(name, *folders):
    """The program's path. Without it the test skips, except in CI, where it fails."""
    if found := shutil.which(name, path=os.pathsep.join([*map(str, folders), os.environ["PATH"]])):
        return found
    return _lacks(name)


def package(folder):
    """The same, for an npm package that installs no program."""
    return folder if folder.is_dir() else _lacks(folder.name)


def _lacks(name):
    if os.environ.get("REQUIRE_PROGRAMS"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"needs {name}")


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}")
    return SHARED / name


def no_network():
    """The start of a command that runs in a network namespace of its own."""
    program("ip")
    isolated = [program("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("needs a network namespace")
    return isolated
