"""Tailstop's spans in the application's own OpenTelemetry backend."""

import sysconfig
from pathlib import Path

import pytest
from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.sampling import ParentBasedTraceIdRatio

import tailstop
from tests.sdk.harness import ROOT, run_python
from tests.sdk.test_export import Backend
from tests.support.collector import Collector
from tests.support.waiting import eventually

ONE_CALL = "from tests.sdk.jobs import call; assert call() == 200"
INSTRUMENT = [Path(sysconfig.get_path("scripts"), "opentelemetry-instrument")]
TEXT = "OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT"


@pytest.fixture(autouse=True)
def _switched_off_afterwards():
    yield
    tailstop.shutdown()


def application(exporter=None, **options):
    provider, exporter = TracerProvider(shutdown_on_exit=False, **options), exporter or InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    tailstop.init(tracer_provider=provider)
    return provider, exporter


def test_the_backend_gets_one_tree_with_a_tools_spans_under_the_tool(home, provider, ask):
    own, backend = application()
    tracer = own.get_tracer("app")

    @tailstop.tool
    def lookup():
        trace.get_current_span().set_attribute("order", 7)
        with tracer.start_as_current_span("SELECT"):
            return "found"

    with tracer.start_as_current_span("request"), tailstop.run("refund") as run:
        run.progress(1)
        with tailstop.agent("clerk"):
            ask()
            lookup()
        cost = run.cost_usd

    spans = {span.name: span for span in backend.get_finished_spans()}
    names = {span.context.span_id: name for name, span in spans.items()}
    assert {name: span.parent and names[span.parent.span_id] for name, span in spans.items()} == {
        "request": None,
        "run refund": "request",
        "invoke_agent clerk": "run refund",
        "chat gpt-4.1": "invoke_agent clerk",
        "execute_tool lookup": "invoke_agent clerk",
        "SELECT": "execute_tool lookup",
    }
    assert len({span.context.trace_id for span in spans.values()}) == 1
    assert spans["execute_tool lookup"].attributes["order"] == 7
    assert spans["chat gpt-4.1"].attributes["gen_ai.usage.cost"] == pytest.approx(cost)
    assert "gen_ai.input.messages" not in spans["chat gpt-4.1"].attributes


def test_nothing_is_copied_unasked(guarded, ask):
    own, backend = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    own.add_span_processor(SimpleSpanProcessor(backend))
    with own.get_tracer("app").start_as_current_span("request"):
        ask()
    assert [span.name for span in backend.get_finished_spans()] == ["request"]


def test_a_sampler_keeps_or_drops_a_run_whole(home, provider, ask):
    _, backend = application(sampler=ParentBasedTraceIdRatio(0.5))
    for number in range(12):
        with tailstop.run(id=f"job-{number}"):
            ask()
    steps, runs = (
        {span.context.trace_id for span in backend.get_finished_spans() if span.name.startswith(kind)}
        for kind in ("chat", "run")
    )
    assert steps == runs
    assert 0 < len(runs) < 12


def test_a_disabled_sdk_stops_all_copies_and_no_ceiling(home, provider, ask, monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    _, backend = application()
    tailstop.init(copy_to=(other := InMemorySpanExporter()))
    with pytest.raises(tailstop.RunKilled), tailstop.run(max_steps=2):
        [tailstop.tool(ask)(f"question {number}") for number in range(3)]
    tailstop.shutdown()
    assert backend.get_finished_spans() == other.get_finished_spans() == ()


@pytest.mark.filterwarnings("ignore")
def test_a_span_processor_that_fails_breaks_no_call(home, provider, ask):
    class Failing(SpanProcessor):
        def on_end(self, span):
            raise RuntimeError("no backend")

    application()[0].add_span_processor(Failing())
    with tailstop.run() as run:
        assert ask().choices
        assert run.steps == 1


def test_a_run_is_found_by_the_trace_that_its_webhook_names(home, provider, ask, receiver):
    with Collector(home, receiver.config + "capture_content: true") as collector:
        own, _ = application(OTLPSpanExporter(f"{collector.url}/v1/traces"))
        serving = own.get_tracer("app").start_as_current_span("request")
        with serving as request, pytest.raises(tailstop.RunKilled), tailstop.run(id="job", max_steps=2):
            [ask(f"question {number}") for number in range(3)]
        trace_id = receiver.wait_for("run.killed")["trace_id"]
        assert trace_id == f"{request.context.trace_id:032x}"
        tailstop.shutdown()
        eventually(lambda: (collector.get("runs/job") or {}).get("steps") == 2)
        assert collector.get(f"runs/{trace_id.upper()}")["id"] == "job"
        assert collector.get("runs")["total"] == 1
        assert collector.get(f"runs/{'1' * 32}") is None


def test_copies_go_where_the_standard_variables_say(home, provider, tmp_path):
    with Backend() as other:
        env = {"TAILSTOP_COPY_TO": "otlp", "OTEL_EXPORTER_OTLP_ENDPOINT": other.url, "PYTHONPATH": str(ROOT)}
        run_python(f"import tailstop; tailstop.init(); {ONE_CALL}", tmp_path, env=env)
    assert other.names == ["chat gpt-4.1"]


@pytest.mark.parametrize(
    ("env", "copied", "with_text"),
    [({}, True, False), ({TEXT: "true"}, True, True), ({"TAILSTOP_COPY_TO": "none"}, False, False)],
)
def test_under_opentelemetry_instrument_text_takes_a_switch(home, provider, tmp_path, env, copied, with_text):
    (home / "tailstop.yaml").write_text("capture_content: true")
    (tmp_path / "own_distro-1.dist-info").mkdir()
    (tmp_path / "own_distro-1.dist-info" / "METADATA").write_text("Name: own-distro\nVersion: 1\n")
    (tmp_path / "own_distro-1.dist-info" / "entry_points.txt").write_text(
        "[opentelemetry_configurator]\nsdk = opentelemetry.sdk._configuration:_OTelSDKConfigurator\n"
    )
    with Backend() as other:
        where = {"OTEL_TRACES_EXPORTER": "otlp_proto_http", "OTEL_EXPORTER_OTLP_ENDPOINT": other.url}
        run_python(ONE_CALL, tmp_path, env={**where, **env, "PYTHONPATH": f"{ROOT}:{tmp_path}"}, prefix=INSTRUMENT)
    assert ("chat gpt-4.1" in other.names) == copied
    assert any(pair.key == "gen_ai.input.messages" for span in other.spans for pair in span.attributes) == with_text
