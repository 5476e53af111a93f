import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import urllib3
from click.testing import CliRunner
from standardwebhooks import Webhook

from tailstop.config.file import ConfigError, parse
from tailstop.core.identity import own_trace_id
from tailstop.core.tool_dedupe import Report
from tailstop.ledger import Alerts, Deliveries, Figures, Kill, Notify, Redeliver, Resume, RunInfo, SetAlerts
from tailstop_cli.main import main
from tests.ledger.world import World, run, tool_call
from tests.support.receiver import SECRET
from tests.support.waiting import eventually, free_port


@contextmanager
def endpoint(status=200, **headers):
    """Keeps every request, signed or not."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.requests.append((self.rfile.read(int(self.headers["Content-Length"])), dict(self.headers)))
            self.send_response(status)
            for name, value in headers.items():
                self.send_header(name, value)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.requests, server.url = [], f"http://127.0.0.1:{server.server_port}/"
        threading.Thread(target=server.serve_forever, args=(0.005,), daemon=True).start()
        yield server
        server.shutdown()


def kill(world, run_id="run", **more):
    world.do(Kill(run_id, run=run(run_id), **more))


def tried(world, attempts=1):
    return eventually(lambda: [delivery for delivery in world.do(Deliveries()) if delivery.attempts >= attempts])[0]


def test_a_kill_is_sent_signed_with_all_that_a_receiver_needs(world, receiver):
    world.configure(receiver.config + "budgets: [{name: two, max_steps: 2}]", dashboard_url="http://127.0.0.1:8501/")
    resource = {"host.name": "box", "process.pid": 7}
    info = RunInfo("job/1", "refund", "chat", {"team": "blue"}, resource=resource, snapshot="s3://kills/1.json")
    world.calls_that_pass(4, info, 0.25, 100, reports=[Report(tool_call("lookup", failed=True), 1, "transcript")])
    assert receiver.wait_for("run.killed") == {
        "run_id": "job/1",
        "trace_id": own_trace_id("job/1"),
        "session": "chat",
        "task": "refund",
        "labels": {"team": "blue"},
        "rule": "two",
        "reason": "the run has used 2 steps of its budget of 2 steps",
        "step": 2,
        "enforced": True,
        "tokens": 200,
        "cost_usd": 0.5,
        "last_failed_tool": "lookup",
        "problem": {
            "id": (problem := world.state("job/1").problem.id),
            "title": "Killed by two",
            "runs": 1,
            "usd": 0.5,
            "url": f"http://127.0.0.1:8501/problems?id={problem}",
        },
        "snapshot": "s3://kills/1.json",
        "resource": resource,
        "url": "http://127.0.0.1:8501/run?id=job%2F1",
        "drill": False,
    }
    assert receiver.events[0]["timestamp"] == "2027-03-10T12:00:00Z"
    assert [(one.id, one.state, one.status) for one in [tried(world)]] == [(receiver.ids[0], "delivered", 200)]
    assert len(world.do(Deliveries())) == 1


def test_a_resume_says_who_and_why_and_a_drill_is_marked(local, receiver):
    local.configure(receiver.config)
    local.do(Kill("run", run=run(labels={"tailstop.drill": "true"})))
    local.do(Resume("run", by="ana", reason="false alarm"))
    data = receiver.wait_for("run.resumed")
    assert (data["by"], data["reason"], data["drill"]) == ("ana", "false alarm", True)


def test_a_failed_delivery_is_retried_by_another_process_with_the_same_id(world, receiver):
    world.configure(receiver.config)
    receiver.status = 500
    kill(world)
    assert (tried(world).state, tried(world).error) == ("pending", "the endpoint answered 500")
    world.ledger.close()
    world.ledger, receiver.status = world.process(), 200
    world.pass_time(5)
    assert world.do(Figures()).outbox_age_seconds == 5
    (world.server.ledger if world.server else world.ledger).deliver()
    assert tried(world, 2).state == "delivered"
    assert receiver.ids == [tried(world).id] * 2


def test_each_delivery_is_claimed_by_one_process(world, receiver):
    world.configure(receiver.config)
    receiver.status = 500
    for n in range(12):
        kill(world, f"r{n}")
    eventually(lambda: all(delivery.attempts for delivery in world.do(Deliveries())))
    collectors, receiver.status = [world.process(collector=True) for _ in range(3)], 200
    world.pass_time(5)
    for ledger in [*collectors, world.server.ledger if world.server else world.ledger]:
        ledger.deliver()
    eventually(lambda: world.do(Figures()).outbox_pending == 0)
    assert sorted(receiver.ids) == sorted([delivery.id for delivery in world.do(Deliveries())] * 2)


def test_retries_back_off_then_give_up_until_a_person_asks(local, receiver):
    local.configure(receiver.config)
    receiver.status = 503
    kill(local)
    for attempts in range(1, 6):
        delivery = tried(local, attempts)
        pause = (delivery.next_attempt_at - delivery.last_attempt_at).total_seconds()
        assert 2 ** (attempts - 2) <= pause <= 2 ** (attempts - 1)
        local.pass_time(4 * 86_400 if attempts == 5 else 60)
        local.ledger.deliver()
    assert tried(local, 6).state == "failed"
    receiver.status = 204
    local.do(Redeliver(delivery.id))
    assert tried(local, 7).state == "delivered"


def test_an_endpoint_that_never_answers_holds_up_no_other(local, receiver):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        dead = f'  - {{name: dead, url: "http://127.0.0.1:{silent.getsockname()[1]}/"}}\n'
        local.configure(receiver.config.replace("\n", "\n" + dead, 1))
        for n in range(20):
            kill(local, f"r{n}")
        eventually(lambda: len(receiver.events) == 20)
        assert not any(delivery.attempts for delivery in local.do(Deliveries()) if delivery.webhook == "dead")


def test_a_redirect_is_not_followed(local, receiver):
    with endpoint(307, Location=receiver.url) as moved:
        local.configure(f'webhooks: [{{name: moved, url: "{moved.url}"}}]')
        kill(local)
        assert "redirects are not followed" in tried(local).error
    assert receiver.events == []


def test_a_410_ends_the_delivery(world):
    with endpoint(410) as gone:
        world.configure(f'webhooks: [{{name: gone, url: "{gone.url}"}}]')
        kill(world)
        assert (tried(world).state, tried(world).next_attempt_at) == ("failed", None)


def test_retry_after_holds_back_every_event_for_the_endpoint(world):
    with endpoint(429, **{"Retry-After": "120"}) as busy:
        world.configure(f'webhooks: [{{name: busy, url: "{busy.url}"}}]')
        kill(world)
        first = tried(world)
        assert (first.next_attempt_at - first.last_attempt_at).total_seconds() == 120
        kill(world, "later")
        eventually(lambda: all(one.next_attempt_at == first.next_attempt_at for one in world.do(Deliveries())))
        assert len(busy.requests) == 1
        world.pass_time(121)
        (world.server.ledger if world.server else world.ledger).deliver()
        eventually(lambda: len(busy.requests) > 1)


def test_removing_a_webhook_cancels_its_events_and_spares_those_of_a_process_with_its_own(local, receiver):
    receiver.status = 500
    local.configure(receiver.config)
    local.process(receiver.config.replace("oncall", "own")).do(Kill("run", run=run()))
    eventually(lambda: [one.attempts for one in local.do(Deliveries())] == [1, 1])
    local.configure("")
    assert {one.webhook: one.state for one in local.do(Deliveries())} == {"oncall": "cancelled", "own": "pending"}
    receiver.status = 200
    local.pass_time(5)
    local.ledger.deliver()
    assert (tried(local, 2).webhook, len(receiver.ids)) == ("own", 3)


def test_a_person_cancels_a_pending_delivery(local, receiver):
    receiver.status = 500
    local.configure(receiver.config)
    kill(local)
    assert CliRunner().invoke(main, ["webhooks", "cancel", tried(local).id]).output == "Cancelled for oncall.\n"
    assert (tried(local).state, local.do(Figures()).outbox_pending) == ("cancelled", 0)
    assert "no delivery" in CliRunner().invoke(main, ["webhooks", "cancel", "typo"]).output


def test_a_short_secret_signs_nothing(local, receiver, monkeypatch):
    monkeypatch.setenv("ONCALL_SECRET", "whsec_YQ==")
    local.configure(receiver.config)
    kill(local)
    assert "24 bytes" in tried(local).error


def test_notify_and_events_choose_who_hears(local, receiver):
    hooks = [f'{{name: a, url: "{receiver.url}", secret_env: ONCALL_SECRET}}']
    hooks.append(f'{{name: b, url: "{receiver.url}", secret_env: ONCALL_SECRET, events: [run.resumed]}}')
    local.configure(f"webhooks: [{', '.join(hooks)}]")
    kill(local, "all")
    kill(local, "only-b", notify=["b"])
    kill(local, "nobody", notify=[])
    assert sorted((one.run_id, one.webhook) for one in local.do(Deliveries())) == [("all", "a"), ("only-b", "b")]


def test_an_alert_fires_once_resolves_and_fires_again(world, receiver):
    world.configure(receiver.config)
    for firing in [{"support": "high"}] * 5 + [{}] * 2 + [{"support": "high again"}] * 5:
        world.now_ns += 1000
        world.do(SetAlerts("loops", firing))
        world.do(SetAlerts("trial", firing, shadow=True))
    eventually(lambda: world.do(Figures()).outbox_pending == 0)
    assert [event["type"] for event in receiver.events] == ["alert.firing", "alert.resolved", "alert.firing"]
    alerts = [alert for alert in world.do(Alerts()) if alert.rule == "loops"]
    assert [(alert.reason, alert.resolved_at is None) for alert in alerts] == [("high again", True), ("high", False)]


def test_an_alert_about_an_unguarded_run_is_sent_once(local, receiver):
    local.configure(receiver.config)
    for _ in range(3):
        local.do(Notify(run(), "long", "steps > 3", 4))
    assert (receiver.wait_for("alert.firing")["run_id"], len(local.do(Deliveries()))) == ("run", 1)


def test_slack_gets_users_text_as_text_at_an_address_from_the_environment(local, monkeypatch):
    with endpoint() as slack:
        monkeypatch.setenv("SLACK_URL", slack.url)
        local.configure("webhooks: [{name: slack, url_env: SLACK_URL, format: slack}]")
        kill(local, "<!channel>", reason="*see* <https://example.com|here> & " + "x" * 5000)
        body = eventually(lambda: slack.requests)[0][0]
    message = json.loads(body)
    assert b"<" not in body
    assert message["text"].startswith("Kill requested: &lt;!channel&gt;: *see*")
    assert message["blocks"][1]["text"]["type"] == "plain_text"
    assert len(message["blocks"][1]["text"]["text"]) < 3000


def test_two_secrets_both_sign_while_one_replaces_the_other(local, monkeypatch):
    new = CliRunner().invoke(main, ["webhooks", "secret"]).output.strip()
    monkeypatch.setenv("BOTH", f"{SECRET} {new}")
    with endpoint() as server:
        local.configure(f'webhooks: [{{name: hook, url: "{server.url}", secret_env: BOTH}}]')
        kill(local)
        body, headers = eventually(lambda: server.requests)[0]
    assert Webhook(SECRET).verify(body, headers) == Webhook(new).verify(body, headers)


def test_a_process_without_the_secret_sends_nothing_and_a_collector_says_why(local, receiver, monkeypatch):
    monkeypatch.delenv("ONCALL_SECRET")
    local.configure(receiver.config)
    kill(local)
    local.ledger.flush()
    assert local.do(Deliveries())[0].attempts == 0
    local.process(collector=True).deliver()
    assert (tried(local).error, receiver.events) == ("ONCALL_SECRET is not set", [])


def test_a_remote_process_cannot_add_a_webhook(remote, receiver):
    remote.calls_that_pass(2, run(max_steps=1), ledger=remote.process(receiver.config))
    assert (remote.state().kill.killed, remote.do(Deliveries())) == (True, [])


def test_a_process_that_kills_and_exits_at_once_still_delivers(home, receiver):
    (home / "tailstop.yaml").write_text(receiver.config)
    script = """if True:
        import multiprocessing
        from tailstop.config.file import ConfigFile
        from tailstop.ledger import Kill, RunInfo, open_ledger
        ledger = open_ledger(ConfigFile())
        import tailstop.webhooks
        child = multiprocessing.get_context("fork").Process(target=ledger.do, args=[Kill("a", run=RunInfo("a", "t"))])
        child.start()
        child.join()
        ledger.do(Kill("b", run=RunInfo("b", "t")))"""
    subprocess.run([sys.executable, "-c", script], check=True, cwd=home)
    assert [data["run_id"] for data in receiver.of_type("run.killed")] == ["a", "b"]


def test_the_test_command_reports_each_webhook(home, receiver, monkeypatch):
    monkeypatch.setenv("BAD_SECRET", "not base64!")
    others = f'  - {{name: down, url: "http://127.0.0.1:{free_port()}/"}}\n'
    others += f'  - {{name: bad, url: "{receiver.url}", secret_env: BAD_SECRET}}\n'
    (home / "tailstop.yaml").write_text(receiver.config + others)
    result = CliRunner().invoke(main, ["webhooks", "test"])
    assert result.exit_code == 1
    for line in "oncall: delivered", "down: the endpoint takes no connection", "bad: BAD_SECRET is not whsec_":
        assert line in result.output
    assert CliRunner().invoke(main, ["webhooks", "test", "oncall"]).exit_code == 0
    assert 'no webhook is named "typo"' in CliRunner().invoke(main, ["webhooks", "test", "typo"]).output
    assert CliRunner().invoke(main, ["webhooks", "log"]).output.count("webhook.test") == 4
    assert CliRunner().invoke(main, ["webhooks", "retry", receiver.ids[0]]).output == "Queued for oncall.\n"
    eventually(lambda: receiver.ids.count(receiver.ids[0]) == 2)


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("url: example.com/hook", "http://"),
        ("format: slack", "url_env"),
        ("url: 'http://a', secret_env: whsec_a", "name"),
    ],
)
def test_a_bad_webhook_names_its_fault(entry, cause):
    with pytest.raises(ConfigError, match=cause):
        parse(f"webhooks: [{{name: hook, {entry}}}]")


def test_the_example_receiver_stops_a_killed_runs_process(home, monkeypatch):
    monkeypatch.setenv("ONCALL_SECRET", SECRET)
    example = Path(__file__).parents[2] / "examples" / "stop_receiver.py"
    with (
        subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as agent,
        subprocess.Popen([sys.executable, example, "--port=0"], stdout=subprocess.PIPE, text=True) as server,
        closing(World(home)) as world,
    ):
        try:
            url = server.stdout.readline().split()[-1]
            assert urllib3.request("POST", url, json={"type": "run.killed"}).status == 401
            world.configure(f'webhooks: [{{name: stop, url: "{url}", secret_env: ONCALL_SECRET}}]')
            world.set_time("2099-01-01T00:00:00Z")
            resource = {"host.name": socket.gethostname(), "process.pid": agent.pid}
            world.do(Kill("run", run=RunInfo("run", "task", resource=resource)))
            assert agent.wait(30) == -15
        finally:
            os.kill(server.pid, 15)
