"""When a shared budget's alert resolves."""

import pytest

from tailstop.ledger import Alerts, Rejected, Tick
from tests.ledger.world import run
from tests.support.waiting import eventually

BLOCK = "budgets: [{name: blocked, per: customer, labels: {customer: c-42}, max_usd: 0}]"
BLOCKED = run(labels={"customer": "c-42"})


def firing(world):
    world.pass_time(1)
    return [(alert.rule, alert.group) for alert in world.do(Alerts()) if not alert.resolved_at]


def test_an_alert_resolves_when_its_budget_is_removed_and_fires_when_it_is_back(world):
    for _ in range(2):
        world.configure(BLOCK)
        assert isinstance(world.call(BLOCKED, 1), Rejected)
        assert firing(world) == [("blocked", "c-42")]
        world.configure("budgets: []")
        assert firing(world) == []


@pytest.mark.parametrize(
    ("old", "new", "stays"),
    [
        ("name: blocked", "name: renamed", False),
        ("c-42", "c-43", False),
        ("per: customer", "per: team", False),
        ("max_usd: 0", "max_usd: 0, task: other", False),
        ("max_usd: 0", "max_usd: 5", False),
        ("c-42", "'c-4*'", True),
        ("max_usd: 0", "max_usd: 0, notify: []", True),
    ],
)
def test_an_alert_lasts_while_its_budget_says_the_same_of_the_account(local, old, new, stays):
    local.configure(BLOCK)
    local.call(BLOCKED, 1)
    local.configure(BLOCK.replace(old, new))
    assert bool(firing(local)) == stays


def test_a_budget_in_a_process_file_has_its_alert_resolved_only_by_that_process(local):
    local.configure("budgets: []")
    process = local.process(BLOCK)
    local.call(BLOCKED, 1, ledger=process)
    assert firing(local) == [("blocked", "c-42")]

    (path,) = local.folder.glob("own*.yaml")
    path.write_text("budgets: []")

    def resolved():
        process.do(Tick())
        return not firing(local)

    eventually(resolved)
