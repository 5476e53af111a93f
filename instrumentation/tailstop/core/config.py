"""Everything that `tailstop.yaml` can say. Each section checks itself, and raises ValueError with the cause."""

from typing import Annotated

from msgspec import Meta, Struct, field, structs

from tailstop.core.budgets import BUILT_IN_BUDGETS, Budget
from tailstop.core.loop_signs import LoopSettings
from tailstop.core.policies import Policy
from tailstop.core.prices import Price
from tailstop.core.rules import BUILT_IN_RULES, Rule
from tailstop.core.upstreams import BUILT_IN_UPSTREAMS, Upstream
from tailstop.core.webhooks import Webhook

Positive = Annotated[float, Meta(gt=0)]


class Config(Struct, kw_only=True, forbid_unknown_fields=True, omit_defaults=True):
    budgets: list[Budget] = []
    rules: list[Rule] = []
    webhooks: list[Webhook] = []
    upstreams: list[Upstream] = []
    prices: list[Price] = []
    policies: list[Policy] = []
    loops: LoopSettings = field(default_factory=LoopSettings)

    require_ceiling: bool = False
    capture_content: bool = False  # guards export text, not only fingerprints
    drop_content: bool = False  # the collector discards the text that any source sends
    task_attribute: str | None = None
    label_attributes: dict[str, str] = {}  # a label's name, and the span or resource attribute that holds it
    snapshots: str | None = None  # a folder or an s3:// address
    retention_days: Positive | None = None
    abandon_after_seconds: Positive = 3600
    alert_after_failures: Annotated[int, Meta(ge=0, le=1000)] = 5  # with one signature; 0 never alerts
    failure_window_seconds: Annotated[float, Meta(gt=0, le=86400)] = 3600
    dashboard_url: str | None = None  # where links in webhooks point

    def with_built_ins(self) -> "Config":
        """An entry of the user's replaces the built-in one of the same name."""
        return structs.replace(
            self,
            budgets=list({entry.name: entry for entry in BUILT_IN_BUDGETS + self.budgets}.values()),
            rules=list({entry.name: entry for entry in BUILT_IN_RULES + self.rules}.values()),
            upstreams=list({entry.name: entry for entry in BUILT_IN_UPSTREAMS + self.upstreams}.values()),
        )


def needed_labels(entry: Rule | Budget) -> list[str]:
    """The labels without which the entry does not cover a run: those that it selects by, and the one in `per`."""
    within_a_run = ("run", "agent", "tool") if isinstance(entry, Budget) else ()
    per_label = [entry.per] if entry.per and entry.per not in ("session", "task", "all", *within_a_run) else []
    return list(dict.fromkeys([*entry.labels, *per_label]))
