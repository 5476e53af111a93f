"""Fills in the record of a model call or a tool call that another library reported."""

import re
from functools import lru_cache
from typing import Any

from msgspec import structs

from tailstop.core import fingerprints, hosted_tools
from tailstop.core.events import NANOS_PER_USD, Usage
from tailstop.core.price_list import billing_provider
from tailstop.core.prices import Basis, Prices, Served, estimate_tokens
from tailstop.core.usage import add_units, has_details, has_long_cache, objects_in, read_usage, reconcile
from tailstop.core.values import count_of, first_count, first_name, name_of, parsed
from tailstop_collector.normalize import messages
from tailstop_collector.normalize.conventions.genai import MEDIA_UNITS
from tailstop_collector.normalize.dialect import Keys, Names
from tailstop_collector.normalize.plans import Numbered, ReadPlan
from tailstop_collector.normalize.record import MAX_NANOS, Record
from tailstop_collector.otlp.spans import STATUS_MESSAGE, Attributes

# What a call is taken to have used when its span has neither counts nor text.
UNSEEN_INPUT_TOKENS = 4000
UNSEEN_OUTPUT_TOKENS = 500

SYSTEM_INSTRUCTIONS = "gen_ai.system_instructions"

_LIST_PRICES = Prices()
_MAX_CALLS = 64  # of one reply, kept by name
_INTERRUPTED = re.compile("timeout|timed out|cancel|abort|interrupt|GeneratorExit", re.IGNORECASE)
_RESPONSE_ID = re.compile(r'"id": ?"((?:chatcmpl-|msg_|resp_)[\w-]{4,100})"')
_of_short_arguments = lru_cache(1024)(fingerprints.of_arguments)


def read_step(record: Record, attributes: Attributes, plan: ReadPlan, prices: Prices) -> None:
    keys = plan.keys
    if keys.response_id:
        record.response_id = first_name(attributes, keys.response_id)
    whole = _read_reply(record, attributes, plan) if keys.reply or plan.numbered_reply else None
    if keys.prompt or plan.numbered_prompt:
        _read_prompt(record, attributes, plan)
    if keys.turn:
        record.user_message = fingerprints.of_arguments([first_name(attributes, keys.turn)])
    read_cost(record, attributes, plan, prices, whole)


def read_messages(record: Record, attributes: Attributes, plan: ReadPlan) -> None:
    """For a log event that holds some of a model call's content."""
    if plan.keys.reply:
        _read_reply(record, attributes, plan)
    if plan.keys.prompt:
        _read_prompt(record, attributes, plan)


def read_cost(record: Record, attributes: Attributes, plan: ReadPlan, prices: Prices, whole: Any = None) -> None:
    """`whole` is the provider's own reply where the span has it, which knows more than the library's counts."""
    keys = plan.keys
    region, guessed = "", False
    tier = first_name(attributes, keys.service_tier) if keys.service_tier else ""
    speed = first_name(attributes, keys.speed) if keys.speed else ""
    answered = first_name(attributes, keys.model) if keys.model else ""
    requested = first_name(attributes, keys.requested_model)
    if not (requested or answered) and keys.prompt and isinstance(request := parsed(attributes[keys.prompt[0]]), dict):
        requested = name_of(request.get("model"))
    if plan.plain_usage:
        used = Usage(first_count(attributes, keys.input), first_count(attributes, keys.output))
    else:
        used = counted_usage(attributes, keys)
    record.context_tokens = used.input_tokens
    if whole or keys.usage:
        objects = [attributes[key] for key in keys.usage]
        if whole:
            objects.append(whole.get("usage") or whole.get("usage_metadata") or whole.get("usageMetadata"))
            tier, answered = tier or name_of(whole.get("service_tier")), answered or name_of(whole.get("model"))
        for found in (read_usage(sent) for sent in map(parsed, objects) if isinstance(sent, dict)):
            tier, speed, region = tier or found.service_tier, speed or found.speed, region or found.region
            if _detail(found.usage) > _detail(used):
                used, record.context_tokens, record.compaction = found.usage, found.context_tokens, found.compaction
        if whole and (
            calls := [(name_of(one.get("type")), one.get("action")) for one in objects_in(whole.get("output"))]
        ):
            guessed = hosted_tools.add_used(used, calls, whole.get("tool_usage"), whole.get("tools"))
        if whole and "candidates" in whole:
            hosted_tools.add_grounding(used, answered or requested, whole["candidates"])
    record.metered = used.input_tokens > 0 or used.output_tokens > 0
    if not used.input_tokens and record.kind == "step":
        _estimate(record, used, attributes, plan)
    provider = first_name(attributes, keys.provider)
    if keys.address:
        provider = billing_provider(provider, first_name(attributes, keys.address))
    served = Served(requested, answered, provider, tier, speed, region)
    record.model = prices.tariff(served, record.start_ns).model
    record.input_tokens, record.output_tokens = used.input_tokens, used.output_tokens
    record.cache_read_tokens, record.cache_write_tokens = used.cache_read_tokens, used.cache_write_tokens
    if keys.cost_usd and used.cache_write_tokens and not used.cache_write_1h_tokens:
        used.cache_write_1h_tokens = _written_for_an_hour(served, used, record.start_ns, attributes[keys.cost_usd[0]])
    if used.input_tokens or used.output_tokens:
        guessed = guessed or record.estimated or plan.partial_usage
        record.basis = Basis(served, used if has_details(used) else None, guessed)
        if keys.cache_read or ((whole or keys.usage) and "cache" in str(objects).lower()):
            record.read_rate = 0.0  # so that a count of 0 is known to be a miss
        if not plan.plain_usage or whole:
            record.reasoning_tokens, record.long_cache = used.reasoning_tokens, has_long_cache(used)
        set_cost(record, record.basis, used, prices)


