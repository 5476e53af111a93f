"""What a provider's error says about an edit of ours. These are only hints: `guard/fallbacks.py` also works without."""

import re

RATE_LIMITED = 429
STATUSES = (400, 413, 422, RATE_LIMITED)  # with which a provider may reject an edit

_LIMIT = re.compile(r"(?i)max_?(completion_?|output_?)?tokens|max_new_tokens|maximum (context length|tokens)")
_TOO_SMALL = re.compile(r"(?i)too (small|low)|below|min(imum)?_|minimum|must be (greater|at least)|limit was reached")
_TOO_LARGE = re.compile(r"(?i)too (large|big|high)|exceed|at most|less than|range|maximum|<=")
_QUOTA = re.compile(r"Limit:? (\d+), Requested:? (\d+)")
_UNKNOWN = re.compile(r"(?i)unrecognized|unsupported|not supported|unknown|unexpected|extra|not permitted|not allowed")
_MOST = re.compile(r"(?:at most|model limit of|less than or equal to `?) ?(\d+)|to (\d+) \(exclusive")
_BOUND_THINKING = re.compile(r"(?i)invalid \W*signature\W* in \W*thinking")


def knows_no_field(error: str, field: str) -> bool:
    return field in error and bool(_UNKNOWN.search(error))


def limit_too_large(error: str) -> bool:
    if _TOO_SMALL.search(error) or _UNKNOWN.search(error):
        return False
    return bool(_LIMIT.search(error) and _TOO_LARGE.search(error))


def stated_largest_request(error: str) -> int:
    """The tokens a minute, if the request's input and output limit alone are over them. Otherwise 0."""
    return int(found[1]) if (found := _QUOTA.search(error)) and int(found[2]) > int(found[1]) else 0


def stated_output_most(error: str) -> int:
    """0 when the error does not say."""
    return int(found[1] or found[2]) if (found := _MOST.search(error)) else 0


def thinking_is_invalid(error: str) -> bool:
    return bool(_BOUND_THINKING.search(error))
