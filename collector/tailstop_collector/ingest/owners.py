"""Keeps the spans of a personal token out of every run that is not its own.

Such spans get the token's labels and task as they arrive. A run id, session or trace of theirs that belongs to someone
else is then replaced by a private one. So nothing is dropped: the spans count in a run of the sender's own.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

from tailstop.core.lru import LruCache
from tailstop.core.tokens import Token, private_name
from tailstop.ledger import Own
from tailstop_collector.ingest.changeset import Changeset
from tailstop_collector.ingest.ledger_backlog import LedgerBacklog
from tailstop_collector.normalize.record import Record

REMEMBERED_NAMES = 100_000


def confine(records: list[Record], token: Token) -> None:
    given: dict[str, str] | None = None
    for record in records:
        if record.labels is not given:
            given, labels = record.labels, token.fixed_labels(record.labels)
        record.labels = labels
        record.span_labels = tuple(name for name in labels if name in record.span_labels or name in token.labels)
        if (task := token.fixed_task(record.task)) != record.task:
            record.task, record.task_rank = task, 0


class Owners:
    """Only the writer thread may use it."""

    def __init__(self, ledger: LedgerBacklog) -> None:
        self._ledger = ledger
        self._claimed: LruCache[tuple[str, str], str] = LruCache(REMEMBERED_NAMES)

    def keep_apart(self, change: Changeset, records: list[Record], fields: Sequence[str]) -> bool:
        """Replaces each name in these fields that is not the sender's own. False if there was none."""
        by_owner, replaced = defaultdict[str, list[Record]](list), False
        for record in records:
            by_owner[record.owner].append(record)
        for owner, owned in by_owner.items():
            names = {name for record in owned for field in fields if (name := getattr(record, field))}
            if instead := self._foreign(change, owner, names):
                replaced = True
                for record in owned:
                    for field in fields:
                        setattr(record, field, instead.get(name := getattr(record, field), name))
        return replaced

    def _foreign(self, change: Changeset, owner: str, names: Collection[str]) -> dict[str, str]:
        """A stored run has the last word, since the ledger forgets sooner and may be away."""
        stored = change.owners(names)
        instead = {name: private_name(name, owner) for name, found in stored.items() if found != owner}
        further = self._foreign(change, owner, instead.values()) if instead else {}
        claimed = self._claim(owner, [name for name in names if name not in stored])
        return claimed | {name: further.get(private, private) for name, private in instead.items()}

    def _claim(self, owner: str, names: list[str]) -> dict[str, str]:
        known = {name: own for name in names if (own := self._claimed.get((owner, name)))}
        new = [name for name in names if name not in known]
        if new and (instead := self._ledger.do(Own(owner, new))) is not None:
            known |= {name: self._claimed.put((owner, name), instead.get(name, name)) for name in new}
        return {name: own for name, own in known.items() if own != name}