def set_cost(record: Record, basis: Basis, used: Usage, prices: Prices) -> None:
    cost = prices.cost(basis.served, used, record.end_ns if record.guard else record.start_ns)
    if (nanos := cost.nanos) > MAX_NANOS:
        cost, nanos = cost.scaled_to(MAX_NANOS), MAX_NANOS
    record.cost_nanos, record.cost_parts = nanos, cost.parts
    if used.cache_read_tokens:
        record.read_rate = cost.cache_read / used.cache_read_tokens
    elif used.cache_write_tokens or record.read_rate is not None:
        record.read_rate = prices.tariff(basis.served, record.start_ns).rates(used.input_tokens).cache_read
    record.estimated = cost.estimated or (basis.guessed and nanos > 0)


def _written_for_an_hour(served: Served, used: Usage, at_ns: int, client_usd: Any) -> int:
    """Claude Code does not say how long its cache writes live, but its own figure at the list's prices shows it."""
    try:
        stated = float(client_usd) * NANOS_PER_USD
    except (TypeError, ValueError):
        return 0
    least = _LIST_PRICES.cost(served, used, at_ns).nanos
    most = _LIST_PRICES.cost(served, structs.replace(used, cache_write_1h_tokens=used.cache_write_tokens), at_ns).nanos
    if not least < stated <= most * 1.001:  # else it has other prices than ours
        return 0
    return min(round(used.cache_write_tokens * (stated - least) / max(most - least, 1)), used.cache_write_tokens)


def counted_usage(attributes: Attributes, keys: Keys) -> Usage:
    """From one attribute for each count."""
    cache_apart = bool(keys.fresh_input) and attributes[keys.fresh_input[0]] is not None
    usage = Usage(
        input_tokens=first_count(attributes, keys.fresh_input if cache_apart else keys.input),
        output_tokens=first_count(attributes, keys.output),
        cache_read_tokens=first_count(attributes, keys.cache_read),
        cache_write_tokens=first_count(attributes, keys.cache_write),
        cache_write_1h_tokens=first_count(attributes, keys.cache_write_1h),
        reasoning_tokens=first_count(attributes, keys.reasoning),
        web_searches=first_count(attributes, keys.web_searches),
    )
    for key in keys.media:
        add_units(usage, **{MEDIA_UNITS[key.removeprefix("gen_ai.usage.")]: count_of(attributes[key])})
    return reconcile(usage, first_count(attributes, keys.total), cache_apart=cache_apart)


def read_tool(record: Record, attributes: Attributes, plan: ReadPlan, prices: Prices) -> None:
    keys = plan.keys
    record.tool = first_name(attributes, keys.tool) or record.name.removeprefix("execute_tool ")
    arguments = messages.bare_arguments(attributes[keys.arguments[0]]) if keys.arguments else None
    result, failed = messages.bare_result(attributes[keys.result[0]]) if keys.result else (None, False)
    if failed or record.failed:
        record.failed = True
        result = result or attributes.get(STATUS_MESSAGE)
    record.arguments = _of_arguments(arguments)
    record.result = fingerprints.of_result(result, record.failed, arguments)
    record.failed |= fingerprints.is_failure(record.result)
    record.result_chars = _size(result) if record.result else None
    if plan.by_session:
        if keys.result_size and record.result_chars is None:
            record.result_chars = first_count(attributes, keys.result_size)
        record.response_id = first_name(attributes, keys.call_id)
        record.spawned = first_name(attributes, keys.spawned)
    if prices.has_tools:
        tokens = estimate_tokens(_characters(attributes, keys.arguments + keys.result, []))
        record.cost_nanos = min(prices.tool_cost(record.tool, tokens), MAX_NANOS)


