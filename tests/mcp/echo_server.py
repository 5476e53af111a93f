"""A bare stdio server that answers a tool call with its arguments, and repeats any other line."""

import json
import os
import sys

for line in sys.stdin.buffer:
    message = json.loads(line.decode("utf-8-sig", "replace"))
    if isinstance(message, dict) and message.get("method") == "tools/call":
        if message["params"]["name"] == "exit":
            os._exit(7)
        if message["params"]["name"] == "hang":
            continue
        content = [{"type": "text", "text": json.dumps(message["params"].get("arguments"))}]
        line = json.dumps({"jsonrpc": "2.0", "id": message["id"], "result": {"content": content}}).encode() + b"\n"
    sys.stdout.buffer.write(line)
    sys.stdout.buffer.flush()
