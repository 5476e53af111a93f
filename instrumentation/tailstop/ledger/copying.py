"""Copying one ledger into another. Doing it again adds only what the source has gained since."""

from collections.abc import Iterator
from itertools import accumulate
from typing import Any, ClassVar, Literal, get_args

from msgspec import Struct, msgpack, structs

from tailstop.core.accounts import Account, SharedAccount
from tailstop.core.budgets import Amount
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError
from tailstop.ledger.client import Ledger
from tailstop.ledger.journal import UPSERT
from tailstop.ledger.pauses import publish_change
from tailstop.ledger.records import RunRecord
from tailstop.ledger.transaction import Operation, Transaction, decode_account, decode_run, encode, marks

PAGE = 200
PAGE_BYTES = 3 << 20  # with the largest checkpoint after them, a remote ledger still takes the page

Table = Literal[
    "runs", "accounts", "alerts", "outbox", "memory", "journal", "tokens", "owners", "edits", "pauses", "problems"
]


class Page(Struct):
    ledger: int  # the identity of the one that it came from
    table: Table
    rows: list[list[Any]]  # each starts with its key and ends with its record


class ReadPage(Operation[Page]):
    reads_only: ClassVar[bool] = True
    table: Table
    after: Any = None

    def apply(self, tx: Transaction) -> Page:
        where, parameters = ("", ()) if self.after is None else ("WHERE {} > ?", (self.after,))
        key = "id" if self.table == "outbox" else "key"
        rows = tx.rows(f"SELECT * FROM {self.table} {where.format(key)} ORDER BY {key} LIMIT {PAGE}", parameters)
        sizes = accumulate((len(row[-1] or b"") for row in rows), initial=0)  # of the rows before each
        return Page(_identity(tx), self.table, [list(row) for row in rows if next(sizes) < PAGE_BYTES])


class WritePage(Operation[None]):
    page: Page

    def apply(self, tx: Transaction) -> None:
        page = self.page
        if page.ledger == _identity(tx):
            raise TailstopError("the source and the target are the same ledger")
        if page.table == "accounts":
            known = tx.accounts(row[0] for row in page.rows)
            for key, *_, stored in page.rows:
                source = decode_account(stored)
                _add(known.setdefault(key, structs.replace(source, account=Account(), copied={})), source, page.ledger)
            return
        for row in page.rows:
            if page.table == "runs" and not (run := decode_run(row[-1])).history.erased:
                _merge(tx, run)
            elif page.table == "tokens" and msgpack.decode(row[-1], type=Token).revoked_at:
                tx.write(
                    "INSERT INTO tokens VALUES (?, ?) ON CONFLICT (key) DO UPDATE SET record = excluded.record", row
                )
            elif page.table == "journal":
                tx.write(f"{UPSERT} WHERE journal.at_ns < excluded.at_ns", row)
            else:
                tx.write(f"INSERT INTO {page.table} VALUES ({marks(row)}) ON CONFLICT DO NOTHING", row)
        if page.table == "pauses":
            publish_change(tx)


def copy(source: Ledger, target: Ledger) -> Iterator[tuple[Table, int]]:
    """Yields each table with the number of its rows done so far. Open holds arrive as estimates."""
    for table in get_args(Table):
        done, after = 0, None
        while (page := source.do(ReadPage(table, after))).rows:
            target.do(WritePage(page))
            done, after = done + len(page.rows), page.rows[-1][0]
            yield table, done


def _identity(tx: Transaction) -> int:
    return int(tx.rows("SELECT value FROM counters WHERE name = 'identity'")[0][0])


def _as_spent(account: Account) -> None:
    account.add(Amount(account.held_nanos, account.held_tokens))
    account.held_nanos = account.held_tokens = account.in_flight = 0


def _add(target: SharedAccount, source: SharedAccount, ledger: int) -> None:
    _as_spent(source.account)
    target.account.add(source.account.spent)
    target.account.add(target.copied.get(ledger, Amount()), -1)
    target.copied[ledger] = source.account.spent
    target.account.alerted = target.account.alerted or source.account.alerted


def _merge(tx: Transaction, source: RunRecord) -> None:
    """The record that was used last wins, except that no kill is dropped unless it was resumed."""
    for account in (source.account, *source.accounts.values()):
        _as_spent(account)
    for hold in source.holds.values():
        hold.expires_ns = 0
    is_new = tx.run(source.info.id) is None
    run = tx.run_or_new(source.info)
    before = encode(run)
    newer, older = (source, run) if is_new or source.active_ns > run.active_ns else (run, source)
    if older.kill and not newer.kill and all(r.at_ns < older.history.killed_ns for r in newer.history.resumes):
        newer.kill, newer.history.killed_ns = older.kill, older.history.killed_ns
        newer.history.breach = older.history.breach
    newer.history.has_journal |= older.history.has_journal
    for name in RunRecord.__struct_fields__:
        setattr(run, name, getattr(newer, name))
    history = run.history
    if encode(run) != before and (run.kill or history.flags or history.resumes or history.hit_ceiling):
        tx.changed(run)
