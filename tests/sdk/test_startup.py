import subprocess
import sys
import sysconfig
from pathlib import Path

from tailstop.export import deliver_spooled
from tailstop.ledger import Ceilings, RunInfo
from tailstop.sdk.children import python_environment
from tailstop.sdk.runs import RunEntry
from tailstop.sdk.runtime import drive, runtime
from tests.sdk.harness import ROOT, run_python
from tests.sdk.test_export import Backend
from tests.support.collector import Collector

TAILSTOP = [sys.executable, "-m", "tailstop_cli"]
ONE_CALL = "from tests.sdk.jobs import call; assert call() == 200"


def steps_left_in_the_spool():
    with Backend() as collector:
        deliver_spooled(collector.accept)
    return collector.names.count("chat gpt-4.1")


def test_instrument_guards_an_unchanged_program_and_keeps_its_sitecustomize(home, provider, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("OWN = True")
    source = f"import sitecustomize; assert sitecustomize.OWN; {ONE_CALL}"
    run_python(source, tmp_path, env={"PYTHONPATH": f"{tmp_path}:{ROOT}"}, prefix=[*TAILSTOP, "instrument", "--"])
    assert steps_left_in_the_spool() == 1


def test_instrument_names_a_missing_program_and_a_python_without_tailstop(home):
    missing = subprocess.run([*TAILSTOP, "instrument", "--", "no-such-program"], capture_output=True, text=True)
    assert (missing.returncode, "Cannot start 'no-such-program'" in missing.stderr) == (1, True)
    bare = Path(sys.executable).resolve()
    script = "import sys; sys.exit(7)"
    other = subprocess.run([*TAILSTOP, "instrument", "--", bare, "-s", "-c", script], capture_output=True, text=True)
    assert other.returncode == 7
    assert "not guarded" in other.stderr or sys.prefix == sys.base_prefix


def test_opentelemetry_instrument_finds_the_entry_point(home, provider, tmp_path):
    program = Path(sysconfig.get_path("scripts"), "opentelemetry-instrument")
    run_python(ONE_CALL, tmp_path, env={"PYTHONPATH": str(ROOT)}, prefix=[program])
    assert steps_left_in_the_spool() == 1


def test_a_supervised_program_that_swallows_everything_gets_no_more_calls(guarded, provider, tmp_path):
    entry = RunEntry(runtime().guard, RunInfo("job", "batch", ceilings=Ceilings(max_steps=4)))
    drive(entry.start())
    source = """
        import os, subprocess
        from tests.sdk.jobs import call
        for number in range(12):
            try:
                call(number)
            except BaseException:
                pass
        print(subprocess.check_output("echo $OPENAI_BASE_URL", shell=True, text=True))
    """
    variables = python_environment(entry.scope, {"PYTHONPATH": str(ROOT)})
    assert "/t/run=job,task=batch/openai" in run_python(source, tmp_path, env=variables).stdout
    assert provider.calls == 4
    assert drive(entry.end()).killed


def test_the_applications_tracer_provider_is_left_alone_and_exiting_workers_lose_nothing(home, provider, tmp_path):
    source = """
        import os, sys
        import tailstop
        assert not {"msgspec", "wrapt"} & set(sys.modules)
        tailstop.init()
        assert not {"duckdb", "fastapi", "aiohttp", "genai_prices", "sqlite3", "google.protobuf"} & set(sys.modules)

        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider, export, sampling
        from tests.sdk.jobs import call

        own = TracerProvider(sampling.TraceIdRatioBased(0.1))
        own.add_span_processor(export.SimpleSpanProcessor(export.ConsoleSpanExporter()))
        trace.set_tracer_provider(own)
        with tailstop.run("support"):
            for number in range(20):
                call(number)
            for _ in range(3):
                if (pid := os.fork()) == 0:
                    call(os.getpid())
                    os._exit(0)
                os.waitpid(pid, 0)
        assert trace.get_tracer_provider() is own
    """
    done = run_python(source, tmp_path, env={"PYTHONPATH": str(ROOT)})
    assert (done.stdout, steps_left_in_the_spool()) == ("", 23)


IMPORTS_OF_OUR_THREADS = """
import contextlib, sys, threading, time, tailstop, tailstop.process

def note(event, arguments):
    if event == "import" and threading.current_thread() is not threading.main_thread():
        imports.append((arguments[0], tailstop.process._import_lock.locked()))

imports = []
sys.addaudithook(note)
with contextlib.suppress(tailstop.RunKilled), tailstop.run("job", max_seconds=0.2):
    while not {"standardwebhooks", "tailstop.export.otlp"} <= {name for name, _ in imports}:
        time.sleep(0.05)
tailstop.shutdown()
assert [name for name, forks_wait in imports if not forks_wait] == []
"""


def test_a_fork_waits_for_every_import_that_our_threads_make(home, receiver, tmp_path):
    (tmp_path / "tailstop.yaml").write_text(receiver.config)
    with Collector(home):
        subprocess.run([sys.executable, "-c", IMPORTS_OF_OUR_THREADS], cwd=tmp_path, check=True, timeout=60)
