"""What an operation works on: records that are locked when loaded and saved when it returns.

Locks are taken in one order, so that transactions cannot deadlock: a run, the runs around it from the inside out,
shared accounts by key, and the counters last.
"""

import secrets
from collections.abc import Callable, Collection, Iterable, Sized
from functools import cache
from typing import Any, ClassVar, Generic, TypeVar, Union

from msgspec import Raw, Struct, msgpack, structs

from tailstop.core.accounts import DAY_NS, RunInfo, SharedAccount
from tailstop.core.identity import owner_in
from tailstop.core.tokens import foreign_run
from tailstop.ledger import owners
from tailstop.ledger.database import Row, Session
from tailstop.ledger.errors import OperationFailed, UnknownRun
from tailstop.ledger.records import RunRecord, key_of
from tailstop.ledger.settings import Settings

Result = TypeVar("Result")
Answer = TypeVar("Answer")
Lane = tuple[str, int]  # a webhook's name, and one of the queues that it has

ROWS_AT_ONCE = 50  # PostgreSQL keeps a prepared statement for each number of rows

encode = msgpack.Encoder().encode
decode_run = msgpack.Decoder(RunRecord).decode
decode_account = msgpack.Decoder(SharedAccount).decode


class Operation(Struct, Generic[Result], tag=True, omit_defaults=True):
    """One transaction. A subclass can be sent to a remote ledger, with no more code.

    Its answer can get lost, so applying it twice must do no more than applying it once. An operation that is not
    like that by nature has a `request_id` and uses `Transaction.once`.
    """

    for_agents: ClassVar[bool] = False  # an agent's token is enough
    reads_only: ClassVar[bool] = False

    def apply(self, tx: "Transaction") -> Result:
        raise NotImplementedError

    def sole_run(self) -> str | None:
        """The id of the run, for an operation that comes often and usually touches nothing else."""
        return None


def new_request_id() -> int:
    return secrets.randbits(63)


class NeedsLocks(Exception):
    """An operation that was tried without locks has found that it needs them. It is applied again."""


