"""The folder that a machine's processes share, and how they find their collector."""

import os
from pathlib import Path

import msgspec
import platformdirs


class Address(msgspec.Struct):
    """What a collector leaves in its home."""

    url: str
    pid: int = 0
    gateway_url: str | None = None
    dashboard_url: str | None = None


def home() -> Path:
    return Path(os.environ.get("TAILSTOP_HOME") or platformdirs.user_data_dir("tailstop")).expanduser()


def private_folder(*names: str) -> Path:
    """A folder in the home that only its owner can read, made if need be."""
    folder = home()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for name in names:
        folder /= name
        folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def address_file() -> Path:
    return home() / "collector.json"


def remote_url() -> str | None:
    return os.environ.get("TAILSTOP_URL", "").strip().rstrip("/") or None


def collector_address() -> Address | None:
    """None when no collector is named and none has started on this home. It may have stopped since."""
    if url := remote_url():
        return Address(url)
    try:
        return msgspec.json.decode(address_file().read_bytes(), type=Address)
    except FileNotFoundError:
        return None


def authorization() -> dict[str, str]:
    token = os.environ.get("TAILSTOP_TOKEN", "").strip()
    return {"Authorization": f"Bearer {token}"} if token else {}
