"""How long `tailstop hook` takes, from the start of its process to its end, with a collector and without one.

`python -m benchmarks.hook`
"""

import json
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.collector import Collector

CALLS = 60


def measure(title: str, url: str) -> None:
    command = [str(Path(sys.executable).with_name("tailstop")), "hook", "claude", "--url", url]
    times, before = [], resource.getrusage(resource.RUSAGE_CHILDREN)
    for number in range(CALLS):
        event = {"hook_event_name": "PostToolUse", "session_id": "session", "tool_name": "Read"}
        call = {"tool_input": {"file_path": f"{number}.py"}, "tool_response": f"line {number}\n" * 1000}
        began = time.perf_counter()
        subprocess.run(command, input=json.dumps(event | call).encode(), stdout=subprocess.DEVNULL, check=True)
        times.append(1000 * (time.perf_counter() - began))
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    cpu = 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / CALLS
    median, p95 = statistics.median(times), statistics.quantiles(times, n=20)[-1]
    print(f"{title}: median {median:.0f} ms, p95 {p95:.0f} ms, least {min(times):.0f} ms, CPU {cpu:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as home:
        with Collector(Path(home)) as collector:
            measure("with a collector", collector.url)
        measure("with none", collector.url)
