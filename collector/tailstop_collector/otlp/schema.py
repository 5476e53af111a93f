"""The parts of OTLP's protobuf messages that are read, declared so that one fault cannot spoil a whole request.

Text is declared as bytes, since a parser refuses invalid UTF-8. So are spans, which are then parsed each on its own,
and nested values, since Arrow has no recursive types.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

# A field's name, number and type; a type in a list is repeated.
MESSAGES: dict[str, list[tuple[str, int, str | list[str]]]] = {
    "Value": [
        ("text", 1, "bytes"),
        ("flag", 2, "bool"),
        ("integer", 3, "int64"),
        ("real", 4, "double"),
        ("array", 5, "bytes"),
        ("map", 6, "bytes"),
        ("data", 7, "bytes"),
    ],
    "Pair": [("key", 1, "bytes"), ("value", 2, "Value")],
    "Array": [("values", 1, ["Value"])],
    "Map": [("attributes", 1, ["Pair"])],  # a resource has this shape too
    "Event": [("time_ns", 1, "fixed64"), ("name", 2, "bytes"), ("attributes", 3, ["Pair"])],
    "Status": [("message", 2, "bytes"), ("code", 3, "int32")],
    "Span": [
        ("trace_id", 1, "bytes"),
        ("span_id", 2, "bytes"),
        ("parent_id", 4, "bytes"),
        ("name", 5, "bytes"),
        ("start_ns", 7, "fixed64"),
        ("end_ns", 8, "fixed64"),
        ("attributes", 9, ["Pair"]),
        ("events", 11, ["bytes"]),
        ("status", 15, "Status"),
    ],
    "Log": [
        ("time_ns", 1, "fixed64"),
        ("body", 5, "Value"),
        ("attributes", 6, ["Pair"]),
        ("trace_id", 9, "bytes"),
        ("span_id", 10, "bytes"),
        ("observed_ns", 11, "fixed64"),
        ("event_name", 12, "bytes"),
    ],
    # Traces and logs are wrapped alike.
    "Scope": [("name", 1, "bytes")],
    "ScopeItems": [("scope", 1, "Scope"), ("items", 2, ["bytes"])],
    "ResourceItems": [("resource", 1, "Map"), ("scopes", 2, ["ScopeItems"])],
    "Request": [("resources", 1, ["ResourceItems"])],
}


def _describe() -> descriptor_pb2.FileDescriptorProto:
    file = descriptor_pb2.FileDescriptorProto(name="tailstop_otlp.proto", syntax="proto3")
    for name, fields in MESSAGES.items():
        message = file.message_type.add(name=name)
        for field_name, number, declared in fields:
            field = message.field.add(name=field_name, number=number)
            field.label = field.LABEL_OPTIONAL if isinstance(declared, str) else field.LABEL_REPEATED
            kind = declared if isinstance(declared, str) else declared[0]
            if kind in MESSAGES:
                field.type, field.type_name = field.TYPE_MESSAGE, f".{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
            if name == "Value":
                field.oneof_index = 0
        if name == "Value":
            message.oneof_decl.add(name="kind")
    return file


FILE = descriptor_pool.DescriptorPool().AddSerializedFile(_describe().SerializeToString())


def message(name: str) -> Any:
    return message_factory.GetMessageClass(FILE.message_types_by_name[name])
