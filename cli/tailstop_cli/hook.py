"""`tailstop hook`: passes what a coding CLI says to the collector, and prints the collector's answer.

It runs twice for each tool call, so it imports next to nothing. Whatever goes wrong, it lets the CLI go on: the exit
status is 0, since 2 would refuse the call.
"""

import json
import os
import sys
import threading
import time
import urllib.request
import zlib
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote, urlsplit

TIMEOUT_SECONDS = 2
REST_SECONDS = 15  # for which a collector that did not answer in time is left alone
MAX_EVENT_BYTES = 4 << 20


def run(arguments: list[str]) -> None:
    """`arguments` are `[CLI] [--url URL] [--token-file PATH]`."""
    words = iter(part for word in arguments for part in (word.split("=", 1) if word.startswith("--") else [word]))
    options: dict[str, str] = {}
    for word in words:
        options |= {word: next(words, "")} if word.startswith("--") else {"cli": word}
    try:
        event = sys.stdin.buffer.read()
        if url := options.get("--url") or _find_collector():
            answer = _ask_in_time(url.rstrip("/"), options.get("cli", ""), _token(options.get("--token-file")), event)
            if answer:
                print(answer)
    except Exception as error:
        print(f"Tailstop's hook let this pass: {error}", file=sys.stderr)


def _find_collector() -> str | None:
    from tailstop.home import collector_address  # slow to import, and `connect` gives the address

    address = collector_address()
    return address.url if address else None


def _token(path: str | None) -> str:
    if path:
        with suppress(OSError):
            return Path(path).read_text().strip()
    return os.environ.get("TAILSTOP_TOKEN", "").strip()


def _ask_in_time(url: str, cli: str, token: str, event: bytes) -> str:
    """A thread, since a socket's timeout bounds neither a name's look-up nor an answer that drips."""
    cache = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    marker = Path(cache, "tailstop", f"slow-{zlib.crc32(url.encode()):x}")
    with suppress(OSError):
        if 0 <= time.time() - marker.stat().st_mtime < REST_SECONDS:
            return ""
    answers: list[str] = []
    asking = threading.Thread(target=lambda: answers.append(_ask(url, cli, token, event)), daemon=True)
    asking.start()
    asking.join(TIMEOUT_SECONDS)
    if answers:
        return answers[0]
    marker.parent.mkdir(parents=True, exist_ok=True)
    marker.touch()
    raise TimeoutError(f"{url} did not answer in {TIMEOUT_SECONDS} s")


def _ask(url: str, cli: str, token: str, event: bytes) -> str:
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {token}"} if token else {})
    try:
        request = urllib.request.Request(f"{url}/api/v1/hook?cli={quote(cli)}", _shortened(event), headers)
        with _opener(url).open(request) as response:
            status, answer = response.status, json.load(response)
        if status in (401, 403):  # unlike an outage, this does not pass
            return json.dumps({"systemMessage": f"Tailstop is not watching this session: {answer['error']}"})
        return json.dumps(answer) if status == 200 and answer and isinstance(answer, dict) else ""
    except Exception:
        return ""


def _opener(url: str) -> urllib.request.OpenerDirector:
    """It follows no redirect, which would take the token elsewhere."""
    opener, parts = urllib.request.OpenerDirector(), urlsplit(url)
    opener.add_handler(urllib.request.HTTPSHandler() if parts.scheme == "https" else urllib.request.HTTPHandler())
    if parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        opener.add_handler(urllib.request.ProxyHandler())
    return opener


def _shortened(event: bytes) -> bytes:
    """The collector takes no larger body. A checksum still tells one huge result from another."""
    if len(event) <= MAX_EVENT_BYTES:
        return event
    fields = json.loads(event)
    for name, value in fields.items():
        if len(text := json.dumps(value)) > MAX_EVENT_BYTES // 8:
            fields[name] = f"{len(text)} characters with the checksum {zlib.crc32(text.encode())}"
    return json.dumps(fields).encode()
