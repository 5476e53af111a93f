"""The configuration in force for an operation: the collector's, plus what the process's own file adds."""

from collections.abc import Sequence
from typing import TypeVar

from msgspec import Struct, structs

from tailstop.core.budgets import LOCAL, Budget, Limit, limits_of
from tailstop.core.config import Config
from tailstop.core.meter import Baselines, Meter
from tailstop.core.rules import Rule
from tailstop.core.webhooks import Webhook
from tailstop.ledger.answers import RunInfo

Entry = TypeVar("Entry", Budget, Rule, Webhook)


class Published(Struct):
    config: Config
    baselines: Baselines = {}
    dashboard_url: str | None = None
    path: str | None = None


class Chosen(Struct):
    """The budgets that select a run."""

    run: list[Limit]
    others: list[tuple[Budget, list[Limit]]]


class Settings:
    def __init__(self, configs: Sequence[Config], published: Published | None) -> None:
        """The first of `configs` has the say. The others can only add to it."""
        config = configs[0].with_built_ins()
        for own in configs[1:]:
            config = structs.replace(
                config,
                budgets=_added(config.budgets, own.budgets),
                rules=_added(config.rules, own.rules),
                webhooks=config.webhooks + [hook for hook in own.webhooks if not _named(config.webhooks, hook.name)],
                require_ceiling=config.require_ceiling or own.require_ceiling,
            )
        self.config = config
        self.judge = Meter(config, published.baselines if published else None)
        self.dashboard_url = config.dashboard_url or (published.dashboard_url if published else None)
        self.alerts = any(budget.then == "alert" or budget.expected_steps is not None for budget in config.budgets)
        self._chosen: dict[tuple[object, ...], Chosen] = {}

    def chosen(self, run: RunInfo) -> Chosen:
        key = (run.task, *run.labels.items())
        if (chosen := self._chosen.get(key)) is None:
            if len(self._chosen) > 4096:
                self._chosen.clear()
            chosen = Chosen([], [])
            for budget in self.config.budgets:
                if not budget.selects(run.task, run.labels):
                    continue
                if budget.per == "run" and not budget.every:
                    chosen.run += limits_of(budget)
                else:
                    chosen.others.append((budget, limits_of(budget)))
            self._chosen[key] = chosen
        return chosen

    def webhook(self, name: str) -> Webhook | None:
        return _named(self.config.webhooks, name)


def _named(entries: list[Entry], name: str) -> Entry | None:
    return next((entry for entry in entries if entry.name == name), None)


def _added(entries: list[Entry], own: list[Entry]) -> list[Entry]:
    known = {entry.name: entry for entry in entries}
    new = [entry for entry in own if known.get(entry.name) != entry]
    return entries + [structs.replace(e, name=e.name + LOCAL) if e.name in known else e for e in new]
