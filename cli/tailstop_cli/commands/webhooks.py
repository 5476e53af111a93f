"""Commands that test webhooks and show their deliveries."""

import time

import click

from tailstop_cli.connect import ask_ledger, read_ledger
from tailstop_cli.options import config_option, json_option
from tailstop_cli.terminal import print_json, print_table, printable

PATIENCE_SECONDS = 20


@click.group("webhooks")
def webhooks() -> None:
    """Try the webhooks, see their deliveries, or make a secret for one."""


@webhooks.command()
def secret() -> None:
    """Print a new signing secret."""
    from tailstop.webhooks import new_secret

    click.echo(new_secret())


@webhooks.command()
@click.argument("names", nargs=-1)
@config_option
def test(names: tuple[str, ...]) -> None:
    """Send a `webhook.test` event to these webhooks, or to all in the configuration file."""
    import logging

    from tailstop.config.file import ConfigFile
    from tailstop.errors import log
    from tailstop.ledger import Deliveries, SendTest, open_ledger
    from tailstop.webhooks import unset_variable

    log.setLevel(logging.ERROR)  # the outcome is printed below
    file = ConfigFile()
    hooks = {hook.name: hook for hook in file.current().webhooks}
    if not names and not hooks:
        raise click.ClickException(f"{file.path} has no webhooks")
    ledger = open_ledger(file)
    waiting = {ledger.do(SendTest(name)): name for name in names or hooks}
    give_up, failed = time.monotonic() + PATIENCE_SECONDS, False
    while waiting and time.monotonic() < give_up:
        time.sleep(0.05)
        for delivery in ledger.do(Deliveries(1000)):
            if delivery.id in waiting and delivery.attempts:
                failed |= delivery.error is not None
                click.echo(printable(f"{waiting.pop(delivery.id)}: {delivery.error or 'delivered'}"))
        if all(name in hooks and unset_variable(hooks[name]) for name in waiting.values()):
            give_up = min(give_up, time.monotonic() + 3)  # only a collector can send these, and it looks each second
    for name in waiting.values():
        unset = name in hooks and unset_variable(hooks[name])
        click.echo(printable(f"{name}: not sent; {f'{unset} is not set' if unset else 'no process took it'}"))
    if failed or waiting:
        raise SystemExit(1)


@webhooks.command("log")
@click.option("--limit", type=click.IntRange(1, 10_000), default=30, show_default=True)
@json_option
@config_option
def show_log(limit: int, as_json: bool) -> None:
    """List the latest deliveries."""
    import msgspec

    from tailstop.ledger import Deliveries, Delivery

    deliveries = read_ledger(Deliveries(limit), "deliveries", list[Delivery], limit=limit)
    if as_json:
        print_json({"deliveries": msgspec.to_builtins(deliveries)})
        return
    rows = [
        [d.id, f"{d.created_at.astimezone():%m-%d %H:%M:%S}", d.webhook, d.type, d.run_id, d.state, d.attempts, d.error]
        for d in deliveries
    ]
    print_table(["id", "created", "webhook", "event", "run", "state", ">attempts", "error"], rows)


@webhooks.command()
@click.argument("delivery_id")
@config_option
def retry(delivery_id: str) -> None:
    """Send a delivery again, with the same id."""
    from tailstop.ledger import Redeliver

    click.echo(printable(f"Queued for {ask_ledger(Redeliver(delivery_id)).webhook}."))


@webhooks.command()
@click.argument("delivery_id")
@config_option
def cancel(delivery_id: str) -> None:
    """Stop trying a pending delivery."""
    from tailstop.ledger import CancelDelivery

    delivery = ask_ledger(CancelDelivery(delivery_id))
    if delivery.state != "cancelled":
        raise click.ClickException(f"the delivery is not pending: its state is {delivery.state}")
    click.echo(printable(f"Cancelled for {delivery.webhook}."))
