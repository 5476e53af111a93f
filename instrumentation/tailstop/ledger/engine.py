"""Applies operations to a database."""

import time
from collections.abc import Callable
from functools import partial
from typing import cast

from msgspec import msgpack

from tailstop.config.file import ConfigFile
from tailstop.core.config import Config
from tailstop.core.events import NS_PER_SECOND
from tailstop.ledger import alerts, maintenance
from tailstop.ledger.database import Database, Session, T
from tailstop.ledger.errors import WouldBlock
from tailstop.ledger.outbox import WebhookSender
from tailstop.ledger.settings import Published, Settings
from tailstop.ledger.settling import Settle
from tailstop.ledger.transaction import MustWrite, Operation, Result, Transaction

PRUNE_EVERY_NS = 600 * NS_PER_SECOND
MOST_WARM = 2048
NO_CONFIG = Config()


class Engine:
    def __init__(
        self,
        database: Database,
        config_file: ConfigFile | None = None,
        collector: bool = False,
        clock: Callable[[], int] = time.time_ns,
    ) -> None:
        self.database, self.local = database, database.local
        self._webhooks = WebhookSender(self.transact, collector)
        self._config_file, self._collector, self._clock = config_file, collector, clock
        self._settings: dict[bytes | None, tuple[int, Config, Settings]] = {}
        self._warm: dict[str, tuple[Transaction, Config, bytes | None]] = {}  # by run
        self._prune_at_ns = 0

    def apply(self, operation: Operation[Result], added: bytes = b"", wait: bool = True) -> Result:
        """`added` is the configuration of the remote process that sent the operation."""
        if not wait and (not self.local or type(operation) is maintenance.Tick):
            raise WouldBlock
        run_id = operation.sole_run()
        if run_id is not None and (warm := self._warm.pop(run_id, None)):
            tx, own, sender = warm
            # A call is settled under the file that admitted it, which saves a look at the disk.
            if sender == added and (type(operation) is Settle or own is self._own()):
                tx.now = self._clock()
                try:
                    result = operation.apply(tx)
                    if tx.swap(self.database, wait):
                        self._warm[run_id] = warm
                        return result
                except MustWrite:
                    pass
        if type(operation) is maintenance.Tick:
            return cast(Result, self._tick())
        try:
            return self.transact(operation.apply, not operation.reads_only, added, run_id, wait)
        except MustWrite:
            return self.transact(operation.apply, True, added, None, wait)

    def transact(
        self,
        work: Callable[[Transaction], T],
        writes: bool,
        added: bytes | None = b"",
        run_id: str | None = None,
        wait: bool = True,
    ) -> T:
        """When `added` is None, even this process's own file is left out, unless it is a collector."""
        own = self._own() if added is not None or self._collector else NO_CONFIG

        def attempt(session: Session) -> tuple[Transaction, T]:
            tx = Transaction(session, self._clock(), writes, partial(self._settings_at, own, added))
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
        if run_id is not None and tx.keep_warm(run_id):
            if len(self._warm) >= MOST_WARM:
                self._warm.clear()
            self._warm[run_id] = tx, own, added
        return result

    def deliver(self) -> None:
        self._webhooks.retry()

    def flush(self, seconds: float) -> None:
        self._webhooks.wait(seconds)

    def close(self) -> None:
        self._webhooks.close()
        self.database.close()

    def _own(self) -> Config:
        return self._config_file.current() if self._config_file else NO_CONFIG

    def _tick(self) -> None:
        run_ids, alert_keys = self.transact(lambda tx: (maintenance.due_runs(tx), maintenance.ended_alerts(tx)), False)
        for run_id in run_ids:  # they may be other processes' runs, which this one's own limits are not for
            self.transact(partial(maintenance.visit, run_id=run_id), True, None)
        for key in alert_keys:
            self.transact(partial(alerts.resolve, key=key), True)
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
        settings = Settings(configs, published)
        if len(self._settings) > 256:
            self._settings.clear()
        self._settings[added] = version, own, settings
        return settings

    def _reads(self, path: str | None) -> bool:
        """Whether this process reads the very file that was published, which may since have been edited."""
        return (self.local or self._collector) and self._config_file is not None and str(self._config_file.path) == path
