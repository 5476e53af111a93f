"""Takes out of lower-case text what differs each time that the same thing happens.

Other digits stay, since counts, offsets and line numbers are how progress shows. Regular expressions are slow on
long text, so each one runs only where a plain search finds a hint of it.
"""

import re

MAX_BYTES = 65_536  # longer text is compared as it is

_VALUE = rb"""["']?\s?[:= #]\s?["']?[\w.:+-]*\d[\w.:+-]*"""
_ID = rb"[ _-]?id" + _VALUE
_LABELLED = [
    (hint, re.compile(hint + rest))
    for hint, rest in {
        b"pid": rb"\b" + _VALUE,
        b"request": _ID,
        b"trace": _ID,
        b"elapsed": rb"\w*" + _VALUE,
        b"duration": rb"\w*" + _VALUE,
        b"latency": rb"\w*" + _VALUE,
        b"timestamp": _VALUE,
        b"/tmp/tmp": rb"[\w.]+",
    }.items()
]

# Durations, times of day and memory addresses all have a digit before one of these characters.
_SHAPES = bytes(
    48 if byte in b"0123456789" else 115 if byte in b"sm:x\xc2" else 32 if byte == 32 else 46 for byte in range(256)
)
_MEASURED = re.compile(
    rb"""[0-9](?<![\w.][0-9])(?:
        [0-9.]*(?:m[0-9.]+)?\ ?(?:m?s|\xc2\xb5s|(?:milli)?sec(?:ond)?s?)\b
        | [0-9]?:[0-9]{2}:[0-9]{2}[0-9.,]*
        | [0-9-]{9}t[0-9:.]{8,}
        | x[0-9a-f]{8,}
    )""",
    re.VERBOSE,
)
_NAMES = re.compile(rb"""(?<![\w.~-])(?:[\w.~:-]*[/\\][^\s"',)]+|(?=[a-z_-]*\d)(?:[\w-]{12,}|[0-9a-f]{5,}))""")


def without_noise(text: bytes) -> bytes:
    """Durations, times of day, process and request ids, memory addresses and temporary files."""
    if len(text) > MAX_BYTES:
        return text
    for hint, pattern in _LABELLED:
        if text.find(hint) >= 0:
            text = pattern.sub(hint, text)
    shapes = text.translate(_SHAPES)
    return _MEASURED.sub(b"#", text) if shapes.find(b"0s") >= 0 or shapes.find(b"0 s") >= 0 else text


def without_names(error: bytes) -> bytes:
    """Paths, addresses and ids, with which one error repeats whatever it was asked."""
    return error if len(error) > MAX_BYTES else _NAMES.sub(b"#", error)
