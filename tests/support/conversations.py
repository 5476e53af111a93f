"""Runs that are written out call by call, as GenAI spans with their text."""

import json
import secrets
import time

from tests.support.agent_spans import MODEL


class Script:
    """Each call follows the one before, and each prompt carries its agent's whole history."""

    def __init__(self, run_id, task="chat", *, tool_spans=True, text=True):
        self.shared = {"tailstop.run.id": run_id, "tailstop.task": task}
        self.trace, self.root = secrets.token_hex(16), secrets.token_hex(8)
        self.start = self.now = time.time_ns() - 60 * 10**9
        self.tool_spans, self.text = tool_spans, text
        self.spans, self.histories = [], {}

    def says(self, text, inside=None):
        self.histories.setdefault(inside, []).append({"role": "user", "content": text})
        return self

    def step(self, *calls, reply="", inside=None, tokens=1000):
        """A call is a tool, its arguments and its result. It fails if that starts with "Error". All start at once."""
        history = self.histories.setdefault(inside, [])
        asked = [{"function": {"name": tool, "arguments": json.dumps(given)}} for tool, given, _ in calls]
        said = {"role": "assistant", "content": reply, "tool_calls": asked}
        usage = {"gen_ai.request.model": MODEL, "gen_ai.usage.input_tokens": tokens, "gen_ai.usage.output_tokens": 100}
        content = {"gen_ai.input.messages": json.dumps(history[-40:]), "gen_ai.output.messages": json.dumps([said])}
        self._span("chat", usage | (content if self.text else {}), inside)
        self.now += 10**6
        history += [said, *({"role": "tool", "content": result} for _, _, result in calls)]
        for place, (tool, given, result) in enumerate(calls if self.tool_spans else ()):
            content = {"gen_ai.tool.call.arguments": json.dumps(given), "gen_ai.tool.call.result": result}
            values = {"gen_ai.tool.name": tool} | ({"error.type": "tool"} if result.startswith("Error") else {})
            self._span("execute_tool", values | (content if self.text else {}), inside, self.now + place)
        self.now += 2 * 10**6
        return self

    def agent(self, name, inside=None):
        """Starts an agent, and gives what its steps name as `inside`."""
        self.now += 1000
        span = self._span("invoke_agent", {"gen_ai.agent.name": name}, inside, length=10**9)
        self.now += 1000
        return span["spanId"]

    def ended(self):
        root = self._span("", {}, None, self.start, self.now - self.start + 10**9)
        root.update(spanId=self.root, parentSpanId="", attributes=_attributes(self.shared))
        return self.spans

    def _span(self, operation, values, inside, start=None, length=10**6):
        start = start or self.now
        span = {
            "traceId": self.trace,
            "spanId": secrets.token_hex(8),
            "parentSpanId": inside or self.root,
            "name": operation or "request",
            "startTimeUnixNano": str(start),
            "endTimeUnixNano": str(start + length),
            "attributes": _attributes({**self.shared, "gen_ai.operation.name": operation, **values}),
        }
        self.spans.append(span)
        return span


def _attributes(values):
    return [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": value}}
        for key, value in values.items()
    ]


LONG_RESULT = "".join(f"line {number}\n" for number in range(4000)) + "the very end"


def session(run_id="session", **options):
    """Two turns and 80 steps: step 2 is long, 4 has three calls, 70 costs most, and 72 to 79 are one failing call."""
    script = Script(run_id, **options).says("The totals are wrong.")
    script.step(("Read", {"limit": 20, "file_path": "cart.py"}, '{"price": 1.10}'), reply="I will look.")
    script.step(("Bash", {"command": "cat log"}, LONG_RESULT)).step(reply="It is the rounding.").says("Then fix it.")
    script.step(("Grep", {"pattern": "round"}, "cart.py"), ("Bash", {"command": "lint"}, "Error: no lint"),
                ("Read", {"file_path": "tax.py"}, "RATE = 7"))  # fmt: skip
    for step in range(5, 72):
        call = "Edit", {"file_path": f"part_{chr(97 + step % 26)}{step}.py"}, f"changed {step} größe"
        script.step(call, tokens=9000 if step == 70 else 1000)
    for _ in range(8):
        script.step(("Bash", {"command": "pytest"}, "Error: no module named cart"))
    return script.step(reply="I give up.").ended()


def team(run_id="team"):
    """A planner runs three agents side by side, and the second calls a fourth."""
    script = Script(run_id, "team")
    planner = script.agent("planner")
    script.says("Plan a trip.", planner).step(("delegate", {"to": "all"}, "started"), inside=planner)
    workers = {name: script.agent(name, planner) for name in ("flights", "hotels", "cars")}
    workers["prices"] = script.agent("prices", workers["hotels"])
    for turn in range(2):
        for name, worker in workers.items():
            script.step((f"find_{name}", {"page": turn}, f"{name} {turn}"), inside=worker)
    return script.step(reply="Booked.", inside=planner).ended()


def refund(run_id, tools, tokens=1000):
    """A tool whose name ends in "!" fails."""
    script = Script(run_id, "refund").says(f"Refund {run_id}.")
    for tool in tools:
        result = "Error: closed" if tool.endswith("!") else f"{tool} done"
        script.step((tool.rstrip("!"), {"order": run_id}, result), tokens=tokens)
    return script.step(reply="Done.").ended()
