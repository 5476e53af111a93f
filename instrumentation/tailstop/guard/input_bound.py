"""The most tokens that a request's input can be, as far as the request and the last reported usage show."""

import json
import math
import re
import string
import sys
from operator import itemgetter

from msgspec import Raw

from tailstop.guard.memory import PromptSize
from tailstop.guard.transcript import pieces_of
from tailstop.providers.json_body import FILES, IMAGES, MEDIA, Json, encode, read_any
from tailstop.providers.types import Request

FRAMING_TOKENS = 16
ADVICE_TOKENS = 100  # a nudge or budget pressure is added after the hold is made
TOOL_PROMPT_TOKENS = 600  # providers add their own instructions to a request with tools
IMAGE_TOKENS = 6_000
DOCUMENT_TOKENS = 50_000  # a file, sound or video that is given by its address
BYTES_PER_DOCUMENT_TOKEN = 16  # of one that is given in base64
HELD_CONTEXT_TOKENS = 50_000  # when its size was never reported to us
SERVER_TOOL_TOKENS = 30_000
OUTPUT_MOST_TOKENS = 128_000
UNLIMITED_OUTPUT_TOKENS = 16_000  # for a request that has no limit and can be given none

MOSTLY = 0.9
_SAMPLE_PAIRS = 256
_LONGEST_WORD = 12  # on average, in any language that is written with spaces
_SMALL_LETTERS = string.ascii_lowercase.encode()
# For each letter, those that often follow it in words. They are a third of all pairs, and nearly all pairs of prose.
_FOLLOWERS = {
    "a": "bcdgiklmnprstuvy",
    "b": "aeloruy",
    "c": "acehiklortu",
    "d": "adeiosu",
    "e": "acdefilmnprstvwxy",
    "f": "aefiortu",
    "g": "aehioru",
    "h": "aeiot",
    "i": "acdefglmnorstv",
    "j": "u",
    "k": "ei",
    "l": "adeilostuy",
    "m": "abeimopu",
    "n": "acdeginostuy",
    "o": "cdfklmnoprstuvw",
    "p": "aeiloprtu",
    "q": "u",
    "r": "acdeimnorstuy",
    "s": "acehiopstu",
    "t": "aehilorstuy",
    "u": "acdeglmnprst",
    "v": "aei",
    "w": "aehio",
    "x": "pt",
    "y": "eos",
}
_SOURCES = {"source", "data", "fileUri", "file_uri", "image_url", "file_id", "file_url", "file_data"}
_ESCAPED = re.compile(rb"\\(?<!\\\\)u[0-9a-fA-F]{4}(?: ?\\u[0-9a-fA-F]{4})*")
_INLINE_BYTES = 2000  # anything shorter can only be an address


def _pair_weights() -> bytes:
    """Hundredths of a token for a byte, by the 16-bit number that it makes with the next one."""
    weights = bytearray([100]) * 65536

    def weigh(pair: str, weight: int) -> None:
        weights[int.from_bytes(pair.encode(), sys.byteorder)] = weight

    for first in string.ascii_lowercase:
        weigh(f" {first}", 50)
        weigh(f"{first} ", 50)
        for other in string.punctuation + string.digits + string.ascii_uppercase:
            weigh(first + other, 50)
        for second in string.ascii_lowercase:
            weigh(first + second, 44 if second in _FOLLOWERS.get(first, "") else 125)
    for other in string.punctuation + string.ascii_uppercase + " ":
        weigh(f" {other}", 50)
    return bytes(weights)


_PAIR_WEIGHTS = _pair_weights()


def text_tokens(text: bytes) -> int:
    """No tokenizer makes more than a token of a byte. Only small letters that read like words count for less.

    They count for about half, which is twice what English takes. Random letters, and letters with no breaks between
    words, count in full or nearly so.
    """
    if b"\\u" in text:
        text = _ESCAPED.sub(_unescaped, text)
    size = len(text)
    if size < 4:  # `itemgetter` needs two pairs
        return size
    stride = size // (2 * _SAMPLE_PAIRS) | 1
    pairs = memoryview(text)[: size & ~1].cast("H")[::stride]
    by_pairs = sum(itemgetter(*pairs)(_PAIR_WEIGHTS)) / (100 * len(pairs))
    sample = text[::stride]
    in_words = _LONGEST_WORD * len(sample.translate(None, _SMALL_LETTERS)) / len(sample)
    return math.ceil(size * min(max(by_pairs, 1 - in_words / 2, 0.5), 1))


