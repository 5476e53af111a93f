"""Which runs an entry of the config is meant for."""

from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase

_TIMES = ("minute", "hour", "day", "week", "month", "year", "hourly", "daily", "weekly", "monthly")


def check_per(per: str, words: Sequence[str], time_setting: str) -> None:
    """Any other word names a label. No run has the label that a slip names, so the entry would silently cover none."""
    meant = per.strip().lower().removesuffix("s")
    if meant in words and per != meant:
        raise ValueError(f'per: "{per}" would name a label; did you mean "{meant}"?')
    if meant in _TIMES:
        raise ValueError(f'per: "{per}" would name a label; a stretch of time goes in `{time_setting}`')


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def has_labels(labels: Mapping[str, str], patterns: Mapping[str, str]) -> bool:
    return all(name in labels and fnmatchcase(labels[name], pattern) for name, pattern in patterns.items())


def selects(task_pattern: str, label_patterns: Mapping[str, str], task: str, labels: Mapping[str, str]) -> bool:
    return fnmatchcase(task, task_pattern) and has_labels(labels, label_patterns)
