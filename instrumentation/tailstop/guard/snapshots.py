"""A killed run's last transcript and figures, saved on the agent's side."""

import os
import re
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import msgspec
from msgspec import structs

from tailstop.core.events import NANOS_PER_USD
from tailstop.core.redact import scrub
from tailstop.core.refusal import Refusal
from tailstop.errors import log
from tailstop.guard.memory import RunMemory
from tailstop.guard.transcript import key_of
from tailstop.home import home
from tailstop.ledger import Amount, RunInfo
from tailstop.providers.json_body import Json, encode, read_any

S3 = "s3://"
_UNSAFE = re.compile(r"[^a-z0-9_-]")


def location(folder: str, run_id: str) -> str:
    return f"{folder}/{_file_name(run_id)}"


def may_exist(where: str) -> bool:
    return where.startswith(S3) or Path(where).exists()


def contents(run: RunInfo, kill: Refusal, spent: Amount, memory: RunMemory) -> Json:
    reply = memory.reply
    try:
        request = read_any(memory.request) if memory.request else None
    except ValueError:
        request = None
    return {
        "run_id": kill.run_id,
        "task": run.task,
        "session": run.session,
        "labels": run.labels,
        "saved_at": datetime.now(UTC).isoformat(),
        "rule": kill.rule,
        "reason": kill.reason,
        "steps": spent.steps,
        "tool_calls": spent.tool_calls,
        "tokens": spent.tokens,
        "cost_usd": spent.nanos / NANOS_PER_USD,
        "last_answer": memory.last_answer,
        "last_reply": reply and {"text": reply.text, "tool_calls": [structs.asdict(call) for call in reply.asked]},
        "request": request,
    }


def save(where: str, run_id: str, snapshot: Json) -> str | None:
    """Where it went. When the configured place fails, the home is better than losing it."""
    data = msgspec.json.format(encode(scrub(snapshot)))
    for place in dict.fromkeys([where, location(folder(None), run_id)]):
        try:
            (_upload if place.startswith(S3) else _write)(place, data)
        except Exception as error:
            log.error("Tailstop could not save the snapshot of run %s to %s: %s", run_id, place, error)
        else:
            return place
    return None


def folder(setting: str | None) -> str:
    if setting and setting.startswith(S3):
        return setting.rstrip("/")
    return str((Path(setting).expanduser() if setting else home() / "snapshots").absolute())


def _file_name(run_id: str) -> str:
    """An id is any text, so one that is not a plain name in every file system gets a hash to stay distinct."""
    plain = _UNSAFE.sub("_", run_id.lower())[:100]
    return f"{plain}.json" if plain == run_id else f"{plain}-{key_of(run_id):016x}.json"


def _write(place: str, data: bytes) -> None:
    path = Path(place)
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, suffix=".part")
    with os.fdopen(descriptor, "wb") as file:
        file.write(data)
    Path(temporary).replace(path)


def _upload(place: str, data: bytes) -> None:
    try:
        import boto3
        from botocore.config import Config
    except ImportError:
        raise OSError("S3 needs boto3, which Tailstop's extra `s3` installs") from None
    bucket, _, key = place.removeprefix(S3).partition("/")
    patience = Config(connect_timeout=3, read_timeout=10, retries={"total_max_attempts": 2})
    client = boto3.Session().client("s3", config=patience)
    client.put_object(Bucket=bucket, Key=key, Body=data, ContentType="application/json")
