"""Fork and exit hooks have one home, and run in a stated order."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

import tailstop

PROGRAM = """
import os
from tailstop import process

class Part:
    def __init__(self, name):
        self.name = name
    def say(self):
        os.write(1, f"{self.name} ".encode())

parts = {name: Part(name) for name in ("spans", "ledger", "calls", "closed", "dropped", "child")}
process.at_exit(process.ExitStage.FLUSH_SPANS, parts["spans"].say)
process.at_exit(process.ExitStage.FLUSH_LEDGER, lambda: 1 / 0)
process.at_exit(process.ExitStage.FLUSH_LEDGER, parts["ledger"].say)
for name in ("calls", "calls", "closed", "dropped"):
    process.at_exit(process.ExitStage.SETTLE_CALLS, parts[name].say)
process.after_fork(parts["child"].say)
process.forget(parts["closed"])
del parts["dropped"]
if not os.fork():
    os._exit(0)
os.wait()
"""


@pytest.mark.parametrize("ending", ["", "process.flush_and_exit(os._exit, 0)"])
def test_the_stages_run_once_and_in_order_for_objects_that_are_still_open(ending):
    done = subprocess.run([sys.executable, "-c", PROGRAM + ending], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["child", "calls", "ledger", "spans"]
    assert "ZeroDivisionError" in done.stderr


def test_no_other_module_registers_a_hook():
    hooks = re.compile(r"register_at_fork|atexit\.register|gc\.callbacks")
    modules = Path(tailstop.__file__).parent.rglob("*.py")
    assert [module.name for module in modules if hooks.search(module.read_text())] == ["process.py"]
