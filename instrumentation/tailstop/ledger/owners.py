"""Which personal token each run id, session and trace belongs to. The first to use a name has it."""

from collections.abc import Collection
from itertools import islice

from tailstop.core.accounts import DAY_NS
from tailstop.core.tokens import TRACE_ID, private_name
from tailstop.ledger.database import Session
from tailstop.ledger.records import key_of

KEEP_NAME_NS = 90 * DAY_NS  # as long as a session's budget
KEEP_TRACE_NS = 2 * DAY_NS
AT_ONCE = 32  # names in one query. It is always this many, so that PostgreSQL prepares one statement.
_KEYS = ", ".join("?" * AT_ONCE)


def own(session: Session, owner: str, names: Collection[str], now_ns: int) -> dict[str, str]:
    """Claims the names. Gives each that is another's, with the name that this owner has in its place."""
    claimed = _claim(session, owner, names, now_ns)
    instead = {name: private_name(name, owner) for name in names if name not in claimed}
    further = own(session, owner, instead.values(), now_ns) if instead else {}
    return {name: further.get(private, private) for name, private in instead.items()}


def _claim(session: Session, owner: str, names: Collection[str], now_ns: int) -> set[str]:
    """A run that is in the ledger with no owner is a shared token's, and cannot be claimed."""
    by_key, claimed = {key_of(name): name for name in names}, set()
    ordered = iter(sorted(by_key))
    while keys := list(islice(ordered, AT_ONCE)):
        padded = keys + keys[:1] * (AT_ONCE - len(keys))
        runs = {key for (key,) in session.rows(f"SELECT key FROM runs WHERE key IN ({_KEYS})", padded)}
        for key in keys:
            if key not in runs:
                until_ns = now_ns + (KEEP_TRACE_NS if TRACE_ID.fullmatch(by_key[key]) else KEEP_NAME_NS)
                session.write(
                    "INSERT INTO owners VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE"
                    " SET keep_until_ns = excluded.keep_until_ns WHERE owners.record = excluded.record",
                    (key, until_ns, owner.encode()),
                )
        rows = session.rows(f"SELECT key FROM owners WHERE record = ? AND key IN ({_KEYS})", [owner.encode(), *padded])
        claimed |= {by_key[key] for (key,) in rows}
    return claimed
