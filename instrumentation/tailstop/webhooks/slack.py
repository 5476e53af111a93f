"""An event as a message for a Slack incoming webhook."""

from typing import Any

from tailstop.core.webhooks import Notice

TITLES = {
    "run.killed": "Run killed",
    "run.resumed": "Run resumed",
    "approval.requested": "Approval needed",
    "alert.firing": "Alert firing",
    "alert.resolved": "Alert resolved",
    "webhook.test": "Test delivery from Tailstop",
}
FIELDS = {
    "task": "Task",
    "run_id": "Run",
    "rule": "Rule",
    "group": "Group",
    "tool": "Tool",
    "approval_id": "Approval",
    "step": "Step",
    "tokens": "Tokens",
    "last_failed_tool": "Last failed tool",
    "by": "By",
}
LONGEST_TEXT = 500  # Slack refuses a field of 2,000 characters, and escaping can make one five times longer


def message(notice: Notice) -> dict[str, Any]:
    """Users' text goes only into plain-text blocks, or is escaped, so it can neither mention anyone nor link."""
    data = notice.data
    title = "Kill requested" if data.get("enforced") is False else TITLES[notice.type]
    title = f"Drill: {title}" if data.get("drill") else title
    fields = [f"{label}: {data[name]}" for name, label in FIELDS.items() if data.get(name) not in (None, "")]
    if "cost_usd" in data:
        fields.append(f"Cost: ${data['cost_usd']:,.4f}")
    blocks: list[dict[str, Any]] = [{"type": "header", "text": _plain(title)}]
    if data.get("reason"):
        blocks.append({"type": "section", "text": _plain(data["reason"])})
    if fields:
        blocks.append({"type": "section", "fields": [_plain(field) for field in fields]})
    if data.get("url"):
        link = f"<{_escaped(data['url']).replace('|', '%7C')}|Open in Tailstop>"
        blocks.append({"type": "section", "text": {"type": "mrkdwn", "text": link, "verbatim": True}})
    summary = ": ".join(filter(None, [title, data.get("run_id") or data.get("rule"), data.get("reason")]))
    return {"text": _escaped(summary[:LONGEST_TEXT]), "mrkdwn": False, "blocks": blocks}


def _plain(text: str) -> dict[str, Any]:
    return {"type": "plain_text", "text": _escaped(text[:LONGEST_TEXT])[:2000], "emoji": False}


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