def _size(result: Any) -> int | None:
    return len(result) if type(result) is str else None if result is None else len(str(result))


def _detail(used: Usage) -> tuple[int, ...]:
    cached = used.cache_read_tokens + used.cache_write_tokens
    extras = len(used.units or ()) + len(used.passes) + (used.stated_nanos is not None)
    return used.input_tokens, cached, used.cache_write_1h_tokens, used.web_searches, used.output_tokens, extras


def _read_reply(record: Record, attributes: Attributes, plan: ReadPlan) -> Any:
    """Gives the provider's whole reply, if the span has it."""
    whole, readings = None, []
    if plan.numbered_reply:
        readings.append(messages.said_in(list(messages.numbered_from_last(attributes, plan.numbered_reply))[::-1]))
    for key in plan.keys.reply:
        if (said := messages.said_in_parts(value := attributes[key])) is None:
            said = messages.said_in(reply := parsed(value))
            said.unclear |= reply is None
            whole = reply if type(reply) is dict else whole
            if not record.response_id and type(value) is str and (found := _RESPONSE_ID.search(value)):
                record.response_id = found[1]
        readings.append(said)
    for said in readings:
        if said.calls:
            record.tools_asked = len(said.calls)
            record.asked = tuple([(name_of(name), _of_arguments(given)) for name, given in said.calls[:_MAX_CALLS]])
        if text := "".join(said.texts):
            record.reply = fingerprints.of_text(text)
        if said.calls or text.strip():
            return whole
    record.blank = not record.failed and not any(said.unclear for said in readings)
    return whole


def _of_arguments(arguments: Any) -> int:
    """A call's arguments come twice, in the reply and in the tool's span."""
    if type(arguments) is str and len(arguments) < 500:
        return _of_short_arguments(arguments)
    return fingerprints.of_arguments(arguments)


def _read_prompt(record: Record, attributes: Attributes, plan: ReadPlan) -> None:
    if plan.numbered_prompt:
        latest_first = messages.numbered_from_last(attributes, plan.numbered_prompt)
    else:
        latest_first = messages.from_last(attributes[plan.keys.prompt[0]])
    system = None if record.tools_asked else attributes.get(SYSTEM_INSTRUCTIONS, "")
    tail = messages.since_last_reply(latest_first, system)
    text = "".join(dict.fromkeys(tail.texts))
    record.user_message = fingerprints.of_text(text)
    if text.strip() and not (record.user_message or record.tools_asked):  # a redacted question equals no other
        record.user_message = fingerprints.of_arguments([record.span_id])
    record.answers = tuple(map(fingerprints.of_result, tail.results[-_MAX_CALLS:]))
    if tail.results:
        record.answer_chars = tuple(map(_size, tail.results[-_MAX_CALLS:]))


def _estimate(record: Record, used: Usage, attributes: Attributes, plan: ReadPlan) -> None:
    """A call that failed is free, unless it shows signs of having been cut off after the provider took it."""
    if record.failed and not (used.output_tokens or record.reply or record.tools_asked):
        cause = name_of(attributes.get("error.type")) + name_of(attributes.get(STATUS_MESSAGE))
        if not _INTERRUPTED.search(cause):
            return
    prompt = _characters(attributes, plan.keys.prompt, plan.numbered_prompt)
    reply = _characters(attributes, plan.keys.reply, plan.numbered_reply)
    record.context_tokens = used.input_tokens = estimate_tokens(prompt) or UNSEEN_INPUT_TOKENS
    used.output_tokens = used.output_tokens or estimate_tokens(reply) or UNSEEN_OUTPUT_TOKENS
    record.estimated = record.input_guessed = True


def _characters(attributes: Attributes, keys: Names, numbered: Numbered) -> int:
    flattened = sum(len(str(attributes[key])) for message in numbered for key, _ in message)
    return max(flattened, sum(len(str(attributes[key])) for key in keys))
