"""Work for other processes. It imports little, so that a spawned one starts quickly."""

import contextlib
import os

import requests


def call(text="Hi", **options):
    body = {"model": "gpt-4.1", "messages": [{"role": "user", "content": str(text)}], **options}
    response = requests.post(os.environ["OPENAI_BASE_URL"] + "/chat/completions", json=body)
    return response.status_code


def keep_calling(_=None):
    for _ in range(100):
        with contextlib.suppress(Exception):
            call(os.urandom(4).hex())
