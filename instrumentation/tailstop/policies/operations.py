"""What makes two tool calls one operation, and whose attempt is whose."""

import hashlib
import json
import os
import socket
import uuid
from functools import lru_cache
from typing import Any

from tailstop.core.redact import scrub
from tailstop.ledger import Attempt


def operation_id(run_id: str, tool: str, arguments: Any, repeat: str) -> str:
    """A UUID, which every API takes as an idempotency key. Nobody can find two calls that share one."""
    digest = hashlib.sha256(json.dumps([run_id, tool, arguments, repeat]).encode()).digest()
    return str(uuid.UUID(bytes=digest[:16], version=4))


def for_a_person(arguments: Any) -> str:
    """JSON in which no character is invisible, or changes how the others look."""
    text = json.dumps(scrub(arguments), ensure_ascii=False)
    return text if text.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def attempt(hold_id: str) -> Attempt:
    return Attempt(hold_id, _own_process(os.getpid()))


def has_died(rival: Attempt) -> bool:
    """Only for a process of this host can we know. Another is given up when its hold expires."""
    host, pid, _ = rival.process
    return host == socket.gethostname() and rival.process not in (_own_process(os.getpid()), _process(pid))


def _process(pid: int) -> tuple[str, int, float]:
    import psutil

    try:
        process = psutil.Process(pid)
        began = 0.0 if process.status() == psutil.STATUS_ZOMBIE else process.create_time()
    except psutil.Error:
        began = 0.0
    return socket.gethostname(), pid, began


_own_process = lru_cache(maxsize=1)(_process)
