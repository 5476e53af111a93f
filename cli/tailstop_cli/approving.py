"""What `approve` and `deny` share."""

from urllib.parse import quote

import click
import msgspec

from tailstop.core.approvals import Approval
from tailstop_cli.deciding import ask_ledger, post_if_running
from tailstop_cli.terminal import printable


def decide(approval_or_run: str, approve: bool, by: str, reason: str) -> None:
    path = f"approvals/{quote(approval_or_run, safe='')}/{'approve' if approve else 'deny'}"
    if answer := post_if_running(path, {"by": by, "reason": reason}):
        approval = msgspec.convert(answer, Approval)
    else:
        from tailstop.ledger import Decide

        approval = ask_ledger(Decide(approval_or_run, approve, by, reason))
    click.echo(printable(f"{approval.status.capitalize()} {approval.id}: {approval.tool} {approval.arguments}"))
