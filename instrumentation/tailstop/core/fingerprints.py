"""Text as 63-bit numbers that are equal when the text says the same. 0 means missing or redacted.

The text is not kept, so a fingerprint carries all that the loop facts need to know of it. Its top bits are flags, the
next 29 or 30 are a hash of the whole text, and the lowest 30 are its gist, which texts share that are nearly the same.
"""

import re
import string
from zlib import crc32

import msgspec
from xxhash import xxh3_64_intdigest

from tailstop.core.noise import without_counter, without_names, without_noise, without_numbers

GIST = (1 << 30) - 1

# Of a result. Its gist leaves out what it quotes from the arguments and, for a failure, paths and ids.
FAILED = 1 << 62
TERSE = 1 << 61  # a word or two, such as "ok" or "in stock"
SHORT = 1 << 60  # a line, such as "Clicked the button", which says little of what the call did
COMPLAINT = 1 << 59  # it starts with "Error:", which may be a failure or the data, but is no receipt

# Of a message. Its gist leaves out the count that it opens with, or else all of its numbers.
NUMBERED = 1 << 62
PAGE = 1 << 61  # it has several lines, and is no note in markup

# Of arguments. Their gist has two parts.
SLEEPS = 1 << 62
PAYLOAD = 1 << 61  # they carry content, as those of an edit or a write do
EXEMPT = 1 << 60  # `loops.exempt` names them
_FIXED = (1 << 12) - 1  # a hash of the fields that are not free text
_WORDS = GIST - _FIXED  # a Bloom filter of the words of those that are

_HASH = COMPLAINT - 1
_TERSE_LETTERS = 12
_SHORT_CHARACTERS = 60
_PAYLOAD_CHARACTERS = 200
_PAYLOAD_TEXTS = 3
_QUOTING_BYTES = 1000  # a longer result is not searched for the arguments
_NOTE_BYTES = 4000  # a longer message is its own gist
_FRAME_CHARACTERS = 400  # at each end of a result, where a harness states the exit code

_EXIT_CODE = re.compile(
    r"""^(?:[\w ]{0,24}\ )?exit(?:ed)?(?:\ with)?(?:\ exit)?\ (?:code|status):?\ (-?\d+)\.?$
    | ^<returncode>(-?\d+)< | [{,]\s?["'](?:exit_?code|returncode)["']:\ ?(-?\d+)""",
    re.VERBOSE | re.MULTILINE,
)
_ERROR_OBJECT = re.compile(r"""["'](?:error|is_?error|ok|success|status)["']""", re.IGNORECASE)
_PYTHON_ERROR = re.compile(r"\{'(?:error': (?:['\"{][^'\"}]|True)|(?:ok|success)': False|status': 'error')")
_SLEEP = re.compile(r"\bsleep\b", re.IGNORECASE)
_PROSE = re.compile(r"(?:[^\W\d]++(?:[-'\u2019](?=\w)|[,.:?!]?+(?: |$)|[\u3001\u3002\uff01\uff0c\uff1f]))++")
_WORD = re.compile(r"[\u3040-\u9fff]{2}|[^\W_]+")  # Chinese and Japanese have no spaces
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # without these, UTF-8 has one byte for each character
_NOT_LETTERS = _CONTINUATIONS + (string.punctuation + string.whitespace).encode()
_PLACEHOLDERS = frozenset({"[redacted]", "<redacted>", "redacted", "[masked]", "<masked>", "[filtered]", "***"})

_canonical_json = msgspec.json.Encoder(order="sorted", enc_hook=repr).encode


def of_text(text: str | None) -> int:
    """A user's message or a model's reply. Blank text is missing."""
    return of_request(text) if text and not _is_redacted(text) else 0


def of_request(text: str) -> int:
    """What a guard sees a model being asked. A part that is blacked out there is so for the model too."""
    if not text or text.isspace():
        return 0
    data = without_noise(_bytes(text).strip())
    if rest := without_counter(data):
        return NUMBERED | _joined(data, rest)
    is_page = data.find(b"\n") >= 0 and data[:1] != b"<"
    return PAGE * is_page | _joined(data, without_numbers(data) if len(data) <= _NOTE_BYTES else data)


