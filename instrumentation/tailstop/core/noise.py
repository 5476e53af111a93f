"""Takes out of a text what differs each time that the same thing happens.

Noise is known by its form and its place, in any language: a time, an id near the start or the end, or a long number in
a footer. Other numbers stay, since counts, offsets and percentages are how progress shows.
"""

import re

MAX_BYTES = 65_536  # in longer text, only the edges are searched
EDGE_BYTES = 160  # where a header or a footer is
MAX_IDS = 4  # at one edge; more of them are a list, and so the data

_TIME = re.compile(
    rb"""[0-9](?<![\w.][0-9])(?:
        [0-9.]*+(?:m[0-9.]++)?\ ?(?:m?s|\xc2\xb5s|(?:[Mm]illi)?[Ss]e[ck][a-z]*|\xe7\xa7\x92)(?!\w)
        | [0-9]?:[0-9]{2}:[0-9]{2}[0-9.,]*
        | [0-9-]{9}[Tt][0-9:.]{8,}
    )""",
    re.VERBOSE,
)
_HEX_ID = re.compile(rb"[0-9a-f](?<![^\W_].)(?:x|(?<=[a-f])|(?=[0-9]*+[a-f-]))[0-9a-f]{5,}+(?:-[0-9a-f]{4,}+)*+(?!\w)")
_MIXED_ID = re.compile(rb"\b(?=[a-zA-Z_]*+[0-9]++[a-zA-Z]++[0-9])\w{8,}")
# The value of a field that holds an id or a time, such as `pid`, `requestId` or `duration_ms`.
_FIELD = re.compile(
    rb"""(?:id(?<![a-oq-z]id)|ID|Id|ts(?<![a-z]ts)|ms(?<![a-z]ms)|Ms|seconds|time|timestamp|duration|elapsed|latency|took)
    \\?["']?\s?[:= \#]\s?\\?["']?(?:[0-9a-f]{6}|[a-zA-Z_.+-]{0,40}[0-9])[\w.+-]*""",
    re.VERBOSE,
)
_TEMPORARY = re.compile(rb"/tmp/tmp[\w.]+")
_FOOTER = re.compile(rb"\n(?:<([\w-]+)>.*</\1>|[\[(][^\n]*[\])])$", re.DOTALL)
_LONG_NUMBER = re.compile(rb"[0-9][0-9,]{3,}")
_COUNTER = re.compile(rb"[^0-9\n]{0,16}[0-9]+(?=[.:/\])][^0-9].{30}|/[0-9]+.{30})", re.DOTALL)
_WORDS_APART = bytes.maketrans(b"\"'`,:;=()[]{}<>", b" " * 15)
_DIGITS = b"0123456789"

# Those patterns are slow, so each runs only where a translation of the text, which is fast, hints at a match.
_TIME_SHAPES = bytes.maketrans(b"123456789mM:S\xc2\xe7", b"000000000ssssss")
_HEX_SHAPES = bytes.maketrans(b"123456789abcdef", b"0" * 15)
_WORD_SHAPES = bytes.maketrans(b"123456789=IDMSTP", b"000000000:idmstp")
_MIXED_HINT = re.compile(rb"0[a-zA-Z]++0")
_FIELD_HINT = re.compile(rb"0(?:(?<=id0|ts0|ms0)|(?<=onds0|time0|tamp0|tion0|psed0|ency0|took0))")


def without_noise(text: bytes) -> bytes:
    edges = text if len(text) <= 2 * EDGE_BYTES else text[:EDGE_BYTES] + b"\n" + text[-EDGE_BYTES:]
    patterns = _hinted_ids(edges)
    if edges.translate(_TIME_SHAPES, b" ").find(b"0s") >= 0:
        if len(text) > MAX_BYTES:
            patterns.append(_TIME)
        elif edges is text or _TIME.search(edges):  # a log has a time on each line
            text = _TIME.sub(b"#", text)
    if text[-1:] in b">])" and (footer := _FOOTER.search(text, max(0, len(text) - 2 * EDGE_BYTES))):
        text = text[: footer.start()] + _LONG_NUMBER.sub(b"#", footer[0])
    if not patterns:
        return text
    # The edges are cut at the ends of lines, so that an id of another length does not move the cuts.
    start = text.find(b"\n", EDGE_BYTES, 2 * EDGE_BYTES)
    end = text.rfind(b"\n", -2 * EDGE_BYTES, -EDGE_BYTES)
    start, end = EDGE_BYTES if start < 0 else start, len(text) - EDGE_BYTES if end < 0 else end
    if end <= start + EDGE_BYTES:
        return _without_ids(text, patterns)
    return _without_ids(text[:start], patterns) + text[start:end] + _without_ids(text[end:], patterns)


def without_names(error: bytes) -> bytes:
    """Paths, addresses and ids, with which one error repeats whatever was asked."""
    if len(error) > MAX_BYTES:
        return error
    words = error.translate(_WORDS_APART).split()
    return b" ".join([word for word in words if word.isalpha() or not _is_name(word)])


def without_counter(message: bytes) -> bytes | None:
    """A message that opens with a count, such as "Round 7. Go on until it is done", without it. None for any other."""
    counter = _COUNTER.match(message)
    return message[counter.end() :] if counter else None


def without_numbers(message: bytes) -> bytes:
    """A very long number stays, since it stands for a picture or a file."""
    return message if message.translate(_WORD_SHAPES).find(b"0" * 15) >= 0 else message.translate(None, _DIGITS)


def _hinted_ids(edges: bytes) -> list[re.Pattern[bytes]]:
    patterns = []
    words = edges.translate(_WORD_SHAPES)
    if _FIELD_HINT.search(words.translate(None, b"\"'\\ #:")) or words.translate(None, b"\"'\\").find(b"id:") >= 0:
        patterns.append(_FIELD)
    if edges.find(b"/tmp/tmp") >= 0:
        patterns.append(_TEMPORARY)
    if edges.translate(_HEX_SHAPES).find(b"000000") >= 0:
        patterns.append(_HEX_ID)
    if _MIXED_HINT.search(words):
        patterns.append(_MIXED_ID)
    return patterns


def _without_ids(text: bytes, patterns: list[re.Pattern[bytes]]) -> bytes:
    for pattern in patterns:
        steady, count = pattern.subn(b"#", text)
        if count <= MAX_IDS:
            text = steady
    return text


def _is_name(word: bytes) -> bool:
    has_digit = word.translate(None, _DIGITS) != word
    return word.translate(None, b"/\\#") != word or (has_digit and len(word) >= 5)
