"""Gemini Interactions, Ollama and Cohere, through their own clients, against fakes in the clients' transports."""

import contextlib
import json

import cohere
import httpx
import httpx2
import ollama
import pytest
from genai_prices import Usage, calc_price
from google import genai

import tailstop

GEMINI, COMMAND = "gemini-2.5-pro", "command-a-03-2025"
WANTS, READ = 3000, 40
QUESTION = [{"role": "user", "content": "Where is order 7?"}]


class Fake:
    """Writes what its limit allows of WANTS tokens. With `tool`, each reply calls that tool."""

    def __init__(self, library=httpx):
        self.library, self.bodies, self.bill_usd, self.tool = library, [], 0.0, None
        self.transport = library.MockTransport(self.handle)

    def handle(self, request):
        self.bodies.append(body := json.loads(request.content or "{}"))
        return self.answer(request.url.path, body)

    @property
    def text(self):
        return f"Try shelf {'abcdefghij'[len(self.bodies) % 10] * 5}."

    def charge(self, model, provider, **counts):
        self.bill_usd += float(calc_price(Usage(**counts), model, provider_id=provider).total_price)

    def stream(self, events, kind, form):
        chunks = (form.format(json.dumps(event)).encode() for event in events)
        return self.library.Response(200, headers={"content-type": kind}, content=chunks)


class Interactions(Fake):
    def answer(self, path, body):
        if not path.endswith("/interactions"):
            return httpx2.Response(200, json=self.stored)
        assert not (body.get("agent") and body.get("generation_config"))
        written = min(WANTS, body.get("generation_config", {}).get("max_output_tokens", WANTS))
        self.charge(GEMINI, "google", input_tokens=READ + 5, cache_read_tokens=30, output_tokens=written)
        usage = {"total_input_tokens": READ, "total_cached_tokens": 30, "total_tool_use_tokens": 5}
        usage |= {"total_output_tokens": written - 10, "total_thought_tokens": 10, "total_tokens": READ + 5 + written}
        head = {"id": f"v1_{len(self.bodies)}", "model": GEMINI, "status": "in_progress"}
        end = head | {"status": "completed" if written == WANTS else "incomplete", "usage": usage}
        call = {"type": "function_call", "id": f"call{len(self.bodies)}", "name": self.tool, "arguments": {}}
        text = {"type": "text", "text": self.text}
        step = call | {"arguments": {"order": 7}} if self.tool else {"type": "model_output", "content": [text]}
        self.stored = end | {"steps": [step]}
        if not body.get("stream"):
            return httpx2.Response(200, json=head if body.get("background") else self.stored)
        delta = {"type": "arguments_delta", "arguments": '{"order": 7}'} if self.tool else text
        events = [
            {"event_type": "interaction.created", "interaction": head},
            {"event_type": "step.start", "index": 0, "step": call if self.tool else {"type": "model_output"}},
            {"event_type": "step.delta", "index": 0, "delta": delta},
            {"event_type": "interaction.completed", "interaction": end},
        ]
        return self.stream(events, "text/event-stream", "data: {}\n\n")

    def connect(self):
        self.client = genai.Client(
            api_key="dummy", http_options={"httpx_client": httpx2.Client(transport=self.transport)}
        )
        return self

    def ask(self, stream, results=0):
        asked = {"input": "Where is order 7?"}
        if results:
            result = {"type": "function_result", "call_id": f"call{results}", "result": "Unknown."}
            asked = {"input": [result], "previous_interaction_id": f"v1_{results}"}
        reply = self.client.interactions.create(model=GEMINI, stream=stream, **asked)
        return list(reply) if stream else reply


