"""Money, counts, times and runs as people see them."""

from urllib.parse import quote

from tailstop.core.runs import RunSummary

NOTHING = "-"


def money(usd: float | None) -> str:
    """Cents from ten cents up, and two significant digits below that."""
    if usd is None:
        return NOTHING
    if usd == 0 or usd >= 1000:
        return f"${usd:,.0f}"
    if usd >= 0.1:
        return f"${usd:.2f}"
    if usd < 1e-6:
        return "<$0.000001"
    return "$" + f"{float(f'{usd:.2g}'):.7f}".rstrip("0").ljust(4, "0")


def signed_money(usd: float) -> str:
    return ("-" if usd < 0 else "+") + money(abs(usd))


def exact_money(usd: float) -> str:
    """With enough digits to tell an amount from a ceiling close to it, as in "$0.5012 of $0.50"."""
    whole, fraction = f"{usd:,.{2 if usd >= 10 else 4 if usd >= 0.01 else 9}f}".split(".")
    return f"${whole}.{fraction.rstrip('0'):0<2}"


def count(number: float | None) -> str:
    return NOTHING if number is None else f"{number:,.0f}"


def short(number: float | None) -> str:
    """12.3k rather than 12,345."""
    if number is None:
        return NOTHING
    rounded = float(f"{number:.3g}")
    for size, suffix in (1e9, "B"), (1e6, "M"), (1e3, "k"):
        if rounded >= size:
            return f"{rounded / size:g}{suffix}"
    return f"{rounded:g}"


def percent(share: float | None) -> str:
    if share is None:
        return NOTHING
    if 0 < share < 0.001:
        return "<0.1%"
    return f"{share:.1%}" if 0 < share < 0.1 or 0.99 < share < 1 else f"{share:.0%}"


def duration(seconds: float | None) -> str:
    if seconds is None:
        return NOTHING
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:.2g} s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d {hours}h"
    return f"{hours}h {minutes}m" if hours else f"{minutes}m {rest}s"


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def cost_of(run: RunSummary) -> str:
    return marked_money(run.cost_usd, run.cost_estimated)


def marked_money(usd: float | None, estimated: object) -> str:
    """With `~` before an amount that is partly an estimate."""
    return ("~" if estimated and usd is not None else "") + money(usd)


def status_of(run: RunSummary) -> str:
    return "kill requested" if run.kill and not run.kill.enforced else run.status


def run_page(dashboard_url: str, run_id: str) -> str:
    return f"{dashboard_url.rstrip('/')}/run?id={quote(run_id, safe='')}"
