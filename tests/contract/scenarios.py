"""A made-up run, and three ways to play it: behind the SDK, through the gateway, and as plain OTLP spans."""

import contextlib
import http.client
import itertools
import json
import secrets
import time
from dataclasses import dataclass
from urllib.parse import urlsplit

import openai
from opentelemetry import baggage, context, trace
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.sdk.trace.id_generator import IdGenerator

import tailstop
from tests.support.gateway import CHAT
from tests.support.provider import Reply

MODEL = "gpt-4.1"
INPUT_USD, CACHED_USD, OUTPUT_USD = 2e-6, 0.5e-6, 8e-6  # a token
MAX_OUTPUT_TOKENS = 200

# For each source of labels: the attributes that the application sets there, and the labels that they give.
RESOURCE = {"team": "blue", "deployment.environment.name": "prod", "service.version": "1.4.0"}
ATTRIBUTES = {
    "code": {"tailstop.label.tier": "free"},
    "span": {"app.customer_id": "hooli", "user.id": "ada"},
    "baggage": {"tailstop.label.region": "eu"},
}
LABELS = {
    "resource": {"team": "blue", "environment": "prod", "release": "1.4.0"},
    "code": {"tier": "free"},
    "span": {"customer": "hooli", "user": "ada"},
    "baggage": {"region": "eu"},
}


@dataclass(frozen=True)
class Tool:
    name: str
    page: int
    fails: bool = False

    @property
    def result(self):
        return "Error: the service is down" if self.fails else f"Page {self.page} of what {self.name} has. " * 4


@dataclass(frozen=True)
class Step:
    agent: str = ""
    input_tokens: int = 2000  # cached ones included
    cached_tokens: int = 0
    output_tokens: int = 100  # reasoning included
    reasoning_tokens: int = 0
    tools: tuple[Tool, ...] = ()  # what the reply asks for
    fails: bool = False
    seconds: float = 0

    @property
    def usd(self):
        fresh = self.input_tokens - self.cached_tokens
        return fresh * INPUT_USD + self.cached_tokens * CACHED_USD + self.output_tokens * OUTPUT_USD

    def reply(self, number):
        if self.fails:
            return Reply(status=500, text="The server had an error.")
        return Reply(
            text="" if self.tools else f"Answer {number}",
            tool_calls=[(tool.name, {"page": tool.page}) for tool in self.tools],
            input_tokens=self.input_tokens,
            cache_read_tokens=self.cached_tokens,
            output_tokens=self.output_tokens,
            reasoning_tokens=self.reasoning_tokens,
            delay=self.seconds,
        )


@dataclass(frozen=True)
class Scenario:
    steps: tuple[Step, ...]
    named_by: str = "id"  # or "trace", or "session"
    sources: frozenset[str] = frozenset()  # of labels, beside the resource
    task: str = "support"

    @property
    def labels(self):
        return {name: value for source in ("resource", *self.sources) for name, value in LABELS[source].items()}

    def attributes(self, *sources):
        return {key: value for source in sources if source in self.sources for key, value in ATTRIBUTES[source].items()}

    def by_agent(self):
        return [(agent, list(steps)) for agent, steps in itertools.groupby(self.steps, lambda step: step.agent)]


class FreshIds(IdGenerator):
    """Hypothesis seeds `random`, from which OpenTelemetry would draw the same ids in every example."""

    def generate_span_id(self):
        return secrets.randbits(64)

    def generate_trace_id(self):
        return secrets.randbits(128)


def tracer_provider():
    return TracerProvider(resource=Resource(RESOURCE), id_generator=FreshIds(), shutdown_on_exit=False)


def _script(provider, scenario):
    provider.reset(lambda request: scenario.steps[request.number].reply(request.number))


def _converse(agent, steps, ask):
    """An agent's loop. `ask` gives the model's message, or None when the provider failed."""
    messages = [{"role": "user", "content": f"You are {agent or 'alone'}. Find order {secrets.randbelow(10**9)}."}]
    for step in steps:
        limit = max(MAX_OUTPUT_TOKENS, step.output_tokens)
        if message := ask({"model": MODEL, "messages": messages, "max_completion_tokens": limit}):
            calls = zip(message.get("tool_calls") or [], step.tools, strict=True)
            results = [{"role": "tool", "tool_call_id": call["id"], "content": tool.result} for call, tool in calls]
            messages = [*messages, message, *results]


def through_sdk(site, scenario):
    """Each way gives the id that the run must have."""
    _script(site.provider, scenario)
    run_id = secrets.token_hex(16)

    def ask(body):
        with contextlib.suppress(openai.InternalServerError):
            return json.loads(site.client.chat.completions.create(**body).choices[0].message.to_json())

    carried = scenario.attributes("baggage")
    if scenario.named_by == "session":
        carried |= {"session.id": run_id, "tailstop.task": scenario.task, **scenario.attributes("code", "span")}
    with contextlib.suppress(tailstop.RunKilled, openai.APIError), contextlib.ExitStack() as stack:
        for key, value in carried.items():
            stack.callback(context.detach, context.attach(baggage.set_baggage(key, value)))
        if scenario.named_by == "id":
            stack.enter_context(site.tracer.start_as_current_span("job", attributes=scenario.attributes("span")))
            labels = LABELS["code"] if "code" in scenario.sources else {}
            stack.enter_context(tailstop.run(scenario.task, id=run_id, labels=labels))
        elif scenario.named_by == "trace":
            attributes = {"tailstop.task": scenario.task, **scenario.attributes("code", "span")}
            span = stack.enter_context(site.tracer.start_as_current_span("job", attributes=attributes))
            run_id = trace.format_trace_id(span.get_span_context().trace_id)
        for agent, steps in scenario.by_agent():
            with tailstop.agent(agent) if agent else contextlib.nullcontext():
                _converse(agent, steps, ask)
    return run_id


