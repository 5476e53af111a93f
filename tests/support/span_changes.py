"""Ways to vary the spans of `tests.support.agent_spans`."""

import secrets


def with_attributes(span, **values):
    """A value of None takes the attribute away. Underscores in pairs stand for dots."""
    values = {key.replace("__", "."): value for key, value in values.items()}
    kept = [attribute for attribute in span["attributes"] if attribute["key"] not in values]
    added = [
        {"key": key, "value": {"intValue" if isinstance(value, int) else "stringValue": value}}
        for key, value in values.items()
        if value is not None
    ]
    return {**span, "attributes": kept + added}


def unnamed(spans):
    return [with_attributes(span, tailstop__run__id=None) for span in spans]


def child_of(span, **changes):
    return {**span, "spanId": secrets.token_hex(8), "parentSpanId": span["spanId"], **changes}


def http_call(span):
    return with_attributes(child_of(span, name="GET", attributes=[]), http__request__method="GET")


def shifted(span, seconds):
    times = ("startTimeUnixNano", "endTimeUnixNano")
    return {**span, **{key: str(int(span[key]) + int(seconds * 10**9)) for key in times}}
