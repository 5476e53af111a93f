"""Tells when a provider has rejected a request because of an edit of ours, from its error's wording."""

import re

STATUSES = (400, 422)

_LIMIT = re.compile(r"(?i)max_?(completion_?|output_?)?tokens|max_new_tokens|maximum (context length|tokens)")
_TOO_SMALL = re.compile(r"(?i)too (small|low)|below|min(imum)?_|minimum|must be (greater|at least)|limit was reached")
_UNKNOWN = re.compile(r"(?i)unrecognized|unsupported|not supported|unknown|unexpected|extra|not permitted|not allowed")
_MOST = re.compile(r"(?:at most|model limit of|less than or equal to `?) ?(\d+)|to (\d+) \(exclusive")
_BOUND_THINKING = re.compile(r"(?i)invalid \W*signature\W* in \W*thinking")


def knows_no_field(error: str, field: str) -> bool:
    return field in error and bool(_UNKNOWN.search(error))


def limit_too_large(error: str) -> bool:
    return bool(_LIMIT.search(error)) and not _TOO_SMALL.search(error) and not _UNKNOWN.search(error)


def stated_output_most(error: str) -> int:
    """0 when the error does not say."""
    return int(found[1] or found[2]) if (found := _MOST.search(error)) else 0


def thinking_is_invalid(error: str) -> bool:
    return bool(_BOUND_THINKING.search(error))