class _Stopped(Exception):
    pass


def through_gateway(site, scenario):
    """The gateway cannot see the caller's resource or spans, so a header and baggage carry their labels."""
    _script(site.provider, scenario)
    run_id = secrets.token_hex(16)
    naming = {
        "id": {"X-Tailstop-Run": run_id},
        "trace": {"traceparent": f"00-{run_id}-{secrets.token_hex(8)}-01"},
        "session": {"X-Tailstop-Session": run_id},
    }
    labels = LABELS["resource"] | (LABELS["code"] if "code" in scenario.sources else {})
    headers = {
        **naming[scenario.named_by],
        "Content-Type": "application/json",
        "X-Tailstop-Task": scenario.task,
        "X-Tailstop-Labels": ",".join(map("=".join, labels.items())),
        "baggage": ",".join(map("=".join, scenario.attributes("span", "baggage").items())),
    }

    def ask(body):
        # The SDK is on in this process, and http.client is the one client that it leaves alone.
        with contextlib.closing(http.client.HTTPConnection(urlsplit(site.gateway.url).netloc)) as connection:
            connection.request("POST", CHAT, json.dumps(body), headers)
            response = connection.getresponse()
            answer = json.load(response)
        if response.status not in (200, 500):
            raise _Stopped
        return answer["choices"][0]["message"] if response.status == 200 else None

    with contextlib.suppress(_Stopped):
        for agent, steps in scenario.by_agent():
            headers.pop("X-Tailstop-Agent", None)
            headers.update({"X-Tailstop-Agent": agent} if agent else {})
            _converse(agent, steps, ask)
    return run_id


def through_otlp(site, scenario):
    """The root span is sent last and alone, as by a run that is still going while its calls are judged."""
    finished = InMemorySpanExporter()
    spans = tracer_provider()
    spans.add_span_processor(SimpleSpanProcessor(finished))
    tracer, run_id = spans.get_tracer("shop"), secrets.token_hex(16)
    # In the past, since a call at the same time as a guard's and with the same usage is taken for a copy of it.
    now_ns = time.time_ns() - round((sum(step.seconds for step in scenario.steps) + 300) * 1e9)
    naming = {"id": {"tailstop.run.id": run_id}, "trace": {}, "session": {"session.id": run_id}}[scenario.named_by]
    shared = {**naming, "tailstop.task": scenario.task, **scenario.attributes("code", "span", "baggage")}

    @contextlib.contextmanager
    def span(operation, attributes, seconds=0):
        nonlocal now_ns
        now_ns += 1_000_000
        named = {"gen_ai.operation.name": operation} if operation else {}
        started = tracer.start_span(operation or "job", attributes=shared | named | attributes, start_time=now_ns)
        with trace.use_span(started):
            yield started
        now_ns += 1_000_000 + round(seconds * 1e9)
        started.end(now_ns)

    def send():
        site.collector.send(encode_spans(finished.get_finished_spans()).SerializeToString())
        finished.clear()

    with contextlib.nullcontext() if scenario.named_by == "session" else span(None, {}) as root:
        for agent, steps in scenario.by_agent():
            own = {"gen_ai.agent.name": agent} if agent else {}
            with span("invoke_agent", own) if agent else contextlib.nullcontext():
                for step in steps:
                    with span("chat", own | _step_attributes(step), step.seconds):
                        pass
                    for tool in step.tools:
                        with span("execute_tool", own | _tool_attributes(tool)):
                            pass
        send()
    if root:
        send()
    return trace.format_trace_id(root.get_span_context().trace_id) if scenario.named_by == "trace" else run_id


def _step_attributes(step):
    if step.fails:
        return {"gen_ai.request.model": MODEL, "error.type": "500"}
    calls = [{"type": "tool_call", "name": tool.name, "arguments": {"page": tool.page}} for tool in step.tools]
    reply = {"role": "assistant", "parts": calls or [{"type": "text", "content": f"Answer {secrets.randbelow(10**9)}"}]}
    return {
        "gen_ai.request.model": MODEL,
        "gen_ai.output.messages": json.dumps([reply]),  # without it, nothing says which tool calls were parallel
        "gen_ai.usage.input_tokens": step.input_tokens,
        "gen_ai.usage.cache_read.input_tokens": step.cached_tokens,
        "gen_ai.usage.output_tokens": step.output_tokens,
        "gen_ai.usage.reasoning.output_tokens": step.reasoning_tokens,
    }


def _tool_attributes(tool):
    return {
        "gen_ai.tool.name": tool.name,
        "gen_ai.tool.call.arguments": json.dumps({"page": tool.page}),
        "gen_ai.tool.call.result": tool.result,
    }
