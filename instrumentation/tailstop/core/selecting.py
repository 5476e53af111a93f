"""Which runs an entry of the config is meant for."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def has_labels(labels: Mapping[str, str], patterns: Mapping[str, str]) -> bool:
    return all(name in labels and fnmatchcase(labels[name], pattern) for name, pattern in patterns.items())


def selects(task_pattern: str, label_patterns: Mapping[str, str], task: str, labels: Mapping[str, str]) -> bool:
    return fnmatchcase(task, task_pattern) and has_labels(labels, label_patterns)
