import json

import pytest

from tailstop.core.redact import REDACTED, scrub, scrub_text
from tests.collector.normalize.building import chat, new_trace, pairs, span, tool
from tests.collector.normalize.conftest import read_all

DUMMY = "dummy" + "0123456789" * 3
KEY = f"sk-proj-{DUMMY}"
FIELDS = {
    "max_tokens": 5,
    "api_key": f'a"{DUMMY}\\',
    "tools": [{"type": "mcp", "authorization": DUMMY}],
    "keep": "this",
}


@pytest.mark.parametrize(
    "attributes",
    [
        {"api_key": DUMMY},
        {"http.request.header.authorization": [f"Basic {DUMMY}"]},
        {"http.request.header.x-goog-api-key": DUMMY},
        {"llm.invocation_parameters": json.dumps(FIELDS)},
        {"input.value": json.dumps({"arguments": json.dumps(FIELDS)})},
        {"hidden_params": repr(FIELDS)},
        {"options": FIELDS},
        {"url.full": f"https://example.com/v1?alt=sse&api_key={DUMMY}"},
        {"url.full": f"https://example.com/v1?alt=sse&key={DUMMY}"},
        {"url.full": f"https://example.com/a.txt?sv=2024&sig={DUMMY}"},
        {"url.full": f"https://example.com/a.txt?X-Amz-Expires=60&X-Amz-Signature={DUMMY}"},
        {"url.full": f"https://hooks.slack.com/services/T0/B0/{DUMMY}"},
        {"db.connection_string": f"postgresql://app:bare@{DUMMY}@db/app"},
        *(
            {"input.value": f"why is {prefix}{DUMMY} refused?"}
            for prefix in ("AQ.", "bedrock-api-key-", "csk-", "fw_", "tgp_v1_", "nvapi-", "ek_")
        ),
        {"db.connection_string": f"postgresql://app:{DUMMY}@db/app"},
        {"gen_ai.input.messages": f"my key is\n{KEY}"},
        {"gen_ai.input.messages": json.dumps([f"my key is\n{KEY}"])},
        {"command": f"curl -H 'Authorization: Bearer {DUMMY}'"},
        {"env": f"HOME=/\nOPENAI_API_KEY={DUMMY}\n"},
        {"tailstop.label.who": KEY, "tailstop.task": KEY, "session.id": KEY, "tailstop.label.password": DUMMY},
    ],
)
def test_no_key_is_stored_whoever_sent_it(attributes):
    step = chat(new_trace(), 0, 1, more=attributes, parent=None, resource=attributes)
    step["events"] = [{"name": "exception", "attributes": pairs(attributes)}]
    records, details = read_all(chat(new_trace(), 0, 1), step, span(new_trace(), 0, 1, name=f"GET /?key={KEY}"))
    assert DUMMY not in repr(records) + repr(details)
    assert records[1].input_tokens == json.loads(details[1])["gen_ai.usage.input_tokens"] == 100


def test_scrubbed_json_is_still_json():
    assert json.loads(scrub_text(json.dumps(FIELDS))) == scrub(FIELDS)
    assert json.loads(json.loads(scrub_text(json.dumps(json.dumps(FIELDS))))) == scrub(FIELDS)
    assert scrub(FIELDS) == FIELDS | {"api_key": REDACTED, "tools": [{"type": "mcp", "authorization": REDACTED}]}


@pytest.mark.parametrize(
    "text",
    [
        "task-0123456789012345678901234",
        "if password==other:",
        '{"next_page_token": "abc"}',
        "Unexpected token: foo",
        "signature=f(x)",
        "week_" + "a" * 30,
        "fw_update_for_the_second_router",
    ],
)
def test_ordinary_text_is_left_alone(text):
    assert scrub_text(text) == text


def test_a_key_in_the_arguments_does_not_hide_a_repeat():
    one, other = read_all(*(tool(new_trace(), 0, 1, arguments=json.dumps(FIELDS)) for _ in range(2)))[0]
    assert one.arguments == other.arguments != 0


def test_drop_content_keeps_figures_and_fingerprints_but_no_text():
    step = chat(new_trace(), 0, 1, more={"gen_ai.input.messages": "private", "app.note": ["private"]}, failed=True)
    step["events"] = [{"name": "exception", "attributes": pairs({"exception.message": "private"})}]
    step["status"]["message"] = "private"
    spans = step, tool(new_trace(), 0, 1, arguments="private", result="private")
    records, details = read_all(*spans, config="drop_content: true")
    assert b"private" not in b"".join(details) and b"gpt-4.1" in details[0]
    assert records == read_all(*spans)[0]
