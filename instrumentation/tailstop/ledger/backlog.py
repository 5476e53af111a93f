"""Operations that could not reach the ledger, kept on disk until they can.

Each process appends to a file of its own and holds a lock on it. The system frees that lock when the process dies,
so any later process on this home can send what is left. A file starts with the offset of its first unsent record,
which moves on after each one. A crash can therefore repeat one operation, and that is safe.

After the offset come records, each with its length in front. The first is the writer's own limits, under which the
others are to be applied.

A record on which a working ledger fails is set aside in a file of its own, so that it holds up no other.
"""

import fcntl
import os
import struct
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
import xxhash

from tailstop import process
from tailstop.deadline import seconds_left
from tailstop.errors import TailstopError, log
from tailstop.home import create_locked, home
from tailstop.ledger.errors import UNAVAILABLE, LedgerUnreachable, OperationFailed
from tailstop.ledger.runs import End
from tailstop.ledger.transaction import Operation, decode_operation, encode

NUMBER = struct.Struct("<Q")  # an offset or a length
MOST_IN_MEMORY = 100_000  # records, when the disk refuses them too
SUFFIX, SET_ASIDE = ".backlog", ".failed"
UNDER_WAY = "earlier records are still on their way to the ledger"
PROBE = End("tailstop.probe")  # takes the ledger's lock for writing, and changes nothing

Apply = Callable[[Operation[Any], bytes | None], object]  # with the limits of another process, or None


class BacklogFile:
    """Its caller has the lock."""

    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.path, self.file = path, file

    @classmethod
    def create(cls, folder: Path, limits: bytes, suffix: str = SUFFIX) -> "BacklogFile":
        path = folder / f"{time.time_ns()}-{os.getpid()}{suffix}"
        made = cls(path, create_locked(path))
        try:
            made._write(NUMBER.pack(2 * NUMBER.size + len(limits)) + NUMBER.pack(len(limits)) + limits)
        except OSError:
            made.remove()
            raise
        return made

    def append(self, record: bytes) -> None:
        self._write(NUMBER.pack(len(record)) + record)

    def limits(self) -> bytes:
        return self._record_at(NUMBER.size) or b""

    def first_unsent(self) -> bytes | None:
        offset = self._number_at(0)
        return None if offset is None else self._record_at(offset)

    def mark_sent(self, record: bytes) -> None:
        offset = (self._number_at(0) or 0) + NUMBER.size + len(record)
        os.pwrite(self.file.fileno(), NUMBER.pack(offset), 0)

    def remove(self) -> None:
        self.path.unlink(missing_ok=True)
        self.file.close()

    def _write(self, data: bytes) -> None:
        if self.file.write(data) < len(data):
            raise OSError("the disk is full")

    def _number_at(self, offset: int) -> int | None:
        data = os.pread(self.file.fileno(), NUMBER.size, offset)
        return NUMBER.unpack(data)[0] if len(data) == NUMBER.size else None

    def _record_at(self, offset: int) -> bytes | None:
        """None at the end, and for a record that a crash or a full disk cut off."""
        room = os.fstat(self.file.fileno()).st_size - offset - NUMBER.size
        length = self._number_at(offset) if room >= 0 else None
        if length is None or length > room:
            return None
        return os.pread(self.file.fileno(), length, offset + NUMBER.size)


