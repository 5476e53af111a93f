"""What a process knows while its ledger is away.

The collector's configuration, the pauses and the kills that the process has heard of are kept in the home, so that they
also bind a process that starts during an outage. A run with no ceiling goes on under a stand-in: a ledger in memory,
which applies the rules and the backstop to the calls that this process makes until the real one is back.
"""

import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import msgpack, structs

from tailstop import process
from tailstop.config.file import ConfigFile
from tailstop.core.accounts import Agent, RunInfo
from tailstop.core.budgets import NO_CEILINGS, limits_of
from tailstop.core.config import Config
from tailstop.core.lru import LruCache
from tailstop.core.pauses import Pause, pause_on
from tailstop.core.refusal import Refusal
from tailstop.core.tokens import Token
from tailstop.errors import TailstopError, log
from tailstop.home import create_locked, home
from tailstop.ledger.engine import Engine
from tailstop.ledger.errors import NotAllowed, TokenRefused
from tailstop.ledger.maintenance import Publish
from tailstop.ledger.records import key_of
from tailstop.ledger.settings import GuardSettings, digest_of, merge_configs
from tailstop.ledger.sqlite import SqliteInMemory
from tailstop.ledger.transaction import Operation, Result, encode

REMEMBERED_RUNS = 4096
SETTINGS = "settings"


class Remembered:
    """A folder for each ledger. A kill is a file named by the hash of the run's id, with only the rule's name."""

    def __init__(self, address: str) -> None:
        self._folder = home() / "remembered" / key_of(address).hex()
        self._kills: dict[str, Refusal] = {}
        self.config: Config | None = None
        self.pauses: list[Pause] = []
        self.digest, self._modified_ns = b"", 0
        self.read_settings()

    def read_settings(self) -> None:
        """Takes up what another process on this home has heard since."""
        with suppress(OSError, msgspec.DecodeError):
            if (modified_ns := (self._folder / SETTINGS).stat().st_mtime_ns) != self._modified_ns:
                self._modified_ns = modified_ns
                self._use(msgpack.decode((self._folder / SETTINGS).read_bytes(), type=GuardSettings))

    def keep_settings(self, settings: GuardSettings) -> None:
        self._use(settings)
        self._write(self._folder / SETTINGS, encode(settings))
        with suppress(OSError):  # if the write failed, the older file must not be read again
            self._modified_ns = (self._folder / SETTINGS).stat().st_mtime_ns

    def _use(self, settings: GuardSettings) -> None:
        self.config, self.pauses, self.digest = settings.config, settings.pauses, digest_of(settings)

    def token(self, digest: bytes) -> Token | None:
        with suppress(OSError, msgspec.DecodeError):
            return msgpack.decode(self._token_file(digest).read_bytes(), type=Token)
        return None

    def keep_token(self, digest: bytes, token: Token) -> None:
        if token != self.token(digest):
            self._write(self._token_file(digest), encode(token))

    def _token_file(self, digest: bytes) -> Path:
        return self._folder / f"{digest.hex()}.token"

    def note(self, run_id: str, refusal: Refusal | None) -> None:
        """Takes the ledger's latest word on the run."""
        if not (refusal and refusal.killed):
            if run_id in self._kills:
                self.forget_kill(run_id)
        elif run_id not in self._kills:
            self._kills[run_id] = refusal
            self._write(self._kill_file(run_id), refusal.rule.encode())
            if len(self._kills) > REMEMBERED_RUNS:
                self._kills.pop(next(iter(self._kills.copy())), None)

    def forget_kill(self, run_id: str) -> None:
        self._kills.pop(run_id, None)
        with suppress(OSError):
            self._kill_file(run_id).unlink()

    def kill_of(self, run_id: str) -> Refusal | None:
        if run_id not in self._kills:
            with suppress(OSError):
                rule = self._kill_file(run_id).read_text(errors="replace")
                self._kills[run_id] = Refusal(run_id, rule, "the run was killed earlier", killed=True)
        return self._kills.get(run_id)

    def drop_oldest_kills(self) -> None:
        with suppress(OSError):
            for path in sorted(self._folder.glob("*.kill"), key=os.path.getmtime)[:-REMEMBERED_RUNS]:
                path.unlink()

    def _kill_file(self, run_id: str) -> Path:
        return self._folder / f"{key_of(run_id).hex()}.kill"

    def _write(self, path: Path, data: bytes) -> None:
        """A home that refuses it leaves it to this process's memory."""
        draft = self._folder / f"{os.getpid()}-{threading.get_ident()}.draft"
        with suppress(OSError):
            try:
                with create_locked(draft) as file:
                    if file.write(data) == len(data):
                        draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)


