"""A step's usage and cost as the run's profile needs them."""

from tailstop.core.events import Billed, Usage
from tailstop.core.prices import Prices, Served
from tailstop_collector.normalize.record import Record

_LIST_PRICES = Prices()


def billed_of(step: Record) -> Billed | None:
    """None when its usage is a guess."""
    guessed = not step.metered or step.input_guessed or step.failed or (step.guard and step.estimated)
    if guessed and step.prompt is None:  # a guard describes the prompt only with usage that was reported
        return None
    billed = Billed(
        step.input_tokens, step.output_tokens, step.cache_read_tokens, step.cache_write_tokens, step.reasoning_tokens,
        step.cost_parts, step.read_rate, step.long_cache, step.prompt,
    )  # fmt: skip
    if not step.cost_parts:
        _divide_by_list_prices(billed, step)
    return billed


def _divide_by_list_prices(billed: Billed, step: Record) -> None:
    """Format 1 kept only a step's whole cost."""
    tariff = _LIST_PRICES.tariff(Served(step.model), step.start_ns)
    listed = tariff.cost(Usage(step.input_tokens, step.output_tokens, step.cache_read_tokens, step.cache_write_tokens))
    billed.cost_parts = listed.scaled_to(step.cost_nanos).parts
    if listed.nanos and (step.guard or step.cache_read_tokens or step.cache_write_tokens):
        billed.read_rate = tariff.rates(step.input_tokens).cache_read * step.cost_nanos / listed.nanos