class Backlog:
    def __init__(self, address: str, own_limits: Callable[[], bytes]) -> None:
        """What was meant for the ledger at one `address` never goes to another."""
        self._folder = home() / "backlog" / xxhash.xxh64_hexdigest(os.fsencode(address))
        self._own_limits = own_limits
        self._reset()
        self.has_orphans = bool(self._files())  # when the ledger was opened
        process.after_fork(self._leave_to_parent)

    def _reset(self) -> None:
        self.waiting = 0  # how many of this process's records are unsent
        self._file: BacklogFile | None = None
        self._in_memory: deque[bytes] = deque()
        self._adding = threading.RLock()  # a signal handler or a finaliser may add in the middle of an add
        self._sending = threading.Lock()
        self._sender: int | None = None  # the thread that holds `_sending`

    def add(self, operation: Operation[Any]) -> None:
        record = encode(operation)
        with self._adding:
            self.waiting += 1
            if not self._in_memory:  # else the file would overtake them
                try:
                    self._file = self._file or BacklogFile.create(self._folder, self._own_limits())
                    self._file.append(record)
                    return
                except OSError as error:
                    log.warning("Records for the ledger wait in memory, since %s refuses them: %s", self._folder, error)
            if len(self._in_memory) < MOST_IN_MEMORY:
                self._in_memory.append(record)
            else:
                self.waiting -= 1
                log.error("A record for the ledger is lost: neither the ledger nor the disk takes it")

    def send(self, apply: Apply) -> None:
        """Returns once the records of ended processes, and then this one's, are in the ledger, whoever sends them."""
        if self._sender == threading.get_ident():  # a signal handler or a finaliser interrupted the sending
            raise LedgerUnreachable(UNDER_WAY)
        if not self._sending.acquire(timeout=seconds_left(-1)):
            raise LedgerUnreachable(UNDER_WAY)
        try:
            self._sender = threading.get_ident()
            if self.has_orphans:
                for path in self._files():
                    with suppress(OSError), _taken_over(path) as orphan:
                        _send_file(orphan, partial(self._deliver, apply))
                self.has_orphans = False
            while self.waiting and self._send_next(apply):
                pass
        finally:
            self._sender = None
            self._sending.release()

    def look_for_orphans(self) -> None:
        for path in self._files():
            with suppress(OSError), _taken_over(path):
                self.has_orphans = True

    def retry_set_aside(self, apply: Apply) -> None:
        for path in self._files(SET_ASIDE):
            with suppress(OSError, OperationFailed), _taken_over(path) as failed:
                _send_file(failed, partial(_apply_record, apply))

    def erase_set_aside(self, is_erased: Callable[[Operation[Any]], bool]) -> None:
        for path in self._files(SET_ASIDE):
            with suppress(OSError, msgspec.DecodeError), _taken_over(path) as failed:
                if is_erased(decode_operation(failed.first_unsent() or b"")):
                    path.unlink()

    def close(self) -> None:
        """Leaves the file to other processes."""
        with self._adding:
            if self._file and self._sender is None:  # else the thread that is sending keeps it until the process ends
                fcntl.flock(self._file.file, fcntl.LOCK_UN)
                self._file.file.close()
                self._file, self.waiting = None, len(self._in_memory)

    def warn_of_unsent(self) -> None:
        if lost := len(self._in_memory):
            log.warning("%d records have reached neither the ledger nor the disk", lost)
        if self.waiting > lost:
            message = "%d records have not reached the ledger; the next process that uses it sends them from %s"
            log.warning(message, self.waiting - lost, self._folder)

    def _leave_to_parent(self) -> None:
        if self._file:
            self._file.file.close()
        self._reset()

    def _files(self, suffix: str = SUFFIX) -> list[Path]:
        with suppress(OSError):
            return sorted(path for path in self._folder.iterdir() if path.suffix == suffix)
        return []

    def _send_next(self, apply: Apply) -> bool:
        """False when there is none."""
        with self._adding:
            file = self._file
            record = file.first_unsent() if file else None
            if record is None:
                if file:
                    file.remove()
                file = self._file = None
                if not self._in_memory:
                    self.waiting = 0
                    return False
                record = self._in_memory[0]
        self._deliver(apply, record)
        with self._adding:
            self.waiting = max(1, self.waiting - 1)  # it is 0 only once the file is gone
            if file:
                file.mark_sent(record)
            else:
                self._in_memory.popleft()
        return True

    def _deliver(self, apply: Apply, record: bytes, limits: bytes | None = None) -> None:
        if seconds_left(None) == 0:
            raise LedgerUnreachable(UNDER_WAY)
        with suppress(OperationFailed):
            return _apply_record(apply, record, limits)
        _apply_record(apply, encode(PROBE), limits)  # raises if the fault is the ledger's and not the record's
        try:
            _apply_record(apply, record, limits)
        except OperationFailed as error:
            try:
                aside = BacklogFile.create(self._folder, self._own_limits() if limits is None else limits, SET_ASIDE)
                with aside.file:
                    aside.append(record)
            except OSError:
                raise error from None
            log.error("A record for the ledger is set aside in %s, to be tried again: %s", aside.path, error)


@contextmanager
def _taken_over(path: Path) -> Iterator[BacklogFile]:
    """Raises OSError while another process has the file."""
    with path.open("r+b", buffering=0) as file:
        if not os.fstat(file.fileno()).st_size:
            raise BlockingIOError("its writer has yet to lock it")
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        try:
            yield BacklogFile(path, file)
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)  # closing is not enough while a forked child has the descriptor


def _send_file(file: BacklogFile, deliver: Callable[[bytes, bytes], None]) -> None:
    limits = file.limits()
    while (record := file.first_unsent()) is not None:
        deliver(record, limits)
        file.mark_sent(record)
    file.path.unlink()


def _apply_record(apply: Apply, record: bytes, limits: bytes | None) -> None:
    try:
        apply(decode_operation(record), limits)
    except UNAVAILABLE:
        raise
    except (TailstopError, msgspec.DecodeError) as error:  # it would fail again, and hold up all that follow it
        log.error("the ledger refused a record that had been held back: %s", error)
    except Exception as error:  # such as a table that is missing during a restore; the record is kept
        raise OperationFailed(f"the ledger failed on a record that had been held back: {error!r}") from error