class Outage:
    _stand_in: Engine | None
    _published: tuple[Config | None, Config | None] | None  # what the stand-in's configuration was made from

    def __init__(self, address: str, config_file: ConfigFile | None) -> None:
        self.remembered = Remembered(address)
        self.is_on = False  # then only what cannot do without the ledger waits for it
        self.failing_since: float | None = None
        self.has_answered = False
        self._config_file = config_file
        self._capped: LruCache[str, bool] = LruCache(REMEMBERED_RUNS)  # run ids and tasks
        self._budgeted: LruCache[object, tuple[Config | None, Config | None, bool]] = LruCache(REMEMBERED_RUNS)
        self._token_refused = False  # its token is wrong or has lapsed, which no waiting mends
        self.runs: LruCache[str, RunInfo] = LruCache(REMEMBERED_RUNS)  # those that were started here, or paused
        self._drop_stand_in()
        process.after_fork(self._drop_stand_in)

    def failed(self, error: TailstopError) -> None:
        if not self.is_on:
            log.warning("%s", error)
        self.is_on, self.failing_since = True, self.failing_since or time.monotonic()
        if isinstance(error, TokenRefused) or (isinstance(error, NotAllowed) and not self.has_answered):
            self._token_refused = True

    def answered(self) -> None:
        self.failing_since, self.has_answered, self._token_refused = None, True, False

    def end(self) -> None:
        self.is_on = False
        self._drop_stand_in()

    def note_ceiling(self, run: RunInfo) -> None:
        """With no configuration to go by, a budget on one run is taken to be on its task's next run too."""
        if not self._capped.get(run.id):
            self._capped.put(run.id, True)
            if self.remembered.config is None and run.ceilings == NO_CEILINGS and not run.parent_id:
                self._capped.put(run.task, True)

    def had_ceiling(self, run_id: str) -> bool:
        return bool(self._capped.get(run_id))

    def needs_ledger(self, run: RunInfo, agents: Sequence[Agent] = ()) -> bool:
        """Whether a ceiling that a user chose is on the run, or may be."""
        if self._token_refused or run.ceilings != NO_CEILINGS or any(agent.ceilings != NO_CEILINGS for agent in agents):
            return True
        if self.had_ceiling(run.id) or self.had_ceiling(run.task) or self.had_ceiling(run.parent_id or ""):
            return True
        theirs, own = self.remembered.config, self._config_file.last_seen() if self._config_file else None
        key = run.task, *run.labels.items()
        known = self._budgeted.get(key)
        if not known or known[0] is not theirs or known[1] is not own:
            known = self._budgeted.put(key, (theirs, own, _caps(theirs, run) or _caps(own, run)))
        return known[2]

    def kill_of(self, run_id: str, parent_id: str | None = None) -> Refusal | None:
        return self.remembered.kill_of(run_id) or (self.remembered.kill_of(parent_id) if parent_id else None)

    def pause_of(self, run: RunInfo) -> Refusal | None:
        """The refusal by a pause on the run, or on one around it."""
        self.remembered.read_settings()
        info: RunInfo | None = run
        seen = set()
        while info and info.id not in seen:
            if pause := pause_on(self.remembered.pauses, time.time_ns(), info.task, info.session, info.labels):
                return pause.refusal(run.id)
            seen.add(info.id)
            info = self.runs.get(info.parent_id or "")
        return None

    def stand_in(self, operation: Operation[Result]) -> Result:
        """The stand-in's answer. It sends no webhook: the real ledger does that, when it hears of the calls."""
        sources = self.remembered.config, self._config_file.current() if self._config_file else None
        with self._lock:
            engine = self._stand_in = self._stand_in or Engine(SqliteInMemory())
            if sources != self._published:
                own = sources[1] or Config()
                config = merge_configs(sources[0], own) if sources[0] and sources[0] != Config() else own
                engine.apply(Publish(structs.replace(config, webhooks=[])))
                self._published = sources
        return engine.apply(operation)

    def _drop_stand_in(self) -> None:
        self._lock = threading.RLock()
        self._stand_in = self._published = None


def _caps(config: Config | None, run: RunInfo) -> bool:
    if config is None:
        return False
    chosen = (budget for budget in config.budgets if budget.selects(run.task, run.labels))
    return config.require_ceiling or any(limits_of(budget)[0].caps for budget in chosen)
