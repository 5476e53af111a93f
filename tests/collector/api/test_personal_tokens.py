"""Two people with a token each, on one collector and on a fleet. Neither can reach the other's runs or budget.

On the fleet each talks to a collector of their own, and the gateway is on a third machine.
"""

import json
import secrets
import sys
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from types import SimpleNamespace

import grpc
import openai
import pytest
from click.testing import CliRunner
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import connect

import tailstop
from tailstop.client import ApiError, Client
from tailstop.core.tokens import Forbidden
from tailstop.ledger import Admit, Checkpoint, Kill, LoadCheckpoint, RunInfo, SaveCheckpoint, Settle, open_ledger
from tailstop_cli.main import main
from tests.collector.api.test_access import ADMIN, AGENT, TOKENS
from tests.dashboard.test_pages import Page
from tests.ledger.world import step
from tests.support.agent_spans import STEP_USD, body_of, run_spans
from tests.support.collector import Collector
from tests.support.commands import tailstop as tailstop_command
from tests.support.gateway import Gateway, chat_body
from tests.support.provider import Provider
from tests.support.waiting import eventually

CONFIG = """
budgets:
  - {name: team-daily, per: team, every: day, max_usd: 5}
  - {name: each, per: tailstop.owner, labels: {team: "red-*"}, max_usd: 5}
  - {name: chat, per: session, max_usd: 5}
rules:
  - {name: long, when: steps > 20, then: kill}
policies:
  - {task: refunds, tools: {refund: {approval: true, approval_seconds: 0.2}}}
  - {labels: {team: green}, tools: {refund: {approval: true, approval_seconds: 0.2}}}
"""


@pytest.fixture(scope="module", params=["one collector", "fleet"])
def stack(request, tmp_path_factory):
    env, is_fleet = dict(TOKENS), request.param == "fleet"
    if is_fleet:
        env["TAILSTOP_LEDGER"] = request.getfixturevalue("postgres").new_database()
        env["TAILSTOP_STORE"] = request.getfixturevalue("clickhouse").new_database()
    with ExitStack() as started:
        provider = started.enter_context(Provider())
        config = CONFIG + f"upstreams: [{{name: openai, api: openai, url: '{provider.url}'}}]"
        collectors = [
            started.enter_context(Collector(tmp_path_factory.mktemp("home"), config, env=env, grpc=True))
            for _ in range(1 + is_fleet)
        ]
        home, env = collectors[0].home, TOKENS | {"TAILSTOP_TOKEN": AGENT}
        if is_fleet:
            home, env = tmp_path_factory.mktemp("gateway"), env | {"TAILSTOP_URL": collectors[1].url}
        gateway = started.enter_context(Gateway(home, config, env=env))
        yield SimpleNamespace(
            collectors=collectors, gateway=gateway, provider=provider, admin=Client(collectors[0].url, ADMIN)
        )


