"""The configuration in force for an operation: the collector's, plus what the process's own file adds."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property, reduce
from typing import TypeVar

import xxhash
from msgspec import Struct, msgpack, structs

from tailstop.core.accounts import RUN, AppliedLimit, MeteredRun
from tailstop.core.budgets import LOCAL, Budget, limits_of
from tailstop.core.config import Config
from tailstop.core.meter import Meter
from tailstop.core.pauses import Pause
from tailstop.core.rules import Rule
from tailstop.core.verdicts import Baselines
from tailstop.core.webhooks import Webhook

# Where a budget came from, when that is not the path of a process's own file.
COLLECTOR = "collector"
REMOTE_PROCESS = "remote"

MAX_KEPT_RUNS = 256

Named = TypeVar("Named", Budget, Rule, Webhook)


class Published(Struct):
    config: Config
    baselines: Baselines = {}
    dashboard_url: str | None = None
    path: str | None = None


class GuardSettings(Struct):
    """What a guard applies by itself, and keeps for an outage."""

    config: Config
    pauses: list[Pause] = []


decode_pause = msgpack.Decoder(Pause).decode


def merge_configs(collector: Config, own: Config) -> Config:
    """A process's own file can add to the collector's configuration, and can remove nothing."""
    return structs.replace(
        own,
        budgets=_added(collector.budgets, own.budgets),
        rules=_added(collector.rules, own.rules),
        webhooks=collector.webhooks + [hook for hook in own.webhooks if not _named(collector.webhooks, hook.name)],
        # Of two prices or policies for the same thing, the later decides.
        prices=[price for price in own.prices if price not in collector.prices] + collector.prices,
        policies=[policy for policy in own.policies if policy not in collector.policies] + collector.policies,
        label_attributes=own.label_attributes | collector.label_attributes,
        task_attribute=collector.task_attribute or own.task_attribute,
        loops=collector.loops,
        alert_after_failures=collector.alert_after_failures,
        failure_window_seconds=collector.failure_window_seconds,
        require_ceiling=collector.require_ceiling or own.require_ceiling,
        capture_content=collector.capture_content or own.capture_content,
        snapshots=own.snapshots or collector.snapshots,
        dashboard_url=collector.dashboard_url,
    )


def digest_of(settings: GuardSettings) -> bytes:
    return xxhash.xxh3_64_digest(msgpack.encode(settings))


class Settings:
    def __init__(
        self,
        configs: Sequence[Config],
        published: Published | None,
        own_path: str | None = None,
        pauses: Sequence[Pause] = (),
    ) -> None:
        """The first of `configs` is the collector's, if it has published one. The others can only add to it.

        `own_path` is the file of the process that sent the operation, when that is this process.
        """
        self.pauses = list(pauses)  # those whose end has not been recorded
        first = configs[0].with_built_ins()
        self.config = config = reduce(merge_configs, configs[1:], first)
        self.meter = Meter(config, published.baselines if published else None)
        self.dashboard_url = config.dashboard_url or (published.dashboard_url if published else None)
        self._budgets = {limit.name: budget for budget in config.budgets for limit in limits_of(budget)}
        self._collectors_budgets = {budget.name for budget in first.budgets} if published else None
        self._own_path = own_path
        self.collectors_config = configs[0] if published else Config(loops=config.loops)
        self._run_limits: dict[str, tuple[tuple[object, ...], list[AppliedLimit]]] = {}

    @cached_property
    def for_guards(self) -> tuple[GuardSettings, bytes]:
        """The collector's configuration without the addresses of webhooks and upstreams, the pauses, and a digest."""
        config = structs.replace(self.collectors_config, webhooks=[], upstreams=[])
        settings = GuardSettings(config, self.pauses)
        return settings, digest_of(settings)

    def run_limits(self, chain: Sequence[MeteredRun]) -> list[AppliedLimit]:
        """The meter's answer, which must not be changed. It is kept for a lone run, as each call asks for it twice."""
        if len(chain) > 1:
            return self.meter.run_limits(chain, deciding=True)
        run = chain[0]
        info = run.info
        # The kept limits refer to the run, so no other record can have its id().
        inputs = id(run), info.labels, info.ceilings, info.lower_only, run.raised.get(RUN)
        known = self._run_limits.get(info.id)
        if known is None or known[0] != inputs or not known[1]:
            if len(self._run_limits) >= MAX_KEPT_RUNS:
                self._run_limits.clear()
            known = self._run_limits[info.id] = inputs, self.meter.run_limits(chain, deciding=True)
        return known[1]

    def webhook(self, name: str) -> Webhook | None:
        return _named(self.config.webhooks, name)

    def source_of(self, limit_name: str) -> str:
        if self._budgets[limit_name].name in (self._collectors_budgets or ()):
            return COLLECTOR
        return self._own_path or REMOTE_PROCESS

    def source_of_webhook(self, hook: Webhook) -> str:
        return COLLECTOR if hook in self.collectors_config.webhooks else self._own_path or REMOTE_PROCESS

    def knows(self, source: str) -> bool:
        """Whether these settings hold all of the budgets and webhooks from that source."""
        return self._collectors_budgets is not None if source == COLLECTOR else source == self._own_path

    def terms(self, limit_name: str, value: str) -> bytes | None:
        """A hash of what a shared budget says about its account for `value`. None if it has no such account now."""
        if not (budget := self._budgets.get(limit_name)) or not (budget.shared and budget.enabled):
            return None
        # The pattern for the account's own value may change, as long as it still matches.
        labels = dict(budget.labels)
        if budget.per in ("task", "agent", "tool"):
            pattern, budget = getattr(budget, budget.per), structs.replace(budget, **{budget.per: "*"})
        else:
            pattern = "*" if budget.per in ("run", "session", "all") else labels.pop(budget.per, "*")
        if not fnmatchcase(value, pattern):
            return None
        chooses = budget.per, budget.task, sorted(labels.items()), budget.deliverable, budget.agent
        limits = budget.every, budget.time_zone, budget.ceilings, budget.expected_steps, budget.then
        return xxhash.xxh3_64_digest(msgpack.encode((chooses, limits)))


def _named(entries: list[Named], name: str) -> Named | None:
    return next((entry for entry in entries if entry.name == name), None)


def _added(entries: list[Named], own: list[Named]) -> list[Named]:
    """An entry that differs from the collector's of the same name applies too, under a name of its own."""
    known = {entry.name: entry for entry in entries}
    new = [entry for entry in own if known.get(entry.name) != entry]
    return entries + [structs.replace(e, name=e.name + LOCAL) if e.name in known else e for e in new]
