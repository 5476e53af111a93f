"""Tries rules and budgets on a made-up run, with the meter that judges real ones."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from msgspec import structs

from tailstop.config.file import ConfigFile, parse
from tailstop.core import fingerprints
from tailstop.core.accounts import RunInfo
from tailstop.core.config import Config
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Step, ToolCall
from tailstop.core.meter import Meter, ObservedRun
from tailstop.core.verdicts import Verdict


def step(
    *, cost_usd: float = 0.0, tokens: int = 0, seconds: float = 1.0, failed: bool = False, agent: str = ""
) -> Step:
    """A model call."""
    nanos, length = round(cost_usd * NANOS_PER_USD), round(seconds * NS_PER_SECOND)
    return Step(0, length, agent=agent, tokens=tokens, context_tokens=tokens, cost_nanos=nanos, failed=failed)


def tool_call(
    name: str,
    arguments: object = (),
    result: object = "",
    *,
    seconds: float = 0.1,
    failed: bool = False,
    agent: str = "",
) -> ToolCall:
    call = ToolCall(0, round(seconds * NS_PER_SECOND), agent=agent, tool=name, failed=failed)
    call.arguments, call.result = fingerprints.of_arguments(arguments), fingerprints.of_result(result, failed)
    return call


def judge(
    config: str | Path,
    events: Iterable[Step | ToolCall],
    *,
    task: str = "test",
    labels: Mapping[str, str] | None = None,
    baselines: Mapping[str, float] | None = None,
) -> list[Verdict]:
    """The verdicts on a run of these events, one after another, until it is killed. The built-in rules apply too.

    `config` is YAML text or a file's path. `baselines` stand for the task's history, as in `{"p99(steps)": 40}`.
    """
    verdicts: list[Verdict] = []
    meter = Meter(read_config(config).with_built_ins(), {task: dict(baselines or {})})
    run = ObservedRun(
        meter,
        RunInfo("made-up", task, labels=dict(labels or {})),
        wanted=lambda name, kills: all(verdict.rule != name for verdict in verdicts),
    )
    events, now_ns = list(events), NS_PER_SECOND
    for event, following in zip(events, [*events[1:], None], strict=False):
        timed = structs.replace(event, start_ns=now_ns, end_ns=now_ns + event.end_ns)
        if isinstance(timed, Step):
            timed.tools_asked = int(isinstance(following, ToolCall))
        now_ns = timed.end_ns
        verdicts += run.see(timed)
        if any(verdict.action == "kill" and not verdict.shadow for verdict in verdicts):
            break
    return verdicts


def read_config(config: str | Path) -> Config:
    return ConfigFile(config).current() if isinstance(config, Path) else parse(config)
