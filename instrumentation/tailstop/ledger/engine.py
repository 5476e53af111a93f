"""Applies each operation to a database as one transaction, under the configuration that is in force for it."""

import time
from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec import msgpack

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.lru import LruCache
from tailstop.ledger import alerts, maintenance, pauses
from tailstop.ledger.calls import Admit, Settle
from tailstop.ledger.database import Database, Session, T
from tailstop.ledger.errors import WouldBlock
from tailstop.ledger.memory import Recall
from tailstop.ledger.outbox import WebhookSender
from tailstop.ledger.record_cache import CachedRun
from tailstop.ledger.runs import Charge
from tailstop.ledger.settings import Published, Settings, decode_pause
from tailstop.ledger.transaction import NeedsLocks, Operation, Result, Transaction

PRUNE_EVERY_NS = 600 * NS_PER_SECOND
CHARGES_AT_ONCE = 100  # runs in one transaction: PostgreSQL has room for few locks, and calls wait for them
CACHED_RUNS = 4096
CACHED_SETTINGS = 512
NO_CONFIG = Config()


class Engine:
    def __init__(
        self,
        database: Database,
        config_file: ConfigFile | None = None,
        collector: bool = False,
        clock: Callable[[], int] = time.time_ns,
    ) -> None:
        self.database, self.local, self.address = database, database.local, database.address
        self._webhooks = WebhookSender(self.transact, collector)
        self._config_file, self._collector, self._clock = config_file, collector, clock
        # Each entry comes with what it was made for: this process's own file, and the limits that its sender added.
        self._settings: LruCache[bytes | None, tuple[int, Config, Settings]] = LruCache(CACHED_SETTINGS)
        self._runs: LruCache[str, tuple[CachedRun, Config, bytes]] = LruCache(CACHED_RUNS)
        self._prune_at_ns = 0
        # One look at the file serves a whole call: the guard's as the call begins or, in a collector, the admit's.
        self._without_look = (Settle, Recall) if collector else (Settle, Recall, Admit)

    def apply(
        self, operation: Operation[Result], added: bytes | None = None, wait: bool = True, owner: str = ""
    ) -> Result:
        """`added` holds the limits of the process that the operation comes from, if that is not this one.

        With an `owner`, the operation fails as soon as it touches a run that is not that token's.
        """
        if not wait and (not self.local or type(operation) is maintenance.Tick):
            raise WouldBlock
        added, run_id = added or b"", operation.sole_run()
        own = self._own(look=type(operation) not in self._without_look)
        if run_id is not None and (entry := self._runs.get(run_id)):
            cached, made_under, sender = entry
            if made_under is own and sender == added:
                try:
                    return cached.apply(operation, self.database, self._clock(), wait, owner)
                except NeedsLocks:
                    pass
        if type(operation) is maintenance.Tick:
            return cast(Result, self._tick())
        if isinstance(operation, Charge) and len(operation.totals) > CHARGES_AT_ONCE:
            for first in range(0, len(operation.totals), CHARGES_AT_ONCE):
                self.apply(Charge(operation.totals[first : first + CHARGES_AT_ONCE]), added, wait)
            return cast(Result, None)
        try:
            tx, result = self._commit(operation.apply, not operation.reads_only, own, added, wait, owner)
        except NeedsLocks:
            tx, result = self._commit(operation.apply, True, own, added, wait, owner)
        if run_id is not None and tx.has_settings and (run := tx.only_run()) and run.info.id == run_id:
            self._runs.put(run_id, (CachedRun(run, tx.settings, tx.settings_version), own, added))
        elif run_id is not None:
            self._runs.drop(run_id)
        return result

    def transact(self, work: Callable[[Transaction], T], writes: bool) -> T:
        return self._commit(work, writes, self._own())[1]

    def deliver(self) -> None:
        self._webhooks.retry()

    def flush(self, seconds: float) -> None:
        self._webhooks.wait(seconds)

    def close(self) -> None:
        self._webhooks.close()
        self.database.close()

    def _commit(
        self,
        work: Callable[[Transaction], T],
        writes: bool,
        own: Config,
        added: bytes | None = b"",
        wait: bool = True,
        owner: str = "",
    ) -> tuple[Transaction, T]:
        def attempt(session: Session) -> tuple[Transaction, T]:
            tx = Transaction(session, self._clock(), writes, partial(self._settings_at, own, added))
            tx.owner = owner
            result = work(tx)
            if not wait and (tx.durable or tx.scrub):
                raise WouldBlock
            if writes:
                tx.save()
            return tx, result

        tx, result = self.database.transact(attempt, writes, wait)
        if tx.lanes:
            self._webhooks.start(tx.lanes)
        if tx.durable:
            self.database.sync()
        if tx.scrub:
            self.database.scrub()
        return tx, result

    def _own(self, look: bool = True) -> Config:
        if self._config_file is None:
            return NO_CONFIG
        return self._config_file.current() if look else self._config_file.last_seen()

    def _tick(self) -> None:
        run_ids, alert_keys, pause_ids = self.transact(
            lambda tx: (maintenance.due_runs(tx), alerts.outdated(tx), pauses.run_out(tx)), False
        )
        own = self._own() if self._collector else NO_CONFIG  # an agent's own limits are not for other processes' runs
        for run_id in run_ids:
            self._commit(partial(maintenance.visit, run_id=run_id), True, own, added=None)
        for key in alert_keys:
            self.transact(partial(alerts.retire, key=key), True)
        for pause_id in pause_ids:
            self.transact(pauses.EndPause(pause_id).apply, True)
        if self._clock() >= self._prune_at_ns:
            self._prune_at_ns = self._clock() + PRUNE_EVERY_NS
            self.transact(maintenance.prune, True)

    def _settings_at(self, own: Config, added: bytes | None, session: Session, version: int | None) -> Settings:
        if version is None:
            version = session.rows("SELECT version FROM published")[0][0]
        known = self._settings.get(added)
        if known and known[0] == version and known[1] is own:
            return known[2]
        version, stored = session.rows("SELECT version, record FROM published")[0]
        published = msgpack.decode(stored, type=Published) if stored else None
        configs = (
            [published.config, own] if published and (own is NO_CONFIG or not self._reads(published.path)) else [own]
        )
        if added:
            sent = msgpack.decode(added, type=Config)
            configs.append(Config(budgets=sent.budgets, rules=sent.rules, require_ceiling=sent.require_ceiling))
        own_path = str(self._config_file.path) if self._config_file and added == b"" else None
        in_force = session.rows("SELECT record FROM pauses WHERE ended_ns IS NULL ORDER BY key")
        settings = Settings(configs, published, own_path, [decode_pause(stored) for (stored,) in in_force])
        self._settings.put(added, (version, own, settings))
        return settings

    def _reads(self, path: str | None) -> bool:
        """Whether this process reads the very file that was published, which may since have been edited."""
        return (self.local or self._collector) and self._config_file is not None and str(self._config_file.path) == path
