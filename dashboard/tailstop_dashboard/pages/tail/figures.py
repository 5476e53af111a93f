"""The cards of percentiles and rates, each against other runs."""

from collections.abc import Callable
from typing import Any

from tailstop.core.format import NOTHING, count, duration, money, percent, short
from tailstop_dashboard import api, blocks
from tailstop_dashboard.blocks import Figure, Tone

RATES = {
    "Loop": ("loop_rate", "The share of runs on which a loop rule fired."),
    "Ceiling": ("ceiling_rate", "The share of runs that hit a budget."),
    "Escalation": (
        "escalation_rate",
        "The share of runs handed to a person: killed, waiting, or marked by the application.",
    ),
}
WORDS: dict[str, Callable[[Any], str]] = {
    "Steps a run": count,
    "Time a run": duration,
    "Cost a run": money,
    "Cost spread": money,
    "Rates": percent,
}


def show(tail: api.Json, other: api.Json | None, other_name: str) -> None:
    others = _values(other) if other else {}
    blocks.figure_cards(
        {
            title: [
                _figure(title, label, value, others.get(title, {}).get(label), other_name)
                for label, value in group.items()
            ]
            for title, group in _values(tail).items()
        }
    )


def _values(tail: api.Json) -> dict[str, dict[str, float | None]]:
    steps, seconds, cost = (
        {name: tail[of][name] for name in ("p50", "p95", "p99")} for of in ("steps", "seconds", "cost_usd")
    )
    mean, variance = tail["cost_usd"]["mean"], tail["cost_usd"]["variance"]
    return {
        "Steps a run": steps,
        "Time a run": seconds,
        "Cost a run": cost,
        "Cost spread": {"Mean": mean, "Std dev": variance and variance**0.5, "Variance": variance},
        "Rates": {label: tail[name] for label, (name, _) in RATES.items()},
    }


def _figure(title: str, label: str, value: float | None, other: float | None, other_name: str) -> Figure:
    word = _variance if label == "Variance" else WORDS[title]
    hint = RATES[label][1] if label in RATES else ""
    if value is None or other is None:
        return Figure(label, word(value), hint=hint)
    note, tone = _change(value, other, in_points=label in RATES)
    return Figure(label, word(value), note, tone, f"{hint} {word(other)} in {other_name}".strip())


def _change(value: float, other: float, *, in_points: bool) -> tuple[str, Tone]:
    """Less is better for every figure here. The arrow says the direction without the colour."""
    if abs(value - other) <= (0.0005 if in_points else 0.005 * other):
        return "same", "gray"
    if in_points:
        size = f"{abs(value - other) * 100:.1f} pt"
    elif not other:
        size = "from 0"
    else:
        size = f"{short(value / other)}x" if value >= 10 * other else f"{abs(value / other - 1):.0%}"
    return (f"▲ {size}", "orange") if value > other else (f"▼ {size}", "blue")


def _variance(square_dollars: float | None) -> str:
    if square_dollars is None:
        return NOTHING
    return short(square_dollars) if square_dollars >= 1 else f"{square_dollars:.2g}"
