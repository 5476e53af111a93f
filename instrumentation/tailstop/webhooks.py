"""Posting one event, as signed JSON (Standard Webhooks) or as a Slack message. The outbox decides which, and when."""

import base64
import os
from contextlib import closing
from datetime import UTC, datetime
from typing import Any

import msgspec
import standardwebhooks
import urllib3

from tailstop.core.format import exact_money
from tailstop.core.webhooks import DRILL_LABEL, Notice, PostOutcome, Webhook, check_url
from tailstop.deadline import Deadline
from tailstop.network import HttpClient, cause_of

TIMEOUT_SECONDS = 10.0
SHORTEST_SECRET_BYTES = 24  # as Standard Webhooks asks

SLACK_TITLES = {
    "run.killed": "Run killed",
    "run.resumed": "Run resumed",
    "approval.requested": "Approval needed",
    "alert.firing": "Alert firing",
    "alert.resolved": "Alert resolved",
    "pause.started": "Paused",
    "pause.ended": "Pause ended",
    "problem.opened": "Run failed",
    "problem.grew": "Runs keep failing",
    "webhook.test": "Test delivery from Tailstop",
}
SLACK_FIELDS = {
    "task": "Task",
    "run_id": "Run",
    "session": "Session",
    "pause_id": "Pause",
    "until": "Until",
    "rule": "Rule",
    "group": "Group",
    "tool": "Tool",
    "approval_id": "Approval",
    "step": "Step",
    "tokens": "Tokens",
    "last_failed_tool": "Last failed tool",
    "by": "By",
}
FIELDS_IN_BLOCK = 10  # Slack refuses more
LONGEST_TEXT = 500  # Slack refuses a field of 2,000 characters, and escaping can make one five times longer


def new_secret() -> str:
    return "whsec_" + base64.b64encode(os.urandom(32)).decode()


def unset_variable(endpoint: Webhook) -> str | None:
    names = (endpoint.url_env, endpoint.secret_env)
    return next((name for name in names if name and not os.environ.get(name, "").strip()), None)


def setup_fault(endpoint: Webhook) -> str | None:
    """Why this process could not send to it, as far as that shows without trying."""
    if name := unset_variable(endpoint):
        return f"{name} is not set"
    try:
        check_url(_url(endpoint))
        _headers(endpoint, "", b"")
    except ValueError as error:
        return str(error)
    return None


def _url(endpoint: Webhook) -> str:
    return os.environ[endpoint.url_env].strip() if endpoint.url_env else endpoint.url


def post(endpoint: Webhook, delivery_id: str, notice: Notice) -> PostOutcome:
    """No error quotes the address, which may be a secret."""
    if fault := setup_fault(endpoint):
        return PostOutcome(error=fault)
    body = msgspec.json.encode(slack_message(notice) if endpoint.format == "slack" else notice)
    try:
        with Deadline(TIMEOUT_SECONDS), closing(HttpClient(_url(endpoint), {})) as http:
            response = http.open("POST", "", body, _headers(endpoint, delivery_id, body))
            response.close()
    except urllib3.exceptions.HTTPError as error:
        return PostOutcome(error=cause_of(error))
    except ValueError as error:
        return PostOutcome(error=str(error))
    if 200 <= response.status < 300:
        return PostOutcome(response.status)
    redirected = ", and redirects are not followed" if 300 <= response.status < 400 else ""
    return PostOutcome(response.status, f"the endpoint answered {response.status}{redirected}", _retry_after(response))


def _retry_after(response: urllib3.BaseHTTPResponse) -> float:
    try:
        return urllib3.Retry().get_retry_after(response) or 0
    except (urllib3.exceptions.InvalidHeader, ValueError, OverflowError):
        return 0


def _headers(endpoint: Webhook, delivery_id: str, body: bytes) -> dict[str, str]:
    now = datetime.now(UTC)
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "tailstop",
        "webhook-id": delivery_id,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if endpoint.secret_env:
        secrets = os.environ[endpoint.secret_env].split()  # several, while one replaces another
        signers = [standardwebhooks.Webhook(_key(secret, endpoint.secret_env)) for secret in secrets]
        headers["webhook-signature"] = " ".join(signer.sign(delivery_id, now, body.decode()) for signer in signers)
    return headers


def _key(secret: str, variable: str) -> bytes:
    digits = secret.removeprefix("whsec_").rstrip("=")
    try:
        key = base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True)
    except ValueError:
        key = b""
    if len(key) < SHORTEST_SECRET_BYTES:
        raise ValueError(
            f"{variable} is not whsec_ followed by {SHORTEST_SECRET_BYTES} bytes or more in base64;"
            " make a secret with `tailstop webhooks secret`"
        )
    return key


def slack_message(notice: Notice) -> dict[str, Any]:
    """Users' text goes only into plain-text blocks, or is escaped, so it can neither mention anyone nor link."""
    data = notice.data
    title = "Kill requested" if data.get("enforced") is False else SLACK_TITLES[notice.type]
    title = f"Drill: {title}" if data.get("drill") else title
    fields = [f"{label}: {data[name]}" for name, label in SLACK_FIELDS.items() if data.get(name) not in (None, "")]
    if "cost_usd" in data:
        fields.append(f"Cost: {exact_money(data['cost_usd'])}")
    if data.get("all"):
        fields.insert(0, "Runs: all")
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(title)}]
    problem = data.get("problem")
    if problem:
        blocks.append({"type": "section", "text": _plain(_problem_in_words(problem))})
    if data.get("reason"):
        blocks.append({"type": "section", "text": _plain(data["reason"])})
    labels = [f"{name}: {value}" for name, value in data.get("labels", {}).items() if name != DRILL_LABEL]
    for texts in fields, labels:
        for first in range(0, len(texts), FIELDS_IN_BLOCK):
            blocks.append({"type": "section", "fields": list(map(_plain, texts[first : first + FIELDS_IN_BLOCK]))})
    if data.get("url"):
        link = f"<{_escaped(data['url']).replace('|', '%7C')}|Open in Tailstop>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
    summary = ": ".join(
        filter(
            None, [title, data.get("run_id") or data.get("rule"), data.get("reason") or (problem and problem["title"])]
        )
    )
    return {"text": _escaped(summary[:LONGEST_TEXT]), "mrkdwn": False, "blocks": blocks}


def _problem_in_words(problem: dict[str, Any]) -> str:
    runs = problem["runs"]
    so_far = "New problem" if runs == 1 else f"{runs:,} runs and {exact_money(problem['usd'])} so far, problem"
    return f"{so_far} {problem['id']}: {problem['title']}."


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text[:LONGEST_TEXT])[:2000], "emoji": False}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
