"""Which runs an entry of the config is meant for."""

from collections.abc import Mapping
from fnmatch import fnmatchcase


def has_labels(labels: Mapping[str, str], patterns: Mapping[str, str]) -> bool:
    return all(name in labels and fnmatchcase(labels[name], pattern) for name, pattern in patterns.items())


def selects(task_pattern: str, label_patterns: Mapping[str, str], task: str, labels: Mapping[str, str]) -> bool:
    return fnmatchcase(task, task_pattern) and has_labels(labels, label_patterns)
