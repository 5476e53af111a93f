"""The tools and the policy of a support agent, which `plain_loop.py` and `graph.py` share."""

import json
from pathlib import Path

import tailstop

MODEL = "gpt-4.1"
INSTRUCTIONS = "You work in customer support. Look the account up first. Refund a double charge, and nothing else."
QUESTION = "I am customer 42, and you charged me twice for order A-1001."
ACCOUNTS = {42: {"name": "Ada", "active": True, "charges": [{"order": "A-1001", "usd": 25}] * 2}}
BANK = Path("refunds.jsonl")


@tailstop.tool(repeats="reuse")
def lookup_account(customer: int) -> dict:
    """Gives a customer's account, with its charges."""
    return ACCOUNTS.get(customer, {"error": "no such customer"})


@tailstop.tool(writes=True, approval=True)
def refund(order: str, usd: float) -> dict:
    """Pays money back for an order."""
    return pay({"order": order, "usd": usd, "idempotency_key": tailstop.operation_id()})


def pay(payment: dict) -> dict:
    """Stands in for a bank, and a careless one: it pays as often as it is asked."""
    with BANK.open("a") as payments:
        payments.write(json.dumps(payment) + "\n")
    return {"refunded_usd": payment["usd"]}


def account_is_active(ticket: dict) -> bool:
    """Only an active account can go to billing."""
    return ticket["account"].get("active", False)


POLICY = tailstop.Policy(
    states={
        "triage": tailstop.State(tools=["lookup_account"], next=["billing"]),
        "billing": tailstop.State(tools=["lookup_account", "refund"], next=[], precondition=account_is_active),
    }
)


def support_run(ticket_id: str):
    return tailstop.run("support", id=ticket_id, max_usd=0.50, max_steps=12, max_seconds=120, policy=POLICY)
