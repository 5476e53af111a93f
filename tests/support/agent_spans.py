"""Plain GenAI spans of simple runs, as an OTLP JSON body."""

import json
import secrets
import time

MODEL = "gpt-4.1"
STEP_USD = 1000 * 2e-6 + 100 * 8e-6


def run_spans(run_id, steps, *, task="job", ended=True, loop=False, age_seconds=0, **attributes):
    trace, root = secrets.token_hex(16), secrets.token_hex(8)
    start = time.time_ns() - age_seconds * 10**9 - 2 * steps * 10**6
    shared = {"tailstop.run.id": run_id, "tailstop.task": task, **attributes}

    def span(index, values, length=1):
        return {
            "traceId": trace,
            "spanId": secrets.token_hex(8),
            "parentSpanId": root,
            "name": values["gen_ai.operation.name"],
            "startTimeUnixNano": str(start + index * 10**6),
            "endTimeUnixNano": str(start + (index + length) * 10**6),
            "attributes": [
                {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": value}}
                for key, value in {**shared, **values}.items()
            ],
        }

    for step in range(steps):
        usage = {"gen_ai.usage.input_tokens": 1000, "gen_ai.usage.output_tokens": 100}
        yield span(2 * step, {"gen_ai.operation.name": "chat", "gen_ai.request.model": MODEL, **usage})
        page = 0 if loop else step
        call = {"gen_ai.tool.call.arguments": json.dumps({"page": page}), "gen_ai.tool.call.result": f"page {page}"}
        yield span(2 * step + 1, {"gen_ai.operation.name": "execute_tool", "gen_ai.tool.name": "read", **call})
    if ended:
        yield span(0, {"gen_ai.operation.name": "invoke_agent"}, 2 * steps) | {"spanId": root, "parentSpanId": ""}


def body_of(*runs):
    spans = [span for run in runs for span in run]
    return json.dumps({"resourceSpans": [{"scopeSpans": [{"spans": spans}]}]}).encode()


def send(collector, *runs):
    collector.send(body_of(*runs), "application/json")
