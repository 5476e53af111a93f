"""Keeps credentials out of whatever is stored or logged."""

import re
from typing import Any

REDACTED = "__REDACTED__"

# Names end in these. Most names that end in `token` hold no secret, such as `next_page_token`.
_NAMES = (
    r"authorization|cookie|passw(?:or)?d|passphrase|secret|credentials?"
    r"|(?:api|access|secret|private|subscription|signing|master|auth|client|openai|anthropic|gemini|azure)[_.-]?key"
    r"|(?:access|auth|authorization|bearer|refresh|session|security|id|api|bot|admin|agent|github|hf|ad|tailstop)"
    r"[_.-]?token|\btoken|[?&]key"
    r"|(?:[?&;]|\\u0026)(?:sig|(?:x-amz-|x-goog-)?signature)"
)
_KEYS = (
    r"(?:sk-[\w-]{20,}|AIza[\w-]{30,}|(?:AKIA|ASIA)[0-9A-Z]{16}\b|ABSK[\w+/=]{40,}|ya29\.[\w.-]{20,}"
    r"|(?:gsk|hf|gh[pousr]|github_pat|whsec|lsv2|sk_live|rk_live)_[\w+/=]{20,}|(?:xai|pplx|xox[abps])-[\w-]{20,}"
    r"|AQ\.[\w.-]{30,}|bedrock-api-key-[\w+/=%-]{20,}|(?:csk|nvapi|tvly|xapp)-[\w-]{24,}"
    r"|(?:fw|ek|r8|npm|sk_test)_[A-Za-z0-9]{20,}|(?:pcsk|tgp_v1)_[\w-]{20,}|tailstop_[0-9a-f]{48}|glpat-[\w.-]{20,}"
    r"|hooks\.slack\.com/(?:services|workflows|triggers)/[\w/]{20,}|discord(?:app)?\.com/api/webhooks/[\w/-]{20,}"
    r"|eyJ[\w-]{10,300}\.eyJ[\w-]{10,}\.[\w-]+|Bearer [\w.~+/=-]{12,})"
)
_PRIVATE_KEY = r"-----BEGIN [A-Z ]{0,20}PRIVATE KEY-----(?:[\w+/=\s]|\\+[nr])*"
_IN_URL = r"://[^\s/:@\"']*:[^\s/\"']+@"

# Matches any JSON that `scrub` would change, and little else. It is in the syntax that RE2 shares, for use in bulk.
SUSPECT = rf"""(?i:{_NAMES})\\*["']?\s*[:=]|(?:\b|\\[nrt]){_KEYS}|{_PRIVATE_KEY}|{_IN_URL}"""

_SECRET_NAME = re.compile(rf"(?:{_NAMES})$", re.IGNORECASE)
_WHOLE = re.compile(rf"(?:\b|(?<=\\[nrt])){_KEYS}|{_PRIVATE_KEY}", re.ASCII)
_URL_PASSWORD = re.compile(r"(://[^\s/:@\"']{0,200}+:)[^\s/\"']{1,500}@")
# How those names end, in lower case. Finding these is far quicker than trying every name at every character.
_ENDING = re.compile(
    r"(?:authorization|cookie|passw(?:or)?d|passphrase|secret|credentials?|key|token|sig(?:nature)?)"
    r"""(?=\\{0,7}["']?\s{0,4}[:=])"""
)
# What follows a name in JSON text (perhaps escaped again), a Python repr, a header or a query string.
_VALUE = re.compile(
    r"""\\*["']?\s*[:=]\s{0,4}(?:\[\s{0,4})?(?P<quote>(?P<escape>\\{0,7})["'])
            (?P<quoted>(?:(?P=escape)\\(?:(?P=escape)\\|(?P=quote))|(?!(?P=quote)).){1,8000}+)
      | (?:=|(?<=authorization):[ ]?(?:\w+[ ])?|(?<=key):[ ]?|(?<=[_-]token):[ ]?)(?!=)(?P<bare>[^\s&"'\\,;)}\]]{4,})
    """,
    re.IGNORECASE | re.VERBOSE,
)


def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name[-40:]) is not None


def scrub_text(text: str) -> str:
    """JSON text stays valid JSON."""
    text = _WHOLE.sub(REDACTED, text)
    if "@" in text:
        text = _URL_PASSWORD.sub(rf"\1{REDACTED}@", text)
    kept: list[str] = []
    done = 0
    for name in _ENDING.finditer(text.replace("İ", "i").lower()):  # that one letter grows when it is lowered
        end = name.end()
        if end > done and is_secret_name(text[max(end - 40, 0) : end]) and (value := _VALUE.match(text, end)):
            kept += text[done : value.start("quoted" if value["quoted"] else "bare")], REDACTED
            done = value.end()
    return "".join([*kept, text[done:]])


def scrub(value: Any) -> Any:
    """A copy of a JSON-like value without keys, and without the values of fields named like keys."""
    if isinstance(value, str):
        return scrub_text(value)
    if isinstance(value, dict):
        return {name: REDACTED if _holds_secret(name, item) else scrub(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [scrub(item) for item in value]
    return value


def _holds_secret(name: object, value: object) -> bool:
    return isinstance(name, str) and is_secret_name(name) and value is not None and not isinstance(value, bool)
