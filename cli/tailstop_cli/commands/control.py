"""Commands that record a person's decision: kill, resume, approve and deny. They work with no collector running."""

from typing import Any
from urllib.parse import quote

import click
import msgspec

from tailstop.client import run_path
from tailstop.core.approvals import Approval, Status
from tailstop.core.format import plural
from tailstop.core.runs import KillRecord
from tailstop_cli.connect import ask_collector_or_ledger
from tailstop_cli.options import ceiling_option, ceiling_options, config_option, decision_options, json_option
from tailstop_cli.terminal import print_json, printable

MAX_APPROVALS = 1000


@click.command()
@click.argument("run_id", metavar="ID")
@decision_options
@config_option
def kill(run_id: str, by: str, reason: str) -> None:
    """Kill a run: its next call is refused, until someone resumes it."""
    decision = {"by": by, "reason": reason or "killed by hand"}
    killed = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.post(run_path(run_id, "kill"), decision)["kill"], KillRecord),
        lambda ledger: ledger.Kill(run_id, **decision),
    )
    unguarded = f"Kill requested for {run_id}. No guard stands in its path, so only the webhook can stop it."
    click.echo(printable(f"Killed {run_id}." if killed.enforced else unguarded))


@click.command()
@click.argument("run_id", metavar="[ID]", required=False)
@click.option("--rule", metavar="NAME", help="Resume every run that this rule killed, in place of one run.")
@ceiling_options
@ceiling_option("--max-tool-calls", int)
@decision_options
@config_option
def resume(run_id: str | None, rule: str | None, by: str, reason: str, **ceilings: Any) -> None:
    """Lift a kill. A ceiling that was spent must be raised."""
    decision = {"by": by, "reason": reason}
    if run_id and not rule:
        ask_collector_or_ledger(
            lambda client: client.post(run_path(run_id, "resume"), decision | ceilings),
            lambda ledger: ledger.Resume(run_id, ceilings=ledger.Ceilings(**ceilings), **decision),
        )
        click.echo(printable(f"Resumed {run_id}."))
    elif rule and not run_id and all(value is None for value in ceilings.values()):
        resumed = ask_collector_or_ledger(
            lambda client: client.post("resume", {"rule": rule, **decision})["resumed"],
            lambda ledger: ledger.ResumeRule(rule, **decision),
        )
        click.echo(f"Resumed {plural(len(resumed), 'run')}.")
    else:
        raise click.UsageError("give a run's id, or --rule alone")


@click.command()
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--all", "everything", is_flag=True, help="Also those that were answered, or expired.")
@json_option
@config_option
def approvals(run_id: str | None, everything: bool, as_json: bool) -> None:
    """List the tool calls that wait for a person, with their arguments."""
    status: Status | None = None if everything else "pending"
    query = {"run": run_id, "status": status, "limit": MAX_APPROVALS}
    found = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.get("approvals", **query)["approvals"], list[Approval]),
        lambda ledger: ledger.Approvals(run_id, status, MAX_APPROVALS),
    )
    if as_json:
        print_json({"approvals": msgspec.to_builtins(found)})
    else:
        click.echo("\n\n".join(map(_described, found)) or "Nothing is waiting.")


def _described(approval: Approval) -> str:
    status = f"{approval.status} by {approval.by}" if approval.by else approval.status
    if approval.status == "pending":
        status += f" until {approval.expires_at:%Y-%m-%d %H:%M} UTC"
    lines = [f"{approval.id}  run {approval.run_id}  {approval.task}  {status}", f"  {approval.question}"]
    if approval.cause == "unfinished":
        lines.append(f"  operation {approval.operation_id}")
    return "\n".join(map(printable, [*lines, f"  {approval.arguments}"]))


@click.command()
@click.argument("approval_or_run", metavar="ID")
@decision_options
@config_option
def approve(approval_or_run: str, by: str, reason: str) -> None:
    """Let a waiting tool call run, with the arguments that `approvals` shows. ID is the approval's, or its run's."""
    _decide(approval_or_run, approved=True, by=by, reason=reason)


@click.command()
@click.argument("approval_or_run", metavar="ID")
@decision_options
@config_option
def deny(approval_or_run: str, by: str, reason: str) -> None:
    """Refuse a waiting tool call. The model is told the reason. ID is the approval's, or its run's."""
    _decide(approval_or_run, approved=False, by=by, reason=reason)


def _decide(approval_or_run: str, *, approved: bool, by: str, reason: str) -> None:
    path = f"approvals/{quote(approval_or_run, safe='')}/{'approve' if approved else 'deny'}"
    approval = ask_collector_or_ledger(
        lambda client: msgspec.convert(client.post(path, {"by": by, "reason": reason}), Approval),
        lambda ledger: ledger.Decide(approval_or_run, approved, by, reason),
    )
    click.echo(printable(f"{approval.status.capitalize()} {approval.id}: {approval.tool} {approval.arguments}"))
