"""OTLP requests written by hand. Times are seconds after a fixed moment shortly before the tests began."""

import itertools
import json
import time
from base64 import b64encode

from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

JSON, PROTOBUF = "application/json", "application/x-protobuf"
BEGAN_NS = (int(time.time()) - 120) * 10**9
_numbers = itertools.count(1)


def new_trace():
    return f"{next(_numbers):032x}"


def value(given):
    if isinstance(given, dict):
        return {"kvlistValue": {"values": pairs(given)}}
    if isinstance(given, list):
        return {"arrayValue": {"values": [value(item) for item in given]}}
    return {{bool: "boolValue", int: "intValue", float: "doubleValue", str: "stringValue"}[type(given)]: given}


def pairs(attributes):
    return [{"key": key, "value": value(given)} for key, given in attributes.items() if given is not None]


def nanos(seconds):
    return str(BEGAN_NS + round(seconds * 10**9))


def span(trace, start, end, attributes=None, *, parent=None, name="span", failed=False, scope="app", resource=None):
    """`parent` is a span or an id."""
    return {
        "traceId": trace,
        "spanId": f"{next(_numbers):016x}",
        "parentSpanId": parent["spanId"] if isinstance(parent, dict) else parent or "",
        "name": name,
        "startTimeUnixNano": nanos(start),
        "endTimeUnixNano": nanos(end),
        "attributes": pairs(attributes or {}),
        "status": {"code": 2 if failed else 0},
        "_from": (scope, resource or {"service.name": "app"}),
    }


def chat(trace, start, end, tokens=(100, 20), more=None, *, model="gpt-4.1", id=None, parent="f" * 16, **options):
    attributes = {"gen_ai.operation.name": "chat", "gen_ai.request.model": model, "gen_ai.response.id": id}
    if tokens:
        attributes |= {"gen_ai.usage.input_tokens": tokens[0], "gen_ai.usage.output_tokens": tokens[1]}
    return span(trace, start, end, attributes | (more or {}), parent=parent, name="chat", **options)


def tool(trace, start, end, name="search", arguments="{}", result="nothing", more=None, *, parent="f" * 16, **options):
    attributes = {
        "gen_ai.operation.name": "execute_tool",
        "gen_ai.tool.name": name,
        "gen_ai.tool.call.arguments": arguments,
        "gen_ai.tool.call.result": result,
    }
    return span(trace, start, end, attributes | (more or {}), parent=parent, name=f"execute_tool {name}", **options)


def agent(trace, start, end, name="agent", more=None, **options):
    attributes = {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": name}
    return span(trace, start, end, attributes | (more or {}), name=f"invoke_agent {name}", **options)


def guarded(run_id, trace, start, end, tokens=(100, 20), **options):
    more = {"tailstop.guard": "gateway", "tailstop.run.id": run_id, "tailstop.task": "job", "tailstop.cost.nanos": 1000}
    return chat(trace, start, end, tokens, more, **{"parent": None, "scope": "tailstop", **options})


def log(at, attributes, body="", service="cli"):
    record = {"timeUnixNano": nanos(at), "body": value(body), "attributes": pairs(attributes)}
    return record | {"_from": ("events", {"service.name": service})}


def signal_of(items):
    return "logs" if "timeUnixNano" in items[0] else "traces"


def request(items):
    names = ("resourceSpans", "scopeSpans", "spans")
    resources, scopes, listed = ("resourceLogs", "scopeLogs", "logRecords") if signal_of(items) == "logs" else names
    return {
        resources: [
            {
                "resource": {"attributes": pairs(resource)},
                scopes: [
                    {
                        "scope": {"name": scope},
                        listed: [{k: v for k, v in one.items() if k != "_from"} for one in alike],
                    }
                ],
            }
            for (scope, resource), alike in itertools.groupby(items, lambda item: item["_from"])
        ]
    }


def as_json(items):
    return json.dumps(request(items)).encode()


def as_protobuf(items):
    def in_base64(item):
        return item | {key: b64encode(bytes.fromhex(text)).decode() for key, text in item.items() if key.endswith("Id")}

    message = ExportLogsServiceRequest() if signal_of(items) == "logs" else ExportTraceServiceRequest()
    return ParseDict(request([in_base64(item) for item in items]), message).SerializeToString()
