"""Turns stored runs into ceilings and rules for each task, and says how they did on runs that they had not seen."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct, structs

from tailstop.config.file import merged, parse
from tailstop.core.budgets import Budget
from tailstop.core.events import NANOS_PER_USD, Event
from tailstop.core.facts import Facts
from tailstop.core.format import money, percent, plural
from tailstop.core.loop_signs import SIGNS
from tailstop.core.rules import Rule
from tailstop.core.runs import RunSummary
from tailstop.errors import TailstopError
from tailstop_collector.analytics.baselines import MIN_RUNS, RECENT_RUNS
from tailstop_collector.analytics.history import stored_events
from tailstop_collector.analytics.replay import Replayer, succeeded
from tailstop_collector.analytics.selection import Selection
from tailstop_collector.analytics.thresholds import LONG_RISK_TIMES, LONG_STEPS, Example, Options, Thresholds, learn
from tailstop_collector.store import Store

PREFIX = "suggested-"  # entries with this name are replaced by the next suggestion
FOLDS = 5
MAX_RUNS = 50_000
_BOLDNESS = (0.5, 0.35, 0.2, 0.1, 0)  # half of the room is left for chance, since the rate is an upper bound


class TaskHistory(Struct):
    """One task's ended runs."""

    examples: list[Example] = []
    priced: bool = True
    assumed_successes: int = 0


class Score(Struct):
    """Cross-validated, with the present rules included. Shares are of what the runs that did not succeed spent."""

    runs: int = 0
    successes: int = 0
    assumed_successes: int = 0
    false_kills: int = 0
    false_kill_rate: float = 0.0
    saved_share: float = 0.0
    saved_usd: float = 0.0
    false_kills_now: int = 0
    saved_share_now: float = 0.0


class TaskAdvice(Struct):
    task: str
    score: Score
    ceilings: str | None = None
    rule: str | None = None


class Suggestion(Struct):
    text: str
    false_kills: float
    overall: Score
    tasks: list[TaskAdvice] = []
    rules: list[Rule] = []
    budgets: list[Budget] = []
    notes: list[str] = []


Tried = list[tuple[Example, float | None]]  # each run, with what was saved if it was killed


def suggest(store: Store, text: str, selection: Selection, false_kills: float) -> Suggestion:
    """`text` is the configuration to add to. `false_kills` is a share of all successful runs, over all tasks."""
    config = parse(text)
    old_rules = [rule.name for rule in config.rules if rule.name.startswith(PREFIX)]
    old_budgets = [budget.name for budget in config.budgets if budget.name.startswith(PREFIX)]
    own = structs.replace(
        config,
        rules=[rule for rule in config.rules if rule.name not in old_rules],
        budgets=[budget for budget in config.budgets if budget.name not in old_budgets],
    )
    histories = _histories(Replayer(store, own), stored_events(store, *_recent(selection)))
    if not histories:
        raise TailstopError("there is no ended run to learn from; let a few runs finish, or import some")
    learnt, tried = _calibrated(histories, false_kills)
    overall = _score([(histories[task], tried[task]) for task in histories])
    suggestion = Suggestion("", false_kills, overall, notes=list(_notes(histories, overall, false_kills)))
    for task, name in _names(histories).items():
        advice = TaskAdvice(task, _score([(histories[task], tried[task])]))
        suggestion.tasks.append(advice)
        _advise(suggestion, advice, name, learnt.get(task, {}))
    for section, new, old in ("budgets", suggestion.budgets, old_budgets), ("rules", suggestion.rules, old_rules):
        if new or old:
            text = merged(text, section, list(new), old)
    suggestion.text = text
    return suggestion


def _recent(selection: Selection) -> tuple[str, dict[str, object]]:
    where, parameters = selection.where()
    ids = f"""
        SELECT id FROM runs WHERE status != 'running' AND steps + tool_calls > 0 AND {where}
        QUALIFY row_number() OVER (PARTITION BY task ORDER BY started_at DESC, id) <= {RECENT_RUNS}
        ORDER BY started_at DESC LIMIT {MAX_RUNS}
    """
    return f"id IN ({ids})", parameters


def _histories(replayer: Replayer, runs: Iterable[tuple[RunSummary, list[Event]]]) -> dict[str, TaskHistory]:
    replayed = defaultdict(list)
    for run, events in runs:
        replayed[run.task].append((run, example_of(replayer, run, events)))
    return {
        task: TaskHistory(
            [example for _, example in sorted(pairs, key=lambda pair: pair[0].id)],
            priced=any(run.cost_usd for run, _ in pairs),
            assumed_successes=sum(succeeded(run) and run.outcome is None for run, _ in pairs),
        )
        for task, pairs in sorted(replayed.items())
    }


def example_of(replayer: Replayer, run: RunSummary, events: Sequence[Event]) -> Example:
    climbs: dict[str, tuple[list[float], list[float]]] = {}

    def watch(facts: Facts) -> None:
        spent = ("cost_usd", facts.cost_usd) if run.cost_usd else ("tokens", facts.tokens)
        for fact, value in (("steps", facts.steps), spent, *(facts.signs or {}).items()):
            peaks, spends = climbs.setdefault(fact, ([0], [0]))
            if value > peaks[-1]:
                peaks.append(value)
                spends.append(facts.cost_nanos or facts.tokens)

    facts, trips = replayer.replay(run, events, watch)
    spend = facts.cost_nanos or facts.tokens
    saved_now = next((spend - (trip.cost_nanos or trip.tokens) for trip in trips if trip.kills), None)
    return Example(succeeded(run), facts.steps, spend, saved_now, climbs)


