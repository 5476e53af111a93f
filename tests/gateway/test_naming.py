import secrets

import pytest

from tailstop.gateway.addresses import base_urls
from tests.support.gateway import CHAT, chat_body
from tests.support.provider import Reply


def passed(replies):
    return [reply.status == 200 for reply in replies]


def traceparent(trace_id):
    return {"traceparent": f"00-{trace_id}-{secrets.token_hex(8)}-01"}


def test_headers_name_the_run_and_go_no_further(gateway, provider, books, run_id):
    gateway.chat(run=run_id, task="refund", session="ticket-1", labels="tier=free, city=K%C3%B6ln")
    run = books.run(run_id)
    assert (run.task, run.session, run.labels) == ("refund", "ticket-1", {"tier": "free", "city": "Köln"})
    assert not [name for name in provider.requests[0].headers if "tailstop" in name.lower()]


def test_the_path_names_the_run(gateway, provider, books, run_id):
    odd_id = f"{run_id} é/a,b=c%"
    base = base_urls("", run=odd_id, task="refund", max_steps=1)["OPENAI_BASE_URL"]
    assert passed(gateway.chat(path=f"{base}/chat/completions") for _ in range(2)) == [True, False]
    assert (books.run(odd_id).task, provider.requests[0].path) == ("refund", "/v1/chat/completions")


def test_another_name_is_no_way_out_of_the_paths_run(gateway, provider, books, run_id):
    path = f"/t/run={run_id},max-steps=3{CHAT}"
    replies = [
        gateway.chat(path=path, run=f"{run_id}-inner", max_steps=50),
        gateway.chat(path=path, headers=traceparent(secrets.token_hex(16))),
        gateway.chat(path=path, headers={"baggage": f"tailstop.run.id={run_id}-baggage"}),
        gateway.chat(path=path, run=f"{run_id}-other"),
    ]
    assert passed(replies) == [True, True, True, False]
    assert (books.run(run_id).spent.steps, books.run(f"{run_id}-inner")) == (3, None)


def test_a_trace_is_a_run(gateway, provider, books):
    trace_id = secrets.token_hex(16)
    for text in ("one", "two"):
        gateway.chat(chat_body(text), headers=traceparent(trace_id))
    assert books.run(trace_id).spent.steps == 2
    assert trace_id in provider.requests[0].headers["traceparent"]
    assert gateway.chat(headers={"traceparent": "nonsense"}).status == 200


@pytest.mark.parametrize("header", ["X-Claude-Code-Session-Id", "session-id", "session_id", "X-Tailstop-Session"])
def test_a_session_is_a_run(gateway, provider, run_id, header):
    replies = [gateway.chat(chat_body(f"question {n}"), headers={header: run_id}, task="short") for n in range(3)]
    assert passed(replies) == [True, True, False]
    assert gateway.chat(headers={header: f"{run_id}-next"}, task="short").status == 200


def test_with_no_name_a_transcript_is_a_run(gateway, provider, run_id):
    provider.script = lambda request: Reply(text=f"Answer {'again ' * request.number}")
    body, replies = chat_body(run_id), []
    for turn in ("And then?", "Why?", "Thanks."):
        replies.append(reply := gateway.chat(body, task="short"))
        if reply.status == 200:
            body["messages"] += [reply.json()["choices"][0]["message"], {"role": "user", "content": turn}]
    assert passed(replies) == [True, True, False]
    assert passed(gateway.chat(chat_body(f"{run_id} {n}"), task="short") for n in range(3)) == [True] * 3


def test_a_label_shares_a_budget_between_runs(gateway, provider, books, run_id):
    replies = [gateway.chat(run=f"{run_id}-{n}", labels=f"team={run_id}") for n in range(3)]
    assert passed(replies) == [True, True, False]
    assert "team-steps" in replies[-1].json()["error"]["message"]


def test_a_header_lowers_a_ceiling(gateway, provider, run_id):
    assert passed(gateway.chat(run=run_id, task="short", max_steps=1) for _ in range(2)) == [True, False]


def test_no_header_raises_a_ceiling(gateway, provider, run_id):
    assert passed(gateway.chat(run=run_id, task="short", max_steps=9) for _ in range(3)) == [True, True, False]
    other = f"{run_id}-other"
    replies = [gateway.chat(run=other, max_steps=2), gateway.chat(run=other, max_steps=9), gateway.chat(run=other)]
    assert passed(replies) == [True, True, False]


def test_no_header_lifts_the_backstop(gateway, provider, run_id):
    provider.script = Reply(input_tokens=13_000_000)
    assert passed(gateway.chat(run=run_id, max_usd=1000) for _ in range(2)) == [True, False]


def test_another_task_is_no_way_out_of_a_budget(gateway, provider, run_id):
    assert passed(gateway.chat(run=run_id, task=task) for task in ("short", "long", "longer")) == [True, True, False]


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ({"max_usd": "nan"}, "max-usd must be a number"),
        ({"max_usd": "-1"}, "max-usd must be a number"),
        ({"max_usd": "$5"}, "not '$5'"),
        ({"max_steps": "2.5"}, "max-steps must be a whole number"),
        ({"max_cost": "1"}, "unknown header x-tailstop-max-cost"),
        ({"run": "x" * 300}, "at most 256 characters"),
        ({"run": "caf\xe9"}, "printable UTF-8"),
        ({"labels": "blue"}, "team=blue"),
        ({"labels": "tailstop.drill=1"}, "Tailstop's own"),
        ({"path": f"/t/ceiling=1{CHAT}"}, "name=value pairs"),
    ],
)
def test_what_cannot_be_understood_is_refused_with_the_cause(gateway, provider, said, cause):
    reply = gateway.chat(**said)
    assert (reply.status, provider.requests) == (400, [])
    assert cause in reply.json()["error"]["message"]


def test_a_new_trace_for_each_call_leaves_a_session_one_run(gateway, provider, books, run_id):
    for text in ("one", "two"):
        gateway.chat(chat_body(text), headers=traceparent(secrets.token_hex(16)), session=run_id)
    assert books.run(run_id).spent.steps == 2


def test_a_new_trace_for_each_call_leaves_a_transcript_one_run(gateway, provider, books, run_id):
    first, body = secrets.token_hex(16), chat_body(run_id)
    gateway.chat(body, headers=traceparent(first))
    body["messages"] += [{"role": "assistant", "content": Reply().text}, {"role": "user", "content": "More"}]
    gateway.chat(body, headers=traceparent(secrets.token_hex(16)))
    assert books.run(first).spent.steps == 2


def test_a_plus_in_baggage_is_no_space(gateway, books, run_id):
    gateway.chat(headers={"baggage": f"tailstop.run.id={run_id}+1%20a"})
    assert books.run(f"{run_id}+1 a").spent.steps == 1


def test_baggage_gives_labels_and_headers_outrank_it(gateway, provider, books, run_id):
    carried = "user.id=ann,tailstop.label.tier=free,tailstop.label.tailstop.own=x"
    gateway.chat(run=run_id, labels="tier=gold", headers={"baggage": carried})
    assert books.run(run_id).labels == {"tier": "gold", "user": "ann"}