class Person:
    def __init__(self, stack, *options, name=None, collector=0, role="agent"):
        self.stack, self.collector, self.name = stack, stack.collectors[collector], name or f"p{secrets.token_hex(4)}"
        made = command(stack, "add", self.name, "--role", role, *options)
        assert made.exit_code == 0, made.output
        [self.secret] = made.stdout.splitlines()
        self.api = Client(self.collector.url, self.secret)

    def send(self, *runs):
        self.api.request("POST", "/v1/traces", body_of(*runs)).drain_conn()

    def chat(self, body=None, **said):
        return self.stack.gateway.chat(body or chat_body(secrets.token_hex(4)), token=self.secret, **said)

    def runs(self):
        return {run["id"]: run for run in self.api.get("runs")["runs"]}

    @contextmanager
    def program(self):
        """The SDK, as in a process of this person's."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setenv("TAILSTOP_URL", self.collector.url)
            patch.setenv("TAILSTOP_TOKEN", self.secret)
            try:
                yield
            finally:
                tailstop.shutdown()

    def ask(self):
        with openai.OpenAI(base_url=f"{self.stack.provider.url}/v1", api_key="dummy", max_retries=0) as model:
            return model.chat.completions.create(**chat_body(secrets.token_hex(4)))


def command(stack, *arguments):
    env = {"TAILSTOP_URL": stack.collectors[0].url, "TAILSTOP_TOKEN": ADMIN}
    return CliRunner().invoke(main, ["tokens", *arguments], env=env)


def spent(stack, value):
    return sum(use["cost_usd"] for use in stack.admin.get("budgets")["budgets"] if use["value"] == value)


@pytest.fixture
def ada(stack, run_id):
    return Person(stack, f"--label=team=blue-{run_id}")


@pytest.fixture
def bob(stack, run_id):
    return Person(stack, f"--label=team=red-{run_id}", collector=-1)


@tailstop.tool(writes=True)
def refund(order):
    return f"refunded {order}"


def test_another_token_cannot_enter_a_run_or_touch_its_checkpoint_writes_or_ceiling(stack, ada, bob, run_id):
    with ada.program(), tailstop.run("support", id=run_id, max_usd=1) as run:
        run.checkpoint({"by": "ada"})
    with bob.program():
        for ids in ({"id": run_id, "max_usd": 0.000001}, {"id": run_id}):
            with pytest.raises(tailstop.Refused, match="belongs to another token"), tailstop.run("support", **ids):
                refund("A1")
        with closing(open_ledger()) as ledger:
            info = RunInfo(run_id, "support", labels={"tailstop.owner": ada.name})
            for operation in (SaveCheckpoint(info, Checkpoint(b"1")), LoadCheckpoint(run_id), Kill(run_id, run=info)):
                with pytest.raises(Forbidden):
                    ledger.do(operation)
            assert ledger.do(Admit(RunInfo("inner", "support", parent_id=run_id), "call")).refusal.rule == "token"
            assert ledger.do(Settle("other", "call", step(400), unheld=Admit(info, "call"))).refusal.rule == "token"

    assert stack.admin.get("writes", run=run_id)["writes"] == []
    with ada.program(), tailstop.run("support", id=run_id) as run:
        assert (run.restored, refund("A1")) == ({"by": "ada"}, "refunded A1")
        ada.ask()
    state = stack.admin.get("ceilings", id=run_id)[run_id]
    assert (state["ceilings"]["max_usd"], state["kill"], state["spent"]["steps"]) == (1, None, 1)
    stored = eventually(lambda: (run := ada.runs()[run_id])["steps"] and run)
    assert (stored["guarded"], stored["labels"]["tailstop.owner"]) == (True, ada.name)


def test_an_outer_run_that_is_named_first_is_not_left_for_another_token_to_start(ada, bob, run_id):
    with bob.program(), closing(open_ledger()) as ledger:
        ledger.do(Admit(RunInfo(f"in-{run_id}", "job", parent_id=run_id), "call"))
    assert ada.chat(run=run_id).status == 403


@pytest.mark.parametrize("by", ["run id", "trace", "session", "response id"])
def test_another_tokens_spans_count_in_a_run_of_its_own(stack, ada, bob, run_id, by):
    shared = {"session": {"session.id": run_id}, "response id": {"gen_ai.response.id": run_id}}.get(by, {})
    hers = list(run_spans(run_id if by == "run id" else "", 2, ended=False, **shared))
    his = list(run_spans(run_id if by == "run id" else "", 25, ended=False, **shared))
    for span in [*hers, *his] if by == "session" else ():
        span.update(parentSpanId="", traceId=secrets.token_hex(16))
    for span in his if by == "trace" else ():
        span["traceId"] = hers[0]["traceId"]
    ada.send(hers[:2])
    bob.send(his)
    ada.send(hers[2:])

    [her_run], [his_run] = ada.runs().values(), bob.runs().values()
    assert (her_run["status"], her_run["spans"], his_run["spans"]) == ("running", 4, 50)
    assert spent(stack, f"blue-{run_id}") == pytest.approx(her_run["cost_usd"])
    if by != "response id":
        assert (her_run["steps"], his_run["status"]) == (2, "killed")
    if by == "session":
        assert spent(stack, run_id) == pytest.approx(2 * STEP_USD)


def test_spans_add_nothing_to_a_guarded_run_of_another_token_or_to_a_shared_tokens(stack, ada, bob, run_id):
    Client(ada.collector.url, AGENT).request("POST", "/v1/traces", body_of(run_spans(f"s-{run_id}", 1))).drain_conn()
    assert ada.chat(run=run_id).status == 200
    forged = {"tailstop.guard": "sdk", "tailstop.cost_nanos": 400 * 10**9, "tailstop.label.tailstop.owner": ada.name}
    bob.send(run_spans(run_id, 1, **forged), run_spans(f"s-{run_id}", 1, **forged))

    assert eventually(lambda: ada.runs().get(run_id))["cost_usd"] < 0.01
    assert stack.admin.get(f"runs/s-{run_id}")["cost_usd"] == pytest.approx(STEP_USD)
    assert bob.runs().keys() == {f"{run_id}@{bob.name}", f"s-{run_id}@{bob.name}"}


def test_a_guards_span_exempts_no_run_from_the_rules(bob, run_id):
    bob.send(list(run_spans(run_id, 1, **{"tailstop.guard": "sdk"}))[:1])
    bob.send(run_spans(run_id, 25, ended=False))
    assert bob.runs()[run_id]["kill"]["rule"] == "long"


def test_nothing_that_a_caller_says_spends_another_teams_budget(stack, ada, bob, run_id):
    blue, red, unlabelled = f"blue-{run_id}", f"red-{run_id}", Person(stack)
    for person in (bob, unlabelled):
        name = f"{person.name}-{run_id}"
        person.send(
            run_spans(f"spans-{name}", 1, **{"tailstop.label.team": blue, "tailstop.label.tailstop.drill": "1"})
        )
        assert person.chat(run=f"header-{name}", labels=f"team={blue}").status == 200
        assert person.chat(run=f"baggage-{name}", headers={"baggage": f"team={blue}"}).status == 200
        assert person.chat(path=f"/t/run=path-{name},labels=team%3D{blue}/openai/v1/chat/completions").status == 200
        with person.program(), tailstop.run("job", id=f"code-{name}", labels={"team": blue}):
            person.ask()

    runs = eventually(lambda: len(runs := bob.runs().values()) == 5 and all(run["steps"] for run in runs) and runs)
    assert {run["labels"]["team"] for run in runs} == {red}
    assert (spent(stack, blue), spent(stack, red)) == (0, pytest.approx(sum(run["cost_usd"] for run in runs)))


def test_no_number_of_labels_pushes_out_the_tokens(bob, run_id):
    for batch in range(3):
        bob.send(run_spans(run_id, 1, **{f"tailstop.label.a{batch}{n}": "x" for n in range(30)}))
    assert bob.runs()[run_id]["labels"]["team"] == f"red-{run_id}"


@pytest.mark.parametrize("option", ["--task=refunds", "--label=team=green"])
def test_naming_another_task_or_team_skips_no_approval(stack, run_id, option):
    person = Person(stack, option)
    with person.program(), tailstop.run("other", id=run_id, labels={"team": "other"}), pytest.raises(tailstop.Refused):
        refund("A1")
    assert [approval["tool"] for approval in stack.admin.get("approvals", run=run_id)["approvals"]] == ["refund"]


def test_a_task_outside_the_tokens_pattern_is_refused_by_name(stack, run_id):
    person = Person(stack, "--task=support-*")
    refused = person.chat(task="billing")
    assert (refused.status, b"billing" in refused.data) == (403, True)
    with person.program(), pytest.raises(tailstop.Refused, match='"billing"'), tailstop.run("billing"):
        pass
    assert (person.chat(run=f"a{run_id}", task="support-eu").status, person.chat(run=f"b{run_id}").status) == (200, 200)
    person.send(run_spans(f"c{run_id}", 1, task="billing"))
    runs = eventually(lambda: f"b{run_id}" in (runs := person.runs()) and runs)
    assert [runs[first + run_id]["task"] for first in "abc"] == ["support-eu", "support-*", "support-*"]


def test_at_the_gateway_a_run_is_refused_to_others_and_a_session_or_transcript_is_each_ones_own(
    stack, ada, bob, run_id
):
    assert ada.chat(run=run_id).status == 200
    calls = stack.provider.calls
    refused = bob.chat(run=run_id, max_usd=0.000001)
    assert (refused.status, b"another token" in refused.data, stack.provider.calls) == (403, True, calls)

    first = chat_body(run_id)
    reply = ada.chat(first).json()["choices"][0]["message"]
    second = first | {"messages": [*first["messages"], reply, {"role": "user", "content": "And then?"}]}
    for person in (bob, ada):
        assert person.chat(second).status == 200
    for person in (ada, bob, ada, bob):
        assert person.chat(session=f"s{run_id}").status == 200

    def steps(person):
        return sorted(run["steps"] for run in person.runs().values())

    eventually(lambda: (steps(ada), steps(bob)) == ([1, 2, 2], [1, 2]))
    assert spent(stack, f"s{run_id}") == pytest.approx(ada.runs()[f"s{run_id}"]["cost_usd"])
    assert not any(secret in str(stack.provider.requests) for secret in (ada.secret, bob.secret))


def test_the_owner_reads_and_ends_a_run_and_decisions_carry_the_tokens_name(stack, ada, bob, run_id):
    spans = list(run_spans(run_id, 1, ended=False))
    ada.send(spans)
    for name in (run_id, spans[0]["traceId"]):
        with pytest.raises(ApiError, match="another token"):
            bob.api.get(f"runs/{name}")
    assert bob.runs() == {}
    assert ada.api.post(f"runs/{run_id}/kill", {"by": "someone"})["kill"]["reason"].endswith(f"(by {ada.name})")

    boss = Person(stack, role="admin")
    boss.api.post(f"runs/{run_id}/resume", {"by": "someone"})
    assert stack.admin.get("ceilings", id=run_id)[run_id]["resumes"][0]["by"] == boss.name
    config = boss.api.get("config")
    boss.api.put("config", {"text": config["text"], "version": config["version"]})
    assert [(edit["by"], edit["request"]) for edit in stack.admin.get("edits", limit=3)["edits"]] == [
        (boss.name, "PUT /config"),
        (boss.name, "POST /runs/{run_id}/resume"),
        (ada.name, "POST /runs/{run_id}/kill"),
    ]


def test_a_reader_makes_no_calls_and_sees_no_address(stack):
    reader = Person(stack, role="reader")
    assert reader.chat().status == 403
    assert stack.provider.url not in json.dumps(reader.api.get("config"))
    assert grpc_status(reader) == grpc.StatusCode.PERMISSION_DENIED


def grpc_status(person):
    with grpc.insecure_channel(f"127.0.0.1:{person.collector.grpc_port}") as channel:
        export = channel.unary_unary("/opentelemetry.proto.collector.trace.v1.TraceService/Export")
        return export.future(b"", metadata=[("authorization", f"Bearer {person.secret}")]).code()


def test_a_revoked_token_is_refused_everywhere_and_its_successor_has_its_runs(stack, run_id):
    bob = Person(stack, collector=-1)
    address = stack.gateway.url.replace("http", "ws") + f"/t/run=socket-{run_id}/openai/v1/live"
    with bob.program(), connect(address, additional_headers={"X-Tailstop-Token": bob.secret}, proxy=None) as socket:
        with tailstop.run("job", id=run_id):
            bob.ask()
            assert (bob.chat().status, grpc_status(bob)) == (200, grpc.StatusCode.OK)
            assert command(stack, "revoke", bob.name).exit_code == 0
            time.sleep(1.2)
            assert (bob.chat().status, grpc_status(bob)) == (401, grpc.StatusCode.UNAUTHENTICATED)
            with pytest.raises(openai.RateLimitError, match=f'"{bob.name}" was revoked'):
                bob.ask()
        with pytest.raises(ApiError, match="was revoked"):
            bob.runs()
        with pytest.raises(ConnectionClosed):
            socket.recv(30)
    assert Person(stack, name=bob.name).chat(run=run_id).status == 200
    assert bob.chat().status == 401


def test_no_secret_is_stored_or_listed(stack, ada):
    ada.send(run_spans(ada.name, 1, note=f"I use {ada.secret}"))
    listed = command(stack, "list", "--json").stdout
    assert ada.name in listed
    files = [path.read_bytes() for path in ada.collector.home.rglob("*") if path.is_file()]
    span = ada.api.get(f"runs/{ada.name}/spans/" + ada.api.get(f"runs/{ada.name}/steps")["steps"][0]["span_id"])
    assert not any(ada.secret.encode() in data for data in (listed.encode(), json.dumps(span).encode(), *files))


def test_a_guards_span_that_arrives_before_its_ledger_record_is_charged_once(stack, bob, run_id):
    bob.send(list(run_spans(run_id, 1, **{"tailstop.guard": "sdk", "tailstop.cost_nanos": 10**9}))[:1])
    with bob.program(), closing(open_ledger()) as ledger:
        ledger.do(Settle(run_id, "call", step(1), unheld=Admit(RunInfo(run_id, "job"), "call")))
    assert spent(stack, f"red-{run_id}") == spent(stack, bob.name) == 1


def test_spans_are_still_stored_when_the_ledger_has_their_run_under_another_token(stack, bob, run_id):
    bob.send(list(run_spans(run_id, 1, ended=False, **{"tailstop.guard": "sdk"}))[:1])
    assert stack.gateway.chat(run=run_id, token=AGENT).status == 200
    bob.send(run_spans(run_id, 25, ended=False))
    assert bob.runs()[run_id]["steps"] >= 25


def test_a_program_under_the_supervisor_or_behind_two_guards_is_charged_once_to_its_token(stack, bob, run_id):
    env = stack.provider.environment | {
        "TAILSTOP_URL": bob.collector.url,
        "TAILSTOP_TOKEN": bob.secret,
        "OPENAI_API_KEY": "x",
    }
    program = f"import openai; openai.OpenAI().chat.completions.create(**{chat_body()})"
    done = tailstop_command("run", f"--id=s{run_id}", "--max-usd=1", "--", sys.executable, "-c", program, env=env)
    assert done.returncode == 0, done.stderr
    address = {"base_url": f"{stack.gateway.url}/openai/v1", "default_headers": {"X-Tailstop-Token": bob.secret}}
    with bob.program(), tailstop.run("job", id=run_id), openai.OpenAI(api_key="dummy", **address) as model:
        model.chat.completions.create(**chat_body())
    eventually(lambda: [run["steps"] for run in bob.runs().values()] == [1, 1])
    assert spent(stack, f"red-{run_id}") == pytest.approx(sum(run["cost_usd"] for run in bob.runs().values()))


def test_what_one_token_left_unsent_in_a_home_is_not_sent_as_anothers(stack, ada, run_id):
    leaver = Person(stack)
    command(stack, "revoke", leaver.name)
    with leaver.program(), suppress(tailstop.Refused), tailstop.run("job", id=f"left-{run_id}"):
        pass
    with ada.program(), tailstop.run("job", id=run_id):
        pass
    assert eventually(ada.runs).keys() == {run_id}


def test_the_dashboard_lets_a_reader_in_until_the_token_is_revoked(stack, ada, run_id, monkeypatch):
    reader = Person(stack, role="reader")
    ada.send(run_spans(run_id, 1))
    monkeypatch.setenv("TAILSTOP_URL", reader.collector.url)
    assert "Sign in" in Page().sign_in(ada.secret).text
    for path in ("show", "runs", "alerts", "rules"):
        page = Page(path).sign_in(reader.secret)
        assert "Sign in" not in page.text
        assert "may not do this" not in page.text
    command(stack, "revoke", reader.name)
    eventually(lambda: "Sign in" in page.run().text)
