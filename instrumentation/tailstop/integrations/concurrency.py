"""Keeps the threads, tasks, greenlets and processes that a run starts in that run."""

import os
import queue
import shlex
import site
import sys
import sysconfig
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping
from contextvars import Context
from functools import cache
from pathlib import Path
from typing import Any

from tailstop import process
from tailstop.errors import log, report_own_fault
from tailstop.integrations import around
from tailstop.sdk import context
from tailstop.sdk.context import Binding, Frame
from tailstop.sdk.errors import KILLED_EXIT_STATUS, KillSignal, RunKilled
from tailstop.sdk.runtime import switch_on

POPEN_ENV_POSITION = 10


def hook(module: Any) -> None:
    match module.__name__:
        case "threading":
            around(module.Thread, "start")(_start_thread)
            if queue.Queue.__module__ == "queue":  # gevent puts a compiled class there, which cannot be hooked
                around(queue.Queue, "_put")(_put)
                around(queue.Queue, "_get")(_get)
        case "concurrent.futures.thread":
            around(module.ThreadPoolExecutor, "submit")(_submit)
        case "concurrent.futures.process":
            around(module.ProcessPoolExecutor, "submit")(_submit)
        case "multiprocessing.process":
            around(module.BaseProcess, "start")(_start_process)
        case "multiprocessing.pool":
            for method in ("apply_async", "_map_async", "imap", "imap_unordered"):
                around(module.Pool, method)(_submit_to_process_pool)
        case "asyncio.base_events":
            around(module.BaseEventLoop, "create_task")(_create_task)
        case "anyio.to_thread":
            around(module, "run_sync")(_run_on_worker_thread)
        case "uvloop":
            around(module.Loop, "create_task")(_create_task)
            around(module.Loop, "subprocess_exec")(_start_on_uvloop)
            around(module.Loop, "subprocess_shell")(_start_on_uvloop)
        case "gevent":
            module.Greenlet.add_spawn_callback(_start_greenlet)
            module.hub.Hub.NOT_ERROR += (KillSignal,)  # else the hub prints its traceback
        case "gevent.threadpool":
            around(module.ThreadPool, "spawn")(_submit)
        case "subprocess" | "gevent.subprocess":
            around(module.Popen, "__init__")(_popen)
        case "os":
            around(module, "_exit")(process.flush_and_exit)
            around(module, "system")(_system)
            around(module, "posix_spawn")(_posix_spawn)
            around(module, "posix_spawnp")(_posix_spawn)
            around(module, "execv")(_exec)
            around(module, "execve")(_exec)


# Pools and processes


class RunJob:
    """A function that takes its submitter's frame with it, to another thread or, pickled, to another process."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function
        self._frame = context.entered()
        self._outranks_context = context.any_tied()  # the function may run in a copy of the context that is wrong

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            with context.inside(self._frame, tied_to=sys._getframe() if self._outranks_context else None):
                return self.__wrapped__(*args, **kwargs)
        except KillSignal as signal:
            return self.killed(signal)

    def killed(self, signal: KillSignal) -> None:
        raise signal

    def __getstate__(self) -> tuple[Any, ...]:
        frame = self._frame
        return self.__wrapped__, frame and (context.encode(frame.scope), frame.stops)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__wrapped__, place = state
        self._frame = place and Frame(context.decode(place[0]), place[1])
        self._outranks_context = False
        switch_on()


class ProcessJob(RunJob):
    def killed(self, signal: KillSignal) -> None:
        sys.exit(KILLED_EXIT_STATUS)


class PoolJob(RunJob):
    def killed(self, signal: KillSignal) -> None:
        raise RunKilled(signal.refusal) from None  # a BaseException would end the worker and hang the pool


def _submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    job = RunJob(function)
    with context.inside(None):  # the workers that this starts outlive the run
        return original(pool, job, *args, **kwargs)


def _submit_to_process_pool(original: Any, pool: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    return original(pool, PoolJob(func), *args, **kwargs)


def _start_process(original: Any, child: Any) -> None:
    child.run = ProcessJob(child.run)
    try:
        original(child)
    finally:
        del child.run


# Tasks and greenlets


def _create_task(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not context.any_tied():
        return original(*args, **kwargs)
    with context.inside(context.entered()):
        return original(*args, **kwargs)


async def _run_on_worker_thread(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not context.any_tied():
        return await original(*args, **kwargs)
    with context.inside(context.entered()):
        return await original(*args, **kwargs)


def _start_greenlet(greenlet: Any) -> None:
    if frame := context.entered():
        if greenlet.gr_context is None:
            greenlet.gr_context = Context()
        greenlet.gr_context.run(Binding, frame)


# Threads


class RunThread:
    """A thread that was started inside a run. It stays there, unless it turns out to be a long-lived worker.

    A worker serves others too, so a kill must not end it: it gets an ordinary error in place of KillSignal.
    """

    def __init__(self, starter: Frame) -> None:
        self._starter, self._run = starter, starter.top_of_run()

    def run(self, work: Callable[[], object], of_library: bool) -> None:
        self._binding = Binding(_for_worker(self._starter), until=self._run) if of_library else Binding(self._starter)
        _this_thread.in_run = self
        try:
            work()
        except KillSignal as signal:
            if self._run.ended_at is not None:  # else the run's block is still there to report it
                log.warning("Tailstop ended the thread %s, because %s", threading.current_thread().name, signal)

    def take_job(self, submitter: Frame | None, submitted_at: float) -> None:
        """A job from a queue belongs to its submitter's run. One from no run is this run's if it came in time.

        A queue can also be a pool of clients that runs take and put back. So a thread leaves a run that is still open
        only if it is a daemon, as workers are, and the submitter's run is open too.
        """
        is_foreign = submitter is not None and self._run not in submitter.outwards()
        is_job = submitter and submitter.top_of_run().ended_at is None and threading.current_thread().daemon
        if is_foreign and self._run.ended_at is None and not is_job:
            return
        if is_foreign:
            frame = submitter
        elif submitter or self._run.ended_at is None or submitted_at < self._run.ended_at:
            frame = self._starter
        else:
            frame = None
        self._binding.frame, self._binding.until = frame and _for_worker(frame), None


_this_thread = threading.local()


def _for_worker(frame: Frame) -> Frame:
    return Frame(frame.scope, stops=False, outer=frame, tool=frame.tool)


def _start_thread(original: Any, thread: Any) -> None:
    if frame := context.entered():
        work, in_run = thread.run, RunThread(frame)
        of_library = thread.daemon and _is_library_thread(thread, starter_file=sys._getframe(2).f_code.co_filename)

        def run_in_frame() -> None:
            del thread.run
            in_run.run(work, of_library)

        thread.run = run_in_frame
    original(thread)


def _is_library_thread(thread: Any, starter_file: str) -> bool:
    """Whether an installed package started it, to run code that is not the application's."""
    work = getattr(thread, "_target", None) or getattr(thread, "function", None) or type(thread).run
    code = getattr(getattr(work, "func", work), "__code__", None)
    return code is not None and all(file.startswith(_library_folders()) for file in (starter_file, code.co_filename))


