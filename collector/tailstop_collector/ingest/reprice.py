"""Pricing stored steps again, after the user's `prices` or the price list has changed."""

from functools import partial

from msgspec import Struct, structs

from tailstop.core.events import NANOS_PER_USD, Usage
from tailstop.core.prices import Basis, Prices, Served
from tailstop_collector.ingest.changeset import Changeset
from tailstop_collector.ingest.run_writer import RunWriter
from tailstop_collector.normalize.calls import set_cost
from tailstop_collector.normalize.record import Record
from tailstop_collector.store import Store
from tailstop_collector.store.tables import Parameters

SPANS_AT_ONCE = 3000  # ingest waits for each portion


class Repriced(Struct):
    """Of the runs whose cost changed, or whose mark as an estimate did."""

    runs: int = 0
    steps: int = 0
    before_usd: float = 0.0
    after_usd: float = 0.0


def reprice(store: Store, writer: RunWriter, where: str, params: Parameters, *, dry_run: bool) -> Repriced:
    prices, done = Prices(writer.judging().config.prices), Repriced()
    for ids, _, _ in store.portions(where, params, SPANS_AT_ONCE):
        writer.edit(partial(_reprice_runs, ids=ids, prices=prices, done=done, dry_run=dry_run))
    return done


def _reprice_runs(change: Changeset, *, ids: list[str], prices: Prices, done: Repriced, dry_run: bool) -> None:
    for run in change.stored(ids):
        pairs = [(old, new) for old in run.records if (new := _priced_again(old, prices))]
        if not pairs:
            continue
        counted = [new.cost_nanos - old.cost_nanos for old, new in pairs if old.counted]
        before = run.summary.cost_nanos
        if not dry_run:
            change.replace_records(run, [new for _, new in pairs])
        done.runs += 1
        done.steps += len(counted)
        done.before_usd += before / NANOS_PER_USD
        done.after_usd += (before + sum(counted) if dry_run else run.summary.cost_nanos) / NANOS_PER_USD


def _priced_again(old: Record, prices: Prices) -> Record | None:
    """None if nothing changes."""
    basis = old.basis or _basis_of_format_1(old, prices)
    if basis is None or basis.flat:
        return None
    new = structs.replace(old)
    counts = Usage(old.input_tokens, old.output_tokens, old.cache_read_tokens, old.cache_write_tokens)
    set_cost(new, basis, basis.usage or counts, prices)
    return None if (new.cost_nanos, new.estimated) == (old.cost_nanos, old.estimated) else new


def _basis_of_format_1(record: Record, prices: Prices) -> Basis | None:
    """Such a step does not say its host, tier or media. So it changes only if it was a guess, or the user prices it."""
    if not (record.input_tokens or record.output_tokens) or record.kind == "tool":
        return None
    served = Served(record.model)
    tariff = prices.tariff(served, record.start_ns)
    if tariff.from_user or (record.estimated and tariff.known):
        return Basis(served, guessed=record.estimated)
    return None
