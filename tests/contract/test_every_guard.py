"""What holds wherever the guard stands."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.contract.agents import ACTION_USD, HANG, Hooked, Proxied, ToolUser
from tests.support.waiting import eventually

TOPICS = ["boots", "hats", "coats", "socks", "belts", "ties", "bags", "caps", "gloves", "scarves", "shirts", "skirts"]


@pytest.fixture(params=["sdk", "gateway", "far_gateway", "mcp"])
def agent(request, site):
    if request.param == "mcp":
        return ToolUser(site.shop, site.notes)
    if request.param == "sdk":
        return Hooked(site.provider, f"{site.provider.url}/v1")
    return Proxied(site.provider, f"{getattr(site, request.param).url}/openai/v1")


def work(agent, run_id, task, topics):
    return [agent.act(run_id, task, topic) for topic in topics]


def event_for(site, kind, run_id):
    return eventually(lambda: [data for data in site.receiver.of_type(kind) if run_id in str(data)])


def test_every_action_reaches_the_collector_with_its_cost(site, agent, run_id):
    assert work(agent, run_id, "free", TOPICS[:3]) == [None] * 3
    run = eventually(lambda: (run := site.collector.get(f"runs/{run_id}")) and run[agent.counted_as] == 3 and run)
    assert (run["task"], run["cost_usd"], run["kill"]) == ("free", pytest.approx(3 * ACTION_USD), None)


def test_a_ceiling_kills_the_run_and_fires_one_webhook(site, agent, run_id):
    answers = work(agent, run_id, "capped", TOPICS[:6])
    assert answers[:3] == [None] * 3
    assert all("thirty-cents" in answer for answer in answers[4:])
    assert site.books.run(run_id).spent.nanos <= 305_000_000
    [kill] = event_for(site, "run.killed", run_id)
    assert (kill["rule"], kill["enforced"]) == ("thirty-cents", True)
    eventually(lambda: (site.collector.get(f"runs/{run_id}") or {}).get("status") == "killed")


def test_parallel_actions_stay_under_the_ceiling(site, agent, run_id):
    with ThreadPoolExecutor(len(TOPICS)) as workers:
        answers = list(workers.map(lambda topic: agent.act(run_id, "capped", topic), TOPICS))
    run = site.books.run(run_id)
    assert any(answers)
    assert 270_000_000 <= run.spent.nanos <= 305_000_000
    assert site.provider.bill_usd <= 0.305
    assert run.held.tokens == 0


def test_a_budget_that_alerts_stops_nothing(site, agent, run_id):
    assert work(agent, run_id, "watched", TOPICS[:4]) == [None] * 4
    assert len(event_for(site, "alert.firing", run_id)) == 1


def test_a_rule_kills_before_the_next_action(agent, run_id):
    assert "too-dear" in work(agent, run_id, "ruled", TOPICS[:3])[-1]
    assert agent.began() == 2


def test_a_loop_is_killed(site, agent, run_id):
    assert "loop" in work(agent, run_id, "free", ["boots"] * 25)[-1]
    assert site.books.run(run_id).kill.rule == "loop"
    assert agent.began() < 20


def test_a_kill_holds_until_a_person_resumes(site, agent, run_id):
    agent.act(run_id, "free", "boots")
    site.books.kill(run_id)
    assert all("Stopped by the test" in answer for answer in work(agent, run_id, "free", TOPICS[1:3]))
    assert agent.began() == 1
    eventually(lambda: site.collector.get(f"runs/{run_id}"))
    site.collector.post(f"runs/{run_id}/resume", reason="It was a test")
    assert agent.act(run_id, "free", "hats") is None


def test_a_deadline_ends_a_hang(site, agent, run_id):
    assert "one-second" in agent.act(run_id, "hurried", HANG)
    eventually(lambda: agent.was_cancelled() or not agent.began())
    assert site.books.run(run_id).held.tokens == 0