@cache
def _library_folders() -> tuple[str, ...]:
    packages = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    return (sysconfig.get_path("stdlib"), *site.getsitepackages(), *packages)


def _put(original: Any, jobs: Any, item: Any) -> None:
    """Notes who submitted each item, in step with the queue and under its lock."""
    original(jobs, item)
    submitters = vars(jobs).setdefault("_tailstop_submitters", deque())
    submitters.append((context.entered(), time.monotonic()))
    while len(submitters) > jobs._qsize():  # items were removed by other means
        submitters.popleft()


def _get(original: Any, jobs: Any) -> Any:
    submitters = getattr(jobs, "_tailstop_submitters", None)
    submitter, submitted_at = submitters.popleft() if submitters and len(submitters) >= jobs._qsize() else (None, 0)
    if in_run := getattr(_this_thread, "in_run", None):
        in_run.take_job(submitter, submitted_at)
    return original(jobs)


# Other programs


def _children() -> Any:
    from tailstop.sdk import children  # most programs start none, and `init` must be quick

    return children


def _environment(given: Mapping[Any, Any] | None, folder: Any = None) -> dict[str, str] | None:
    """What a program that is started here gets in place of `given`. None outside a run."""
    if not (context.entered() or context.SCOPE_VARIABLE in os.environ):
        return None
    own = {os.fsdecode(name): os.fsdecode(value) for name, value in (os.environ if given is None else given).items()}
    if own.get(context.SCOPE_VARIABLE) not in (None, os.environ.get(context.SCOPE_VARIABLE)):
        return None  # a supervisor, or a hook further up, has already put it in a run
    try:
        return dict(_children().environment_in_run(own, context.current().scope, Path(os.fsdecode(folder or "."))))
    except Exception:
        report_own_fault("following a child process, which no ceiling will hold")
        return None


def _popen(original: Any, child: Any, /, *args: Any, **options: Any) -> None:
    by_position = len(args) > POPEN_ENV_POSITION
    variables = _environment(args[POPEN_ENV_POSITION] if by_position else options.get("env"), options.get("cwd"))
    if variables is None:
        original(child, *args, **options)
        return
    if by_position:
        args = (*args[:POPEN_ENV_POSITION], variables, *args[POPEN_ENV_POSITION + 1 :])
    else:
        options["env"] = variables
    with context.inside(None):  # it may start a thread that reaps all children
        original(child, *args, **options)
    _children().remember(child)


async def _start_on_uvloop(original: Any, /, *args: Any, env: Any = None, **options: Any) -> Any:
    return await original(*args, env=_environment(env) or env, **options)


def _posix_spawn(original: Any, path: Any, argv: Any, env: Any, /, **options: Any) -> Any:
    return original(path, argv, _environment(env) or env, **options)


def _exec(original: Any, *args: Any, **options: Any) -> Any:
    """`os.spawn*`, `pty.spawn` and pexpect end here too. No gateway of this process can outlive the call."""
    if context.entered():
        _children().warn_once("No ceiling holds a program that a run starts by exec; start it with `subprocess`")
    return original(*args, **options)


def _system(original: Any, command: Any) -> Any:
    """It takes no environment, and changing ours would reach other threads, so the shell sets the variables."""
    if (variables := _environment(None)) is None:
        return original(command)
    changed = [f"{name}={value}" for name, value in variables.items() if os.environ.get(name) != value]
    return original(f"export {shlex.join(changed)}; {os.fsdecode(command)}" if changed else command)
