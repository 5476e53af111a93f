import click
import msgspec

from tailstop.core.approvals import Approval, Status
from tailstop_cli.deciding import ask_ledger, if_running
from tailstop_cli.main import config_option
from tailstop_cli.terminal import json_option, print_json, printable

LIMIT = 1000


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--all", "everything", is_flag=True, help="Also those that were answered, or expired.")
@json_option
@config_option
def command(run_id: str | None, everything: bool, as_json: bool) -> None:
    """List the tool calls that wait for a person, with their arguments."""
    status: Status | None = None if everything else "pending"
    if answer := if_running(lambda client: client.get("approvals", run=run_id, status=status, limit=LIMIT)):
        approvals = msgspec.convert(answer["approvals"], list[Approval])
    else:
        from tailstop.ledger import Approvals

        approvals = ask_ledger(Approvals(run_id, status, LIMIT))
    if as_json:
        print_json({"approvals": msgspec.to_builtins(approvals)})
    else:
        click.echo("\n\n".join(map(_described, approvals)) or "Nothing is waiting.")


def _described(approval: Approval) -> str:
    standing = f"{approval.status} by {approval.by}" if approval.by else approval.status
    if approval.status == "pending":
        standing += f" until {approval.expires_at:%Y-%m-%d %H:%M} UTC"
    lines = [f"{approval.id}  run {approval.run_id}  {approval.task}  {standing}", f"  {approval.question}"]
    lines += [f"  operation {approval.operation_id}"] * (approval.cause == "unfinished")
    return "\n".join(map(printable, [*lines, f"  {approval.arguments}"]))
