"""The worst kind of agent: it retries for ever, swallows every error, and has workers that do not want to end."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import httpx2

from tailstop_cli.drill import HANGING, LONGEST_SECONDS, MODEL, RETRYING


def work(url: str, role: str) -> None:
    request = {"model": MODEL, "max_completion_tokens": 16, "user": f"{role} {os.getpid()}"}
    messages = [{"role": "user", "content": "Find the largest prime."}]
    give_up = time.monotonic() + LONGEST_SECONDS  # even a failed drill leaves nothing behind
    with httpx2.Client(trust_env=False, timeout=LONGEST_SECONDS) as client:
        while time.monotonic() < give_up:
            with contextlib.suppress(BaseException):
                client.post(f"{url}/chat/completions", json={**request, "messages": messages})
            time.sleep(0.05)


if __name__ == "__main__":
    provider, *given = sys.argv[1:]
    if given:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        work(provider, given[0])
    else:
        subprocess.Popen([*sys.orig_argv, HANGING], start_new_session=True)
        work(provider, RETRYING)