class Ollama(Fake):
    def answer(self, path, body):
        written = min(WANTS, body.get("options", {}).get("num_predict", WANTS))
        self.charge("gpt-4.1", "openai", input_tokens=READ, output_tokens=written)
        calls = [{"function": {"name": self.tool, "arguments": {"order": 7}}}] if self.tool else None
        message = {"role": "assistant", "content": "" if calls else self.text, "tool_calls": calls}
        said = {"message": message} if path == "/api/chat" else {"response": self.text}
        end = {"model": body["model"], "done": True, "done_reason": "stop" if written == WANTS else "length"}
        end |= {"prompt_eval_count": READ, "eval_count": written}
        if not body["stream"]:
            return httpx.Response(200, json=end | said)
        end["message"] = {"role": "assistant", "content": ""}
        return self.stream([{"model": body["model"], "done": False} | said, end], "application/x-ndjson", "{}\n")

    def connect(self):
        self.client = ollama.Client("http://models.test", transport=self.transport)
        return self

    def ask(self, stream, results=0):
        call = {"role": "assistant", "tool_calls": [{"function": {"name": "find", "arguments": {"order": 7}}}]}
        turns = [call, {"role": "tool", "tool_name": "find", "content": "Unknown."}] * results
        reply = self.client.chat("gpt-4.1", QUESTION + turns, stream=stream)
        return list(reply) if stream else reply


class OllamaGenerate(Ollama):
    def ask(self, stream):
        reply = self.client.generate("gpt-4.1", "Once", stream=stream)
        return list(reply) if stream else reply


class Cohere(Fake):
    def answer(self, path, body):
        assert "max_completion_tokens" not in body and "stream_options" not in body
        written = min(WANTS, body.get("max_tokens", WANTS))
        self.charge(COMMAND, "cohere", input_tokens=READ, output_tokens=written)
        billed = {"input_tokens": float(READ), "output_tokens": float(written)}
        usage = {"billed_units": billed, "tokens": {"input_tokens": 900.0, "output_tokens": float(written)}}
        end = {"finish_reason": "COMPLETE" if written == WANTS else "MAX_TOKENS"}
        if path == "/v1/chat":
            whole = end | {"text": self.text, "meta": usage}
            events = [{"event_type": "text-generation", "text": self.text}]
            events.append(end | {"event_type": "stream-end", "response": whole})
            streamed = self.stream(events, "application/stream+json", "{}\n")
            return streamed if body["stream"] else httpx.Response(200, json=whole)
        call = self.call(len(self.bodies))
        message = {"tool_calls": [call]} if self.tool else {"content": [{"type": "text", "text": self.text}]}
        if not body["stream"]:
            return httpx.Response(200, json=end | {"id": "c", "usage": usage, "message": message})
        deltas = [("content-delta", {"content": {"text": self.text}})]
        if self.tool:
            start = call | {"function": {"name": self.tool, "arguments": ""}}
            rest = {"function": {"arguments": call["function"]["arguments"]}}
            deltas = [("tool-call-start", {"tool_calls": start}), ("tool-call-delta", {"tool_calls": rest})]
        events = [{"type": kind, "index": 0, "delta": {"message": delta}} for kind, delta in deltas]
        events.append({"type": "message-end", "delta": end | {"usage": usage}})
        return self.stream(events, "text/event-stream", "data: {}\n\n")

    def call(self, number):
        return {"id": f"find_{number}", "type": "function", "function": {"name": "find", "arguments": '{"order": 7}'}}

    def connect(self, kind=cohere.ClientV2):
        self.client = kind("dummy", httpx_client=httpx.Client(transport=self.transport))
        return self

    def ask(self, stream, results=0):
        messages = list(QUESTION)
        for number in range(1, results + 1):
            messages.append({"role": "assistant", "tool_calls": [self.call(number)]})
            messages.append({"role": "tool", "tool_call_id": f"find_{number}", "content": "Unknown."})
        reply = (self.client.chat_stream if stream else self.client.chat)(model=COMMAND, messages=messages)
        return list(reply) if stream else reply


class OldCohere(Cohere):
    def connect(self):
        return super().connect(cohere.Client)

    def ask(self, stream):
        reply = (self.client.chat_stream if stream else self.client.chat)(model=COMMAND, message="Hello")
        return list(reply) if stream else reply


