"""The folder that a machine's processes share, and how they find their collector."""

import fcntl
import os
from pathlib import Path
from typing import BinaryIO

import msgspec
import platformdirs

from tailstop.core.tokens import PREFIX, digest_of
from tailstop.errors import TailstopError


class Address(msgspec.Struct):
    """What a collector leaves in its home."""

    url: str
    pid: int = 0
    gateway_url: str | None = None
    dashboard_url: str | None = None
    started: float = 0.0  # tells the process from a later one with the same id

    def is_alive(self) -> bool:
        import psutil

        try:
            process = psutil.Process(self.pid)
            return abs(process.create_time() - self.started) < 2 and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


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


def create_locked(path: Path) -> BinaryIO:
    """A new private file two folders deep in a home, unbuffered, and locked until it is closed or the process dies."""

    def open_private(name: str, flags: int) -> int:
        return os.open(name, flags, 0o600)

    for folder in reversed(path.parents[:3]):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    file = open(path, "x+b", buffering=0, opener=open_private)  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def address_file() -> Path:
    return home() / "collector.json"


def remote_url() -> str | None:
    url = os.environ.get("TAILSTOP_URL", "").strip().rstrip("/")
    if url and (not url.lower().startswith(("http://", "https://")) or url.endswith(("/v1/traces", "/api/v1"))):
        raise TailstopError("TAILSTOP_URL must be the collector's base address, such as http://127.0.0.1:4318")
    if "@" in url.partition("://")[2].partition("/")[2] or "?" in url or "#" in url:
        raise TailstopError("TAILSTOP_URL takes no query; in a password, write / as %2F, ? as %3F and # as %23")
    return url or None


def collector_address() -> Address | None:
    """None when no collector is named and none runs on this home."""
    url = remote_url()
    return Address(url) if url else local_address()


def local_url(host: str, port: int) -> str:
    """How this machine reaches a server that listens on `host`."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_address(file: Path | None = None) -> Address | None:
    """None once that collector has died, since another home's may have taken its port."""
    try:
        address = msgspec.json.decode((file or address_file()).read_bytes(), type=Address)
        os.kill(address.pid, 0)
    except (OSError, ValueError):
        return None
    return address


def own_secret() -> str:
    """This process's token, if that is a personal one."""
    secret = os.environ.get("TAILSTOP_TOKEN", "").strip()
    return secret if secret.startswith(PREFIX) else ""


def with_own_token(url: str) -> str:
    """Names what waits on disk for a collector. Sent with another personal token, it would become that one's."""
    return f"{url} {digest_of(secret).hex()}" if (secret := own_secret()) else url


def authorization(token: str | None = None) -> dict[str, str]:
    token = (os.environ.get("TAILSTOP_TOKEN", "") if token is None else token).strip()
    return {"Authorization": f"Bearer {token}"} if token else {}
