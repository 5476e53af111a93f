"""Finding, reloading and saving `tailstop.yaml`."""

import json
import os
import shutil
import threading
import time
from pathlib import Path

import xxhash

from tailstop.core.config import Config
from tailstop.errors import TailstopError, log
from tailstop.home import home

FILE_NAME = "tailstop.yaml"
MISNAMED = ("tailstop.yml", "tailstop.yaml.txt", "Tailstop.yaml")
MAX_BYTES = 2 * 1024 * 1024
# An editor empties or moves the file just before it writes it. That moment must not lift every limit.
SAVING_SECONDS = 1.0


class ConfigError(TailstopError):
    def __init__(self, faults: list[str]) -> None:
        super().__init__("\n".join(faults))
        self.faults = faults


class EditConflict(TailstopError):
    pass


def parse(text: str, name: str = FILE_NAME) -> Config:
    from tailstop.config.yaml import read_config  # a process with no file never pays for the YAML library

    if len(text) > MAX_BYTES:
        raise ConfigError([f"{name}: larger than the limit of {MAX_BYTES >> 20} MiB"])
    config, faults = read_config(text)
    if faults:
        raise ConfigError([f"{name}:{line}: {fault}" for line, fault in faults])
    return config


def merged(text: str, section: str, entries: list[object], remove: list[str] | None = None) -> str:
    """The text with these entries added, replaced or removed by name, and every other line as it was."""
    from tailstop.config.edits import edited

    return edited(text, parse(text), section, entries, remove or [])


def _refuse_misnamed(places: list[Path]) -> None:
    """Passing over such a file would leave all of its limits out, with no sign of it."""
    for place in places:
        for slip in MISNAMED:
            if os.access(found := place.with_name(slip), os.F_OK):
                raise ConfigError([f"{found.absolute()}: this name is not read; rename the file to {FILE_NAME}"])


class ConfigFile:
    """Raises ConfigError for a bad file at the start. Later, a bad edit leaves the last good one in force."""

    def __init__(self, path: str | Path | None = None) -> None:
        named = path or os.environ.get("TAILSTOP_CONFIG")
        if named and not Path(named).is_file():
            raise ConfigError([f"{named}: no such configuration file"])
        places = [Path(named)] if named else [Path(FILE_NAME), home() / FILE_NAME]
        self._places = [str(place.absolute()) for place in places]
        self._saving = threading.Lock()
        self._vanished_at: float | None = None
        self.faults: list[str] = []
        self._stamp = self._find()
        if self._stamp is None:
            _refuse_misnamed(places)
        self._config = self._load()

    @property
    def path(self) -> Path:
        """Where the file is, or where saving would put it."""
        stamp = self._find()
        return Path(stamp[0] if stamp else self._places[-1])

    def current(self) -> Config:
        """The user's own entries. It is the same object until the file changes."""
        stamp = self._find()
        if stamp != self._stamp and not self._mid_save(stamp):
            try:
                self._config, self.faults = self._load(), []
            except ConfigError as error:
                self.faults = error.faults
                log.error("%s\nThe last good configuration stays in force.", error)
            self._stamp = stamp
        return self._config

    def last_seen(self) -> Config:
        """What `current` gave last, with no look at the disk."""
        return self._config

    def read(self) -> tuple[str, str]:
        """The text, and the version that `save` asks for."""
        path = self.path
        try:
            with path.open("rb") as file:
                data = file.read(2 * MAX_BYTES + 4)
            text = data.decode(json.detect_encoding(data))
        except FileNotFoundError:
            data, text = b"", ""
        except UnicodeDecodeError as error:
            line = data.count(b"\n", 0, error.start) + 1
            raise ConfigError([f"{path}:{line}: this is not UTF-8 text; save the file as UTF-8"]) from error
        except OSError as error:
            raise ConfigError([f"{path}: {error.strerror}"]) from error
        return text, xxhash.xxh3_64_hexdigest(data)

    def save(self, text: str, version: str) -> None:
        path = self.path.resolve()
        parse(text, path.name)
        with self._saving:
            if self.read()[1] != version:
                raise EditConflict(f"{path.name} has changed since you opened it; load it again and repeat your edit")
            draft = path.with_name(f".{path.name}.{os.getpid()}")
            try:
                path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                draft.write_bytes(text.encode())
                if path.exists():
                    shutil.copymode(path, draft)
                draft.replace(path)
            except OSError as error:
                raise ConfigError([f"{path}: cannot be saved: {error.strerror}"]) from error

    def _load(self) -> Config:
        text = self.read()[0]
        return parse(text, str(self.path)) if text else Config()

    def _find(self) -> tuple[str, int, int, int] | None:
        for place in self._places:
            if os.access(place, os.F_OK):  # this runs before every call, and a failed stat costs an exception
                try:
                    found = os.stat(place)  # noqa: PTH116
                except FileNotFoundError:
                    continue
                return place, found.st_size, found.st_mtime_ns, found.st_ino
        return None

    def _mid_save(self, stamp: tuple[str, int, int, int] | None) -> bool:
        if stamp and stamp[1]:
            self._vanished_at = None
            return False
        self._vanished_at = self._vanished_at or time.monotonic()
        return time.monotonic() - self._vanished_at < SAVING_SECONDS