def _unescaped(found: re.Match[bytes]) -> bytes:
    """Some clients write each character outside ASCII as six bytes, of which the model sees two or three."""
    characters: str = json.loads(b'"%s"' % found[0])
    return characters.encode(errors="surrogatepass")


def measure(request: Request, digests: list[int], last: PromptSize | None) -> PromptSize:
    """`tokens` is the bound. What the last request also had weighs at most what that whole request did."""
    pieces, size = pieces_of(request), len(request.body)
    other_bytes = max(size - sum(map(len, pieces)), 0)
    if last is None:
        guessed = _guess(pieces) + _framing(request, other_bytes)
        return PromptSize(digests, size, other_bytes, guessed, guessed)
    new, old = _divide(pieces, digests, last.digests)
    of_new = _guess(new)
    bound = last.tokens + of_new + max(other_bytes - last.other_bytes, 0) + FRAMING_TOKENS
    if request.tools and digests[0] != last.digests[0]:
        bound += TOOL_PROMPT_TOKENS
    kept = (size - sum(map(len, new))) / (last.size or 1)
    if kept >= MOSTLY or 3 * bound < 2 * size:  # a fresh guess would be little lower, if at all
        return PromptSize(digests, size, other_bytes, bound, int(last.guessed * min(kept, 1)) + of_new)
    guessed = of_new + _guess(old) + _framing(request, other_bytes)
    unexplained = max(last.tokens - last.guessed, 0)
    return PromptSize(digests, size, other_bytes, min(bound, guessed + unexplained), guessed)


def _framing(request: Request, other_bytes: int) -> int:
    return other_bytes + FRAMING_TOKENS + (TOOL_PROMPT_TOKENS if request.tools else 0)


def _divide(pieces: list[Raw], digests: list[int], earlier: list[int]) -> tuple[list[Raw], list[Raw]]:
    """Those that the earlier request lacked, and the others."""
    for shared in len(earlier), len(earlier) - 1:  # it was continued, or only its question has changed
        if digests[:shared] == earlier[:shared]:
            return pieces[shared:], pieces[:shared]
    unmatched = set(earlier)
    new, old = [], []
    for piece, digest in zip(pieces, digests, strict=True):
        if digest in unmatched:
            unmatched.remove(digest)
            old.append(piece)
        else:
            new.append(piece)
    return new, old


def _guess(pieces: list[Raw]) -> int:
    text = b"".join(pieces)
    if not MEDIA.search(text):
        return text_tokens(text)
    return sum(_weigh(read_any(piece)) if MEDIA.search(piece) else text_tokens(bytes(piece)) for piece in pieces)


def _weigh(value: object) -> int:
    if isinstance(value, list):
        return sum(map(_weigh, value))
    if not isinstance(value, dict):
        return text_tokens(str(value).encode()) + 2
    return _media_tokens(value) or sum(len(name) + _weigh(inner) for name, inner in value.items())


def _media_tokens(block: Json) -> int:
    """A block says its kind by its type or, for Gemini and Bedrock, by the name of the object in it."""
    kinds = {name for name, inner in block.items() if isinstance(inner, dict) and inner.keys() & _SOURCES}
    if isinstance(kind := block.get("type"), str) and block.keys() & (_SOURCES | {kind}):
        kinds.add(kind)
    if not kinds & (IMAGES | FILES):
        return 0
    content = encode(block)
    if kinds & IMAGES or b'"image/' in content:
        return IMAGE_TOKENS
    if b'"type":"text"' in content or b'"text":' in content:
        return text_tokens(content)
    if len(content) < _INLINE_BYTES:
        return DOCUMENT_TOKENS
    return max(len(content) // BYTES_PER_DOCUMENT_TOKEN, IMAGE_TOKENS)
