"""A run in a sentence or two."""

from tailstop.core.facts import Facts


def story(facts: Facts) -> str:
    return f"Made {facts.steps} steps."