def connected(kind):
    return kind(httpx2 if kind is Interactions else httpx).connect()


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [Interactions, Ollama, OllamaGenerate, Cohere, OldCohere])
def test_the_cost_is_the_bill_and_the_bill_is_under_the_ceiling(guarded, kind, stream):
    fake = connected(kind)
    with pytest.raises(tailstop.RunKilled), tailstop.run("job", id="job", max_usd=0.1):
        for _ in range(20):
            fake.ask(stream)
    assert 0.08 < fake.bill_usd <= 0.1
    assert guarded.state("job").spent.nanos / 1e9 == pytest.approx(fake.bill_usd)
    assert not any(step.get("tailstop.cost.estimated") for step in guarded.steps())


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("kind", [Interactions, Ollama, Cohere])
def test_a_tool_loop_is_seen_and_killed(guarded, kind, stream):
    fake = connected(kind)
    fake.tool = "find"
    with pytest.raises(tailstop.RunKilled, match="find"), tailstop.run("job"):
        for results in range(30):
            fake.ask(stream, results)
    assert len(guarded.tools()) == len(fake.bodies) < 20


@pytest.mark.parametrize(
    "asked", [{"model": GEMINI}, {"agent": "deep-research-preview-04-2026"}], ids=["model", "agent"]
)
def test_a_background_interaction_is_charged_when_it_is_fetched(guarded, asked):
    fake = connected(Interactions)
    with tailstop.run("job", id="job", max_usd=5):
        started = fake.client.interactions.create(input="Research it.", background=True, **asked)
        assert guarded.state("job").spent.nanos == 0 < guarded.state("job").held.nanos
        for _ in range(2):
            assert fake.client.interactions.get(started.id).status == "completed"
        assert guarded.state("job").spent.nanos / 1e9 == pytest.approx(fake.bill_usd)


@pytest.mark.parametrize("kind", [Interactions, Ollama, Cohere])
def test_a_refusal_is_the_clients_own_error(guarded, kind):
    guarded.configure("budgets:\n  - {name: daily, per: team, every: day, max_steps: 1}\n")
    fake = connected(kind)
    with tailstop.run("job", labels={"team": "blue"}):
        fake.ask(False)
        with pytest.raises(Exception, match="daily") as refusal:
            fake.ask(False)
    assert (refusal.value.status_code, len(fake.bodies)) == (402, 1)


@pytest.mark.parametrize("path", ["/api/chat", "/api/generate", "/v1/chat", "/v2/chat", "/v1/interactions"])
def test_an_applications_own_route_of_the_same_name_is_left_alone(guarded, path):
    transport = httpx.MockTransport(lambda request: httpx.Response(200))
    with tailstop.run("job", max_usd=1e-9), contextlib.closing(httpx.Client(transport=transport)) as http:
        body = {"model": "gpt-4.1", "messages": QUESTION, "message": "Hello"}
        assert http.post(f"http://shop.test{path}", json=body).status_code == 200
    assert guarded.steps() == []


def test_claude_behind_a_bedrock_profile_is_charged_its_usage(guarded):
    reply = {
        "model": "claude-opus-4-6",
        "stop_reason": "end_turn",
        "usage": {"input_tokens": 20, "output_tokens": 7000},
    }
    profile = "arn%3Aaws%3Abedrock%3Aeu-west-1%3A123456789012%3Aapplication-inference-profile%2Fk7w2m9q4"
    fake = Fake()
    fake.answer = lambda path, body: httpx.Response(200, json=reply)
    body = {"anthropic_version": "bedrock-2023-05-31", "max_tokens": 100_000, "messages": QUESTION}
    with tailstop.run("job", id="job", max_usd=1), httpx.Client(transport=fake.transport) as http:
        http.post(f"http://bedrock.test/model/{profile}/invoke", json=body)
    assert fake.bodies[0]["max_tokens"] < 40_000
    assert guarded.state("job").spent.nanos / 1e9 == pytest.approx(0.175, rel=0.11)  # a region costs a tenth more
