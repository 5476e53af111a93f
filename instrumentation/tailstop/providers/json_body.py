"""Reading and editing JSON bodies while touching as little of them as possible."""

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec
from msgspec import Raw

Json = dict[str, Any]
T = TypeVar("T")

IMAGES = {"image", "image_url", "input_image", "computer_screenshot"}
FILES = {"file", "input_file", "input_audio", "document", "video", "audio", "video_url"}
FILES |= {"inlineData", "inline_data", "fileData", "file_data"}
MEDIA = re.compile(b'"(?:%s)"' % "|".join(sorted(IMAGES | FILES)).encode())  # in a message that may hold some

encode = msgspec.json.encode


def reader(kind: type[T]) -> Callable[[bytes | Raw], T]:
    """A decoder that raises ValueError, and takes what providers take though the standard does not."""
    decode = msgspec.json.Decoder(kind, strict=False).decode

    def read(data: bytes | Raw) -> T:
        try:
            try:
                return decode(data)
            except msgspec.ValidationError:
                raise
            except ValueError:
                return decode(_mended(bytes(data)))
        except RecursionError:
            raise ValueError("JSON is nested too deeply") from None

    return read


def _mended(data: bytes) -> bytes:
    """Half a surrogate pair is what a program leaves when it cuts a string in the middle of an emoji."""
    value = json.loads(data.decode("utf-8-sig", errors="replace"), parse_constant=lambda _: None)
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


read_object = reader(Json)
read_fields = reader(dict[str, Raw])
read_list = reader(list[Raw])
read_any: Callable[[bytes | Raw], Any] = reader(object)


def with_field(body: bytes, name: str, value: object, present: bool = True) -> bytes:
    """Where the caller knows that the field has no value, it is spliced in without parsing the rest."""
    key = b'"%s"' % name.encode()
    if present or key in body or not body.startswith(b'{"'):
        return encode(read_fields(body) | {name: value})
    return b"".join((b"{", key, b":", encode(value), b",", memoryview(body)[1:]))


def with_inner_field(body: bytes, outer: str, values: Json) -> bytes:
    if b'"%s"' % outer.encode() not in body:
        return with_field(body, outer, values, present=False)
    fields = read_fields(body)
    inner = read_any(fields[outer]) if outer in fields else None
    return encode(fields | {outer: (inner if isinstance(inner, dict) else {}) | values})


def text_of(content: object) -> str:
    """The text of a string, of a block, or of a list of them."""
    if isinstance(content, str):
        return content
    if isinstance(content, list):
        return "".join(map(text_of, content))
    if isinstance(content, dict) and not content.get("thought"):
        return text_of(content.get("text") or content.get("refusal"))
    return ""


def is_text(block: object) -> bool:
    return not isinstance(block, dict) or "text" in block or "json" in block


def result_text(content: object) -> str:
    """A tool's result. Its other blocks are kept as JSON, so that two screenshots are not one empty result."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        return "".join(map(result_text, content))
    if isinstance(content, dict) and isinstance(text := content.get("text"), str):
        return text
    return encode(content).decode()


def with_text(content: object, text: str) -> object:
    """A result's content with other text, keeping the point up to which the provider is asked to cache."""
    if not isinstance(content, list):
        return text
    marked = [block for block in content if isinstance(block, dict) and "cache_control" in block]
    return [{"type": "text", "text": text, "cache_control": marked[-1]["cache_control"]}] if marked else text
