"""One program's life as a run."""

import contextlib
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Callable, Iterator

import click
import msgspec

from tailstop.core.budgets import NO_CEILINGS
from tailstop.core.events import NANOS_PER_USD
from tailstop.core.format import money, plural, run_page
from tailstop.core.refusal import Refusal
from tailstop.errors import TailstopError
from tailstop.home import collector_address
from tailstop.ledger import Check, Observe, RunInfo
from tailstop.sdk.runs import RunEntry
from tailstop.sdk.runtime import Runtime
from tailstop_cli.supervisor import routing
from tailstop_cli.supervisor.reaper import Reaper
from tailstop_cli.supervisor.tree import MARK_VARIABLE, ProcessTree
from tailstop_cli.terminal import printable

KILLED_STATUS = 3
POLL_SECONDS = 0.1
FOLLOW_SECONDS = 0.5
WIND_UP_SECONDS = 1.0  # from the kill, in which a program may notice and leave by itself
NOTHING_SEEN = (
    "no model call passed the guard. If the program made any, no ceiling but --max-seconds held them: "
    "it must take its base URL from OPENAI_BASE_URL, ANTHROPIC_BASE_URL or GOOGLE_GEMINI_BASE_URL"
)


def tell(line: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may have closed
        click.echo(printable(f"tailstop: {line}"), err=True)


class Supervisor:
    def __init__(self, runtime: Runtime, say: Callable[[str], None] = tell, ctrl_c_ends: bool = False) -> None:
        self._runtime, self._say, self._ctrl_c_ends = runtime, say, ctrl_c_ends
        self._drive = runtime.guard.driver.run
        self.asked_to_end = 0
        self._program: subprocess.Popen[bytes] | None = None

    def run(self, command: list[str], info: RunInfo) -> int:
        """The status to exit with."""
        ledger = self._runtime.ledger
        if info.ceilings == NO_CEILINGS and not ledger.do(Observe(info, [])).capped:
            raise TailstopError(
                f'no budget covers the task "{info.task}"; give --max-usd, --max-tokens, --max-steps or --max-seconds'
            )
        entry = RunEntry(self._runtime.guard, info)
        refusal, _ = self._drive(entry.start())
        if refusal:
            self._say(f"run {info.id} does not start: {refusal.rule}: {refusal.reason}")
            return KILLED_STATUS
        in_force = ledger.do(Check(info.id)).ceilings.given() or info.ceilings.given()
        ceilings = ", ".join(f"{name} {value:,.10g}" for name, value in in_force.items())
        self._say(f"run {info.id} starts with {ceilings or 'the ceilings of a shared budget'}")
        status, tree = 127, ProcessTree(uuid.uuid4().hex)
        reaper = Reaper(tree.mark, msgspec.json.encode(entry.scope))
        try:
            variables = routing.environment(command, entry.scope, self._runtime.config_file)
            variables[MARK_VARIABLE] = f"{variables.get(MARK_VARIABLE, '')} {tree.mark}".strip()
            with _terminal_restored(), self._signals():
                status = self._watch(self._start(command, variables), entry, tree, reaper)
        finally:
            kill = self._drive(entry.end(f"exit status {status}" if status else None, abandon_holds=not tree.follow()))
            reaper.dismiss()
        self._runtime.flush()
        self._report(info, status, kill)
        return KILLED_STATUS if kill else status

    def _start(self, command: list[str], variables: dict[str, str]) -> subprocess.Popen[bytes]:
        try:
            group = 0 if self._ctrl_c_ends else None  # in a group of its own, the terminal's Ctrl-C passes it by
            self._program = subprocess.Popen(command, env=variables, close_fds=False, process_group=group)
        except OSError as error:
            raise TailstopError(f"cannot start {command[0]}: {error.strerror}") from error
        return self._program

    def _watch(self, program: subprocess.Popen[bytes], entry: RunEntry, tree: ProcessTree, reaper: Reaper) -> int:
        tree.add(program.pid)
        followed = 0.0
        while not (killed := self._is_killed(entry)) and not self.asked_to_end and program.poll() is None:
            if time.monotonic() - followed > FOLLOW_SECONDS:
                reaper.watch(member.pid for member in tree.follow())
                followed = time.monotonic()
            _wait(program, POLL_SECONDS)
        if killed:
            _wait(program, WIND_UP_SECONDS)
        if killed or self.asked_to_end:
            tree.end()
        status = program.wait()
        return 128 - status if status < 0 else status

    def _is_killed(self, entry: RunEntry) -> bool:
        refusal, _ = self._drive(self._runtime.guard.check(entry.scope))
        return refusal is not None and refusal.killed

    @contextlib.contextmanager
    def _signals(self) -> Iterator[None]:
        def end(number: int, _: object) -> None:
            self.asked_to_end = number

        def interrupt(number: int, _: object) -> None:
            if self._program and not _in_foreground():  # else the terminal has sent it to the program too
                self._program.send_signal(number)

        wanted = {
            "SIGTERM": end,
            "SIGHUP": end,
            "SIGINT": end if self._ctrl_c_ends else interrupt,
            "SIGQUIT": interrupt,
        }
        before = {
            number: signal.signal(number, wanted[number.name])
            for number in signal.Signals
            if number.name in wanted and signal.getsignal(number) != signal.SIG_IGN  # as under nohup
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)

    def _report(self, info: RunInfo, status: int, kill: Refusal | None) -> None:
        spent, address = self._runtime.ledger.do(Check(info.id)).spent, collector_address()
        outcome = f"failed with status {status}" if status else "finished"
        dashboard = self._runtime.config_file.current().dashboard_url or (address and address.dashboard_url)
        link = run_page(dashboard, info.id) if dashboard else f"tailstop show {info.id}"
        if not (spent.steps or status or kill):
            self._say(NOTHING_SEEN)
        figures = f"{plural(spent.steps, 'step')}, {money(spent.nanos / NANOS_PER_USD)}"
        self._say(f"{figures}, {f'killed by {kill.rule} ({kill.reason})' if kill else outcome}. {link}")


def _wait(program: subprocess.Popen[bytes], seconds: float) -> None:
    with contextlib.suppress(subprocess.TimeoutExpired):
        program.wait(seconds)


def _in_foreground() -> bool:
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:  # noqa: PTH123
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


@contextlib.contextmanager
def _terminal_restored() -> Iterator[None]:
    """A full-screen program that is killed cannot put the terminal back itself."""
    if not (os.isatty(0) and _in_foreground()):
        yield
        return
    import termios

    settings = termios.tcgetattr(sys.stdin)
    try:
        yield
    finally:
        if _in_foreground():
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, settings)
