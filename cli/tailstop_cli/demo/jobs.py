"""What the scripted model does in each job. The jobs that go wrong never end by themselves."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from random import Random

INSTRUCTIONS = "Finish the job with the tools that you have. " * 40
WORDS = ["account", "invoice", "order", "refund", "policy", "shipping", "warranty", "region", "margin", "audit"]


@dataclass
class ScriptedStep:
    agent: str
    tool: str
    arguments: dict[str, object]
    result: str


Script = Callable[[Random], Iterator[ScriptedStep]]


@dataclass
class DemoJob:
    task: str
    model: str
    script: Script
    spawns: int = 0  # workers that each of its agents starts


def _prose(random: Random, words: int) -> str:
    return " ".join(random.choices(WORDS, k=words))


def _long_tailed(random: Random, typical: float) -> range:
    return range(max(1, round(typical * random.lognormvariate(0, 0.55))))


def refund(random: Random) -> Iterator[ScriptedStep]:
    customer = random.randrange(1000, 9999)
    yield ScriptedStep("support", "lookup_account", {"customer": customer}, f"Account {customer}: {_prose(random, 60)}")
    for page in _long_tailed(random, 1.5):
        yield ScriptedStep("support", "list_orders", {"customer": customer, "page": page}, _prose(random, 120))
    yield ScriptedStep("support", "issue_refund", {"customer": customer}, f"Refunded ${random.randrange(5, 200)}")


def research(random: Random) -> Iterator[ScriptedStep]:
    for _ in _long_tailed(random, 3):
        yield ScriptedStep("researcher", "search", {"query": _prose(random, 4)}, _prose(random, 90))
        yield ScriptedStep("researcher", "read_page", {"page": random.randrange(10**6)}, _prose(random, 300))


def fix_bug(random: Random) -> Iterator[ScriptedStep]:
    for failing in reversed(_long_tailed(random, 3)):
        path = f"{random.choice(WORDS)}_{failing}.py"
        yield ScriptedStep("coder", "read_file", {"path": path}, _prose(random, 250))
        yield ScriptedStep("coder", "edit_file", {"path": path, "text": _prose(random, 20)}, f"Changed {path}")
        yield ScriptedStep("coder", "run_tests", {}, f"{40 - failing} passed, {failing} to go")


def stuck_retry(random: Random) -> Iterator[ScriptedStep]:
    yield from itertools.islice(refund(random), 2)
    yield from itertools.repeat(ScriptedStep("support", "issue_refund", {"order": 7741}, "Error: the bank timed out"))


def shuffled(random: Random) -> Iterator[ScriptedStep]:
    yield from itertools.islice(fix_bug(random), 3)
    calls = [
        ScriptedStep("coder", "read_file", {"path": "billing.py"}, _prose(random, 250)),
        ScriptedStep("coder", "search_code", {"text": "round_total"}, "billing.py:88"),
        ScriptedStep("coder", "run_tests", {}, "37 passed, 3 to go"),
    ]
    while True:
        yield from random.sample(calls, len(calls))


def back_and_forth(random: Random) -> Iterator[ScriptedStep]:
    yield next(refund(random))
    while True:
        yield ScriptedStep("support", "hand_off", {"to": "billing"}, "This is for billing.")
        yield ScriptedStep("billing", "hand_off", {"to": "support"}, "This is for support.")


def one_search(random: Random) -> Iterator[ScriptedStep]:
    return itertools.islice(research(random), 1)


def swelling(random: Random) -> Iterator[ScriptedStep]:
    for page in itertools.count(1):
        yield ScriptedStep("researcher", "read_page", {"report": "annual", "page": page}, _prose(random, 2500))


SOUND = [
    *[DemoJob("refund", "gpt-4.1-mini", refund)] * 3,
    *[DemoJob("research", "gpt-4.1", research)] * 2,
    DemoJob("fix-bug", "gpt-4.1", fix_bug),
]
LOOPING = [
    DemoJob("refund", "gpt-4.1-mini", stuck_retry),
    DemoJob("fix-bug", "gpt-4.1", shuffled),
    DemoJob("refund", "gpt-4.1-mini", back_and_forth),
]
RUNAWAYS = [*LOOPING, DemoJob("research", "gpt-4.1", one_search, spawns=4), DemoJob("research", "gpt-4.1", swelling)]