def of_arguments(arguments: object) -> int:
    """JSON text and the object that it stands for are equal, whatever the spacing and the order of keys."""
    arguments = parsed(arguments)
    text = _as_text(arguments)
    if not text or _is_redacted(text):
        return 0
    whole = xxh3_64_intdigest(_bytes(text)) & _HASH or 1
    if "leep" in text and _SLEEP.search(text):
        whole |= SLEEPS
    if len(text) > _PAYLOAD_CHARACTERS or "\\n" in text or "\n" in text:
        return whole | PAYLOAD
    if type(arguments) is not dict:
        return whole
    texts = {key: value for key, value in arguments.items() if type(value) is str}
    if len(texts) >= _PAYLOAD_TEXTS:
        return whole | PAYLOAD
    free = {key: value for key, value in texts.items() if _is_free_text(value)}
    if not free:
        return whole & ~_WORDS or 1
    gist = crc32(_canonical_json({key: value for key, value in arguments.items() if key not in free})) & _FIXED
    for word in _WORD.findall(" ".join(free.values()).lower()):
        gist |= 1 << 12 + crc32(word.encode()) % 18
    return whole & ~GIST | gist


def has_free_text(arguments: int) -> bool:
    return arguments & _WORDS != 0


def rewords(one: int, other: int) -> bool:
    """Whether two calls' arguments differ only in free text, and that has a word in common."""
    return one & _FIXED == other & _FIXED and one & other & _WORDS != 0


def of_result(result: object, failed: bool = False, arguments: object = None) -> int:
    """A tool's result or error, without what differs each time. An empty result is a result; an empty error is not."""
    text = _as_text(result)
    if text is None or _is_redacted(text) or (failed and not text):
        return 0
    text = text.strip()
    data = gist = without_noise(_bytes(text))
    if len(data) <= _QUOTING_BYTES and type(given := parsed(arguments)) is dict:
        for value in given.values():
            if type(value) is str and len(value) > 2:
                gist = gist.replace(_bytes(value), b"")
    if failed or _states_failure(text):
        return FAILED | _joined(data, without_names(gist))
    flags = COMPLAINT if text[:6].lower() == "error:" else 0
    if len(gist) <= 3 * _SHORT_CHARACTERS and len(gist.translate(None, _CONTINUATIONS)) <= _SHORT_CHARACTERS:
        flags |= TERSE if len(gist.translate(None, _NOT_LETTERS)) <= _TERSE_LETTERS else SHORT
    return flags | _joined(data, gist)


def of_error(text: str) -> int:
    """What is the same in errors of one kind: the first line, less its names and numbers."""
    line = without_noise(_bytes(text.strip().partition("\n")[0][:_FRAME_CHARACTERS]))
    return xxh3_64_intdigest(without_numbers(without_names(line))) & GIST or 1


def is_failure(result: int) -> bool:
    """Whether the result with this fingerprint says that its call failed."""
    return result >= FAILED


def parsed(arguments: object) -> object:
    """What JSON text stands for. Anything else is given back as it is."""
    if isinstance(arguments, str):
        try:
            return msgspec.json.decode(arguments)
        except (ValueError, RecursionError):
            return arguments
    return arguments


def _states_failure(text: str) -> bool:
    """An exit code other than 0, or an object that reports an error. Text that only reads like an error is data."""
    frame = text if len(text) <= 2 * _FRAME_CHARACTERS else f"{text[:_FRAME_CHARACTERS]}…{text[-_FRAME_CHARACTERS:]}"
    if frame[:1] == "{" and _ERROR_OBJECT.search(frame):
        found = parsed(text)
        if _reports_error(found) if isinstance(found, dict) else _PYTHON_ERROR.match(text):
            return True
    code = _EXIT_CODE.search(frame.lower()) if "xit" in frame or "returncode" in frame else None
    return code is not None and any(digits and digits != "0" for digits in code.groups())


def _reports_error(found: dict[str, object]) -> bool:
    """A record with many fields may hold an error as its data, as that of a crash or of a failed job does."""
    if found.get("ok") is False or found.get("success") is False or found.get("isError") is True:
        return True
    is_error = bool(found.get("error")) or found.get("status") == "error"
    return is_error and (next(iter(found)) == "error" or len(found) <= 3) and "id" not in found


def _is_free_text(value: str) -> bool:
    return (" " in value or not value.isascii()) and _PROSE.fullmatch(value) is not None


def _joined(whole: bytes, gist: bytes) -> int:
    number = xxh3_64_intdigest(whole) & _HASH
    return (number if gist is whole else number & ~GIST | xxh3_64_intdigest(gist) & GIST) or 1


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
