"""One agent, written three times: behind the SDK's hook, the gateway and the MCP guard.

`act` takes one paid action of ten cents in a run, and gives None, or the words of the refusal.
"""

import json

import openai

import tailstop
from tests.support.mcp_client import text_of
from tests.support.provider import Reply

ACTION_USD = 0.10
OUTPUT_TOKENS = 12_500  # ten cents of gpt-4.1
HANG = "hang"


def script(request):
    """The model asks for a search of whatever it was last told."""
    results = [message for message in request.messages if message["role"] == "tool"]  # it ignores a nudge
    topic = (results or request.messages)[-1]["content"].removeprefix("Nothing on ")
    if topic == HANG:
        return Reply(delay=600)
    return Reply(text="", tool_calls=[("search", {"query": topic})], input_tokens=0, fill=True)


class ModelAgent:
    counted_as = "steps"

    def __init__(self, provider, base_url):
        self.provider, self.transcripts = provider, {}
        self.client = openai.OpenAI(base_url=base_url, max_retries=0)

    def began(self):
        return self.provider.calls

    def was_cancelled(self):
        return self.provider.disconnects > 0

    def ask(self, run_id, topic, **options):
        """Each request carries the run's last search and its result, as an agent's would."""
        said = self.transcripts.get(run_id, [{"role": "user", "content": topic}])
        if len(said) > 1:
            said = [*said[:-1], {**said[-1], "content": f"Nothing on {topic}"}]
        reply = self.client.chat.completions.create(model="gpt-4.1", messages=said, max_tokens=OUTPUT_TOKENS, **options)
        asked = reply.choices[0].message
        result = {"role": "tool", "tool_call_id": asked.tool_calls[0].id, "content": ""}
        self.transcripts[run_id] = [*said, json.loads(asked.to_json()), result]


class Hooked(ModelAgent):
    def act(self, run_id, task, topic):
        try:
            with tailstop.run(task, id=run_id):
                self.ask(run_id, topic)
        except tailstop.Refused as refusal:
            return f"{refusal.rule}: {refusal.reason}"


class Proxied(ModelAgent):
    def act(self, run_id, task, topic):
        try:
            self.ask(run_id, topic, extra_headers={"X-Tailstop-Run": run_id, "X-Tailstop-Task": task})
        except openai.RateLimitError as refusal:
            return refusal.message


class ToolUser:
    counted_as = "tool_calls"

    def __init__(self, session, notes):
        self.session, self.notes, self.earlier = session, notes, len(notes.read_text())

    def noted(self):
        return [line.split()[0] for line in self.notes.read_text()[self.earlier :].splitlines()]

    def began(self):
        return sum(note != "cancelled" for note in self.noted())

    def was_cancelled(self):
        return "cancelled" in self.noted()

    def act(self, run_id, task, topic):
        result = self.session.call(HANG if topic == HANG else "lookup", {"order": topic}, run=run_id, task=task)
        return text_of(result) if result.is_error else None