class Transaction:
    def __init__(
        self, session: Session, now: int, writes: bool, settings_at: Callable[[Session, int | None], Settings]
    ) -> None:
        self.rows, self.write = session.rows, session.write
        self.now = now
        self.owner = ""  # the personal token that sent the operation, which may then load no other's run
        self.writes = writes
        self.lanes: set[Lane] = set()  # where it has queued webhooks
        self.durable = False  # the commit must outlast a power cut
        self.scrub = False  # no copy of what it deleted may stay on disk
        self._session, self._settings_at = session, settings_at
        self._settings: Settings | None = None
        self.settings_version: int | None = None
        self._runs: dict[str, tuple[bytes, RunRecord, int | None]] = {}  # with the stored due_ns; None for a new run
        self._accounts: dict[bytes, SharedAccount] = {}
        self._changed: dict[str, None] = {}
        self._counts: dict[str, int] = {}

    @property
    def settings(self) -> Settings:
        """Loaded at first use, when the run's row has usually brought their version along."""
        if self._settings is None:
            self._settings = self._settings_at(self._session, self.settings_version)
        return self._settings

    @property
    def has_settings(self) -> bool:
        return self._settings is not None

    def run(self, run_id: str) -> RunRecord | None:
        run = loaded[1] if (loaded := self._runs.get(run_id)) else self._load(run_id)
        if self.owner and run and owner_in(run.info.labels) != self.owner:
            raise foreign_run(run_id)
        return run

    def _load(self, run_id: str) -> RunRecord | None:
        key = key_of(run_id)
        sql = "SELECT version, (SELECT record FROM runs WHERE key = ?) FROM published"
        self.settings_version, stored = self.rows(sql, (key,), (key,) if self.writes else ())[0]
        if stored is None:
            return None
        try:
            run = decode_run(stored)
        except ValueError as error:
            raise OperationFailed(f'the ledger\'s record of run "{run_id}" is damaged: {error}') from error
        if run.history.erased and run.kill:
            run.info.id = run.kill.run_id = run_id
        self._runs[run_id] = key, run, run.due_ns
        return run

    def known_run(self, run_id: str) -> RunRecord:
        if run := self.run(run_id):
            return run
        raise UnknownRun(f'the ledger knows no run "{run_id}"')

    def run_or_new(self, info: RunInfo) -> RunRecord:
        run = self.run(info.id)
        if owner := owner_in(info.labels):
            info = self._as_owned(info, owner, run)
        if run:
            return run
        run = RunRecord(structs.replace(info, labels=dict(info.labels)), active_ns=self.now, due_ns=self.now + DAY_NS)
        self._runs[info.id] = key_of(info.id), run, None
        return run

    def _as_owned(self, info: RunInfo, owner: str, run: RunRecord | None) -> RunInfo:
        """Claims what `info` would add to the run. Another's session gives way to a private one, as it has a budget."""
        if run and owner_in(run.info.labels) != owner:
            raise foreign_run(info.id)
        known = run.info if run else RunInfo("", "")
        run_ids = [new for old, new in ((known.id, info.id), (known.parent_id, info.parent_id)) if new and not old]
        session = None if known.session else info.session
        instead = self.own(owner, {*run_ids, *filter(None, [session])})
        if foreign := next((run_id for run_id in run_ids if run_id in instead), None):
            raise foreign_run(foreign)
        if session and run:
            known.session = instead.get(session, session)
        return structs.replace(info, session=instead[session]) if session in instead and session else info

    def own(self, owner: str, names: Collection[str]) -> dict[str, str]:
        return owners.own(self._session, owner, names, self.now)

    def chain(self, run: RunRecord) -> list[RunRecord]:
        """The run, then those around it."""
        runs = [run]
        while (parent_id := runs[-1].info.parent_id) and (parent := self.run(parent_id)):
            if any(parent is seen for seen in runs):
                break
            runs.append(parent)
        return runs

    def delete_run(self, run_id: str) -> None:
        key, run, _ = self._runs.pop(run_id)
        self.write("DELETE FROM runs WHERE key = ?", (key,))
        if run.history.has_journal:
            self.write("DELETE FROM journal WHERE run_key = ?", (key,))
        self._changed.pop(run_id, None)

    def accounts(self, keys: Iterable[bytes]) -> dict[bytes, SharedAccount]:
        """All that are loaded, these among them if they exist. One that is added to the result is saved too."""
        if wanted := sorted({key for key in keys if key not in self._accounts}):
            sql = f"SELECT key, record FROM accounts WHERE key IN ({marks(wanted)})"
            for key, stored in self.rows(sql, wanted, wanted if self.writes else ()):
                self._accounts[key] = decode_account(stored)
        return self._accounts

    def changed(self, run: RunRecord) -> None:
        """Puts the run on the feed that collectors follow."""
        if not self.writes:
            raise NeedsLocks
        if not run.history.erased:
            self._changed[run.info.id] = None

    def count(self, counter: str) -> None:
        self._counts[counter] = self._counts.get(counter, 0) + 1

    def once(self, request_id: int, shape: type[Answer], work: Callable[[], Answer]) -> Answer:
        """Does `work`, unless this request was applied in the past day: then it gives the same answer again.

        Erasing a run leaves the stored answer, so it should be an id or a count.
        """
        if rows := self.rows(
            "SELECT value FROM memory WHERE key = ?", (request_id,), [key_of(f"request\n{request_id}")]
        ):
            return msgpack.decode(rows[0][0], type=shape)
        answer = work()
        self.write("INSERT INTO memory VALUES (?, ?, ?, ?)", (request_id, b"", self.now, encode(answer)))
        return answer

    def discard(self) -> None:
        """Forgets the changes to runs and accounts."""
        self._runs.clear()
        self._accounts.clear()
        self._changed.clear()

    def preload(self, key: bytes, run: RunRecord) -> None:
        self._runs[run.info.id] = key, run, run.due_ns

    def only_run(self) -> RunRecord | None:
        """The run, if the transaction touched no other and nothing that runs share, and it is not killed."""
        if len(self._runs) != 1 or self._accounts or self._changed or self._counts or self.lanes or self.durable:
            return None
        [(_, run, _)] = self._runs.values()
        return None if run.kill else run

    def write_many(self, sql: str, rows: list[Row]) -> None:
        """The rows go where `sql` has `{}`, many to a statement."""
        for first in range(0, len(rows), ROWS_AT_ONCE):
            some = rows[first : first + ROWS_AT_ONCE]
            places = ", ".join([f"({marks(some[0])})"] * len(some))
            self.write(sql.format(places), [value for row in some for value in row])

    def save(self) -> None:
        for key, run, stored_due in self._runs.values():
            if run.history.erased:
                continue
            if stored_due == run.due_ns:  # the usual case leaves the indexes alone
                self.write("UPDATE runs SET record = ? WHERE key = ?", (encode(run), key))
            elif stored_due is None:
                self.write("INSERT INTO runs VALUES (?, ?, NULL, ?)", (key, run.due_ns, encode(run)))
            else:
                self.write("UPDATE runs SET record = ?, due_ns = ? WHERE key = ?", (encode(run), run.due_ns, key))
        self.write_many(
            "INSERT INTO accounts VALUES {} ON CONFLICT (key) DO UPDATE"
            " SET keep_until_ns = excluded.keep_until_ns, record = excluded.record",
            [(key, account.keep_until_ns, encode(account)) for key, account in self._accounts.items()],
        )
        for run_id in self._changed:  # the counter's lock makes the numbers follow the order of commits
            self.write("UPDATE counters SET value = value + 1 WHERE name = 'changes'")
            self.write(
                "UPDATE runs SET changed = (SELECT value FROM counters WHERE name = 'changes') WHERE key = ?",
                (key_of(run_id),),
            )
        for name in sorted(self._counts):
            self.write("UPDATE counters SET value = value + ? WHERE name = ?", (self._counts[name], name))


def decode_operation(data: bytes | Raw) -> Operation[Any]:
    operation: Operation[Any] = _operation_decoder().decode(data)
    return operation


@cache
def _operation_decoder() -> msgpack.Decoder[Any]:
    return msgpack.Decoder(Union[*Operation.__subclasses__()])


def marks(values: Sized) -> str:
    return ", ".join("?" * len(values))
