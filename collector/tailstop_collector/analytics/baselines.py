"""What is normal for a task, from its recent ended runs. Killed runs are left out, so they cannot raise the bar."""

from fnmatch import fnmatchcase

from tailstop.core.config import Config
from tailstop.core.expressions import Statistic
from tailstop.core.format import plural
from tailstop.core.rules import Rule
from tailstop.core.verdicts import Baselines
from tailstop_collector.store import Store

MIN_RUNS = 20
RECENT_RUNS = 1000
HISTORY = "status IN ('finished', 'failed') AND steps + tool_calls > 0"
_TASKS_NAMED = 5


def aggregate(statistic: Statistic) -> str:
    function, fact = statistic.function, statistic.fact
    sql = {"mean": f"avg({fact})", "max": f"max({fact})"}.get(function)
    return f"CAST({sql or f'quantile_disc({fact}, {int(function[1:]) / 100})'} AS DOUBLE)"


def baselines_sql(columns: str) -> str:
    """A row for each task that has enough history."""
    return f"""
        SELECT task AS of_task, {columns} FROM (
            SELECT * FROM runs WHERE {HISTORY}
            QUALIFY row_number() OVER (PARTITION BY task ORDER BY started_at DESC, id) <= {RECENT_RUNS}
        ) GROUP BY task HAVING count(*) >= {MIN_RUNS}
    """


def compute(store: Store, config: Config) -> Baselines:
    wanted = {statistic for rule in _with_baselines(config) for statistic in rule.statistics}
    if not wanted:
        return {}
    columns = ", ".join(f'{aggregate(statistic)} AS "{statistic}"' for statistic in wanted)
    return {row.pop("of_task"): row for row in store.query(baselines_sql(columns)).to_pylist()}


def silences(store: Store, config: Config) -> dict[str, str]:
    """By rule, a sentence on the tasks for which it lacks history."""
    rules = _with_baselines(config)
    if not rules:
        return {}
    sql = f"SELECT task, count(*) FILTER ({HISTORY}) AS ended FROM runs GROUP BY task ORDER BY count(*) DESC, task"
    history = {row["task"]: row["ended"] for row in store.query(sql).to_pylist()}
    found = {}
    for rule in rules:
        tasks = [task for task in history if fnmatchcase(task, rule.task)]
        short = [f"{task} has {history[task]}" for task in tasks if history[task] < MIN_RUNS]
        if len(short) > _TASKS_NAMED:
            short[_TASKS_NAMED:] = [f"and {plural(len(short) - _TASKS_NAMED, 'more task')} too few"]
        if short or not tasks:
            lacking = ", ".join(short) or "there are none yet"
            found[rule.name] = f"silent for a task with too little history: it needs {MIN_RUNS} ended runs; {lacking}"
    return found


def _with_baselines(config: Config) -> list[Rule]:
    return [rule for rule in config.rules if rule.enabled and rule.over is None and rule.statistics]
