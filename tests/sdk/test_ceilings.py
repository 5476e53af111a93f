import pytest

from tests.sdk.crowd import spend
from tests.support.waiting import eventually


@pytest.mark.parametrize(
    "how",
    [{}, {"fork": True}, {"fork": True, "remote": True, "victims": ["collector"]}],
    ids=["shared file", "fork", "remote ledger that restarts"],
)
def test_64_workers_spend_90_to_100_percent_of_a_dollar(how, provider, collector):
    spend(provider, collector, **how)
    assert 0.90 <= provider.bill_usd <= 1.00
    assert provider.most_in_flight > 1
    run = eventually(lambda: (run := collector.get("runs/crowd")) and run["steps"] == provider.calls and run)
    assert (run["status"], run["cost_usd"]) == ("killed", pytest.approx(provider.bill_usd))


def test_the_ceiling_holds_when_workers_and_the_collector_are_killed(provider, collector):
    spend(provider, collector, victims=[0, 1, "collector"], seed=5)
    assert 0.6 <= provider.bill_usd <= 1.00
