"""Tailstop switched on in the test's own process, with a look at the spans that it writes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

import tailstop
from tailstop.ledger import GetRuns, Kill
from tailstop.sdk.runtime import runtime

ROOT = Path(__file__).parents[2]
QUESTION = [{"role": "user", "content": "Where is my refund?"}]


class Guarded:
    def __init__(self, home):
        self.home = home
        self._copies = InMemorySpanExporter()
        tailstop.init(copy_to=self._copies)

    def configure(self, text):
        (self.home / "tailstop.yaml").write_text(text)

    def spans(self, having=None, value=None):
        """Each span's attributes, with its name and status, in order of start."""
        runtime().exporter.flush(30)
        spans = sorted(self._copies.get_finished_spans(), key=lambda span: span.start_time)
        found = [
            {**span.attributes, "name": span.name, "trace_id": span.context.trace_id, "failed": not span.status.is_ok}
            | {"end_ns": span.end_time}
            for span in spans
        ]
        return [span for span in found if having is None or (having in span and value in (None, span[having]))]

    def steps(self):
        return self.spans("gen_ai.request.model")

    def tools(self):
        return self.spans("gen_ai.tool.name")

    def marks(self, kind):
        return [span["tailstop.mark.name"] for span in self.spans("tailstop.mark", kind)]

    def ends(self):
        return self.spans("tailstop.run.boundary", "end")

    def state(self, run_id):
        return runtime().ledger.do(GetRuns([run_id]))[run_id]

    def kill(self, run_id):
        runtime().ledger.do(Kill(run_id, reason="a person said so"))


def values(spans, key):
    return [span.get(key) for span in spans]


def run_python(source, folder, *arguments, env=None, prefix=()):
    script = folder / "job.py"
    script.write_text(textwrap.dedent(source))
    command = [*prefix, sys.executable, script, *map(str, arguments)]
    done = subprocess.run(command, env={**os.environ, **(env or {})}, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done
