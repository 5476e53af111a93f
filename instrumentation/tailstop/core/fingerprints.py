"""Text as 63-bit numbers that are equal when the text says the same. 0 means missing or redacted.

A result's text is not kept, so its fingerprint also carries what the loop facts need to know about it.
"""

import re
import string
from contextlib import suppress

import msgspec
from xxhash import xxh3_64_intdigest

from tailstop.core.noise import without_names, without_noise

READS_AS_ERROR = 1 << 62
CONFIRMS = 1 << 61  # "ok", "12 passed" or silence, which good work gets again and again
TERSE = 1 << 60  # a short answer such as "in stock", which many questions share
GIST = (1 << 30) - 1  # these bits are equal for errors that differ only in ids and paths
_HASH = TERSE - 1

_EDGE_BYTES = 160  # how much of a text's start and end is searched for noise
_TONE_BYTES = 60  # and how much is read for its tone
_ERROR = re.compile(
    r"""\s*(?:
        (?:[\w.]*(?:Error|Exception)|error|fatal)\b
        | (?:ERROR|FATAL|Fehler|Erreur|Errore|Erro|Fout|Błąd|Ошибка|Помилка|错误|錯誤|エラー|오류)\ ?[:\uff1a]
        | Traceback\ \( | An\ error\ occurred | Failed\ to\  | <tool_use_error>
        | \{\s*["'](?:
            error["']\s*:\s*(?:["'{]\s*[^"'}\s]|true|True)
            | (?:ok|success)["']\s*:\s*[Ff]alse
            | status["']\s*:\s*["']error["']
        )
    )""",
    re.VERBOSE,
)
_GOOD_WORDS = frozenset(
    b"ok success successful successfully succeeded done passed pass completed accepted queued sent saved written wrote"
    b" created added inserted updated edited applied moved renamed deleted removed recorded".split()
)
_BAD_WORDS = frozenset(b"no not nothing empty fail fails failed failing failure failures error errors []".split())
_NO_FAULTS = re.compile(
    rb"\b(?:0|no) (?:fail|error|issue|problem|warning|violation)\w*"
    rb"|(?:fail|error|warning)\w* +(?:0|null|none|false|\[\])(?!\S)"
)
_PUNCTUATION = string.punctuation.translate(str.maketrans("", "", "[]_")).encode()
_WORDS_APART = bytes.maketrans(_PUNCTUATION, b" " * len(_PUNCTUATION))
_PLACEHOLDERS = frozenset({"[redacted]", "<redacted>", "redacted", "[masked]", "<masked>", "[filtered]", "***"})

_canonical_json = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode


def of_text(text: str | None) -> int:
    """A user's message or a model's reply. Blank text is missing."""
    return of_request(text) if text and not _is_redacted(text) else 0


def of_request(text: str) -> int:
    """What a guard sees a model being asked. A part that is blacked out there is so for the model too."""
    return _hash(_steady(text)) if text and not text.isspace() else 0


def of_arguments(arguments: object) -> int:
    """JSON text and the object that it stands for are equal, whatever the spacing and the order of keys."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = msgspec.json.decode(arguments)
    text = _as_text(arguments)
    return 0 if not text or _is_redacted(text) else _hash(_bytes(text))


def of_result(result: object, failed: bool = False, arguments: object = None) -> int:
    """A tool's result or error, without what differs each time. An empty result is a result; an empty error is not."""
    text = _as_text(result)
    if text is None or _is_redacted(text) or (failed and not text):
        return 0
    data = _steady(text)
    if failed or _ERROR.match(text, 0, _TONE_BYTES):
        return READS_AS_ERROR | _hash(data) & ~GIST | _hash(without_names(data)) & GIST
    return _tone(data, terse=min(len(text), len(data)) <= _TONE_BYTES) | _hash(data)


def is_failure(result: int) -> bool:
    """Whether the result with this fingerprint says that its call failed."""
    return result >= READS_AS_ERROR


def _steady(text: str) -> bytes:
    data = _bytes(text).strip()
    return without_noise(data, _edges(data, _EDGE_BYTES))


def _edges(data: bytes, size: int) -> bytes:
    return (data if len(data) <= 2 * size else data[:size] + b" " + data[-size:]).lower()


def _tone(data: bytes, terse: bool) -> int:
    words = _edges(data, _TONE_BYTES).translate(_WORDS_APART).split()
    if not _BAD_WORDS.isdisjoint(words):
        words = _NO_FAULTS.sub(b"", b" ".join(words)).split()
    if not _BAD_WORDS.isdisjoint(words):
        return 0
    if not words or not _GOOD_WORDS.isdisjoint(words):
        return CONFIRMS
    return TERSE if terse else 0


def _as_text(value: object) -> str | None:
    if value is None or isinstance(value, str):
        return value
    try:
        return _canonical_json(value).decode()
    except (TypeError, ValueError, RecursionError):
        return None


def _is_redacted(text: str) -> bool:
    """Texts with a part blacked out may have differed in just that part."""
    return "REDACTED" in text or (len(text) <= 10 and text.lower() in _PLACEHOLDERS)


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogatepass")


def _hash(data: bytes) -> int:
    return xxh3_64_intdigest(data) & _HASH or 1