def _calibrated(histories: Mapping[str, TaskHistory], rate: float) -> tuple[dict[str, Thresholds], dict[str, Tried]]:
    """The boldest thresholds whose way of learning kept to the rate on the runs that were held out."""
    held_out = {task: _folds(history.examples) for task, history in histories.items()}
    trainings = [
        _options(histories, {task: _all_but(fold, folds) for task, folds in held_out.items()}) for fold in range(FOLDS)
    ]
    for boldness in _BOLDNESS:
        tried: dict[str, Tried] = defaultdict(list)
        for fold, training in enumerate(trainings):
            learnt = learn(training, rate, boldness)
            for task, folds in held_out.items():
                tried[task] += [(example, example.saved(learnt.get(task, {}))) for example in folds[fold]]
        good = [(example, saved) for pairs in tried.values() for example, saved in pairs if example.success]
        long = [pair for pair in good if pair[0].steps >= LONG_STEPS]
        if _keeps_to(good, rate) and _keeps_to(long, LONG_RISK_TIMES * rate):
            break
    everything = _options(histories, {task: history.examples for task, history in histories.items()})
    return learn(everything, rate, boldness), tried


def _folds(examples: Sequence[Example]) -> list[list[Example]]:
    """Each has its share of the successes."""
    ordered = sorted(examples, key=lambda example: not example.success)
    return [ordered[fold::FOLDS] for fold in range(FOLDS)]


def _all_but(fold: int, folds: list[list[Example]]) -> list[Example]:
    return [example for index, examples in enumerate(folds) if index != fold for example in examples]


def _options(histories: Mapping[str, TaskHistory], examples: Mapping[str, Sequence[Example]]) -> dict[str, Options]:
    return {
        task: Options(examples[task], "cost_usd" if history.priced else "tokens")
        for task, history in histories.items()
        if any(example.success for example in examples[task])
    }


def _keeps_to(successes: Tried, rate: float) -> bool:
    return sum(saved is not None for _, saved in successes) <= rate * len(successes)


def _score(tasks: Sequence[tuple[TaskHistory, Tried]]) -> Score:
    good = [(example, saved) for _, tried in tasks for example, saved in tried if example.success]
    bad = [(example, saved) for _, tried in tasks for example, saved in tried if not example.success]
    wasted = sum(example.spend for example, _ in bad) or 1
    priced = [pair for history, tried in tasks if history.priced for pair in tried]
    false_kills = sum(saved is not None for _, saved in good)
    return Score(
        runs=len(good) + len(bad),
        successes=len(good),
        assumed_successes=sum(history.assumed_successes for history, _ in tasks),
        false_kills=false_kills,
        false_kill_rate=false_kills / max(1, len(good)),
        saved_share=sum(saved or 0 for _, saved in bad) / wasted,
        saved_usd=sum(saved or 0 for example, saved in priced if not example.success) / NANOS_PER_USD,
        false_kills_now=sum(example.saved_now is not None for example, _ in good),
        saved_share_now=sum(example.saved_now or 0 for example, _ in bad) / wasted,
    )


def _names(tasks: Iterable[str]) -> dict[str, str]:
    used: Counter[str] = Counter()
    names = {}
    for task in tasks:
        stem = re.sub(r"[^\w-]+", "-", task)[:100]
        used[stem] += 1
        names[task] = PREFIX + (stem if used[stem] == 1 else f"{stem}.{used[stem]}")
    return names


def _advise(suggestion: Suggestion, advice: TaskAdvice, name: str, thresholds: Thresholds) -> None:
    pattern = glob.escape(advice.task)
    # A run may use all of a ceiling, and is stopped at the next step or token.
    steps, tokens = (int(thresholds[fact]) - 1 if fact in thresholds else None for fact in ("steps", "tokens"))
    usd = thresholds.get("cost_usd")
    if steps or tokens or usd:
        suggestion.budgets.append(Budget(name=name, task=pattern, max_usd=usd, max_tokens=tokens, max_steps=steps))
        ceilings = [steps and plural(steps, "step"), tokens and plural(tokens, "token"), usd and money(usd)]
        advice.ceilings = ", ".join(ceiling for ceiling in ceilings if ceiling)
    if when := " or ".join(f"{sign} >= {thresholds[sign]}" for sign in SIGNS if sign in thresholds):
        suggestion.rules.append(Rule(name=f"{name}-loop", when=when, then="kill", task=pattern))
        advice.rule = when


def _notes(histories: Mapping[str, TaskHistory], overall: Score, rate: float) -> Iterator[str]:
    counts = {task: sum(example.success for example in history.examples) for task, history in histories.items()}
    if overall.successes * rate < 1:
        yield f"Too little data to confirm {percent(rate)}: only {plural(overall.successes, 'successful run')}."
    if few := [f"{task} ({count})" for task, count in counts.items() if 0 < count < MIN_RUNS]:
        yield f"Few successful runs, so these limits are rough; suggest again later: {', '.join(few)}."
    if none := [task for task, count in counts.items() if not count]:
        yield f"No successful run, so no suggestion: {', '.join(none)}."
    if overall.assumed_successes:
        yield f"{plural(overall.assumed_successes, 'finished run')} with no outcome counted as successful."
    if overall.runs == overall.successes:
        yield "No run failed, so there is no saving to measure, and only ceilings are suggested."
    if overall.false_kills_now > rate * overall.successes:
        yield (
            f"The present rules and budgets alone kill {plural(overall.false_kills_now, 'successful run')}, which is "
            "more than the target. `tailstop rules backtest` shows which."
        )
    elif overall.false_kill_rate > rate:
        yield f"Even the loosest ceilings killed {percent(overall.false_kill_rate)} of the held-out successful runs."
