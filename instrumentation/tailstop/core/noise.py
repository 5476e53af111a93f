"""Takes out of a text what differs each time that the same thing happens.

Other digits stay, since counts, offsets and line numbers are how progress shows.
"""

import re

MAX_BYTES = 65_536  # longer text is compared as it is

_VALUE = rb"""["']?\s?[:= #]\s?["']?[a-z_.:+-]{0,40}[0-9][\w.:+-]*"""
_LABELLED = [
    (label, re.compile(label.encode() + rest))
    for label, rest in {
        "pid": _VALUE,
        "request": rb"[ _-]?id" + _VALUE,
        "trace": rb"[ _-]?id" + _VALUE,
        "elapsed": rb"\w{0,12}" + _VALUE,
        "duration": rb"\w{0,12}" + _VALUE,
        "latency": rb"\w{0,12}" + _VALUE,
        "timestamp": _VALUE,
        '"ts"': _VALUE,
        '"took': rb"\w{0,12}" + _VALUE,
        "/tmp/tmp": rb"[\w.]+",
    }.items()
]
_MEASURED = re.compile(
    rb"""[0-9](?<![\w.][0-9])(?:
        [0-9.]*+(?:m[0-9.]++)?\ ?(?:m?s|\xc2\xb5s|(?:milli)?sec(?:ond)?s?)\b
        | [0-9]?:[0-9]{2}:[0-9]{2}[0-9.,]*
        | [0-9-]{9}t[0-9:.]{8,}
        | x[0-9a-f]{8,}
    )""",
    re.VERBOSE,
)
# Whatever _MEASURED finds has the shape "0s" once spaces are gone.
_SHAPES = bytes.maketrans(b"123456789m:x\xc2", b"000000000ssss")
_NAMES_APART = bytes.maketrans(b"\"'`,:;=()[]{}<>", b" " * 15)
_ID_BYTES = 5


def without_noise(text: bytes, edges: bytes) -> bytes:
    """Durations, times of day, process and request ids, memory addresses and temporary files.

    Regular expressions are slow on long text, so each runs only if the text's lower-case `edges` hint at a match.
    That is where a header or a footer is, and where noise that every line has shows too.
    """
    if len(text) > MAX_BYTES:
        return text
    hints = edges.decode("latin-1")
    for label, pattern in _LABELLED:
        if label in hints:
            text = pattern.sub(b"#", text.lower())
    return _MEASURED.sub(b"#", text.lower()) if edges.translate(_SHAPES, b" ").find(b"0s") >= 0 else text


def without_names(error: bytes) -> bytes:
    """Paths, addresses and ids, with which one error repeats whatever was asked."""
    if len(error) > MAX_BYTES:
        return error
    words = error.translate(_NAMES_APART).split()
    return b" ".join([word for word in words if word.isalpha() or not _is_name(word)])


def _is_name(word: bytes) -> bool:
    has_digit = word.translate(None, b"0123456789") != word
    return word.translate(None, b"/\\") != word or (has_digit and len(word) >= _ID_BYTES)
