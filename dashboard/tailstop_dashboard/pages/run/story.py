"""What happened to the run, in words and in figures."""

from datetime import UTC, datetime

import streamlit as st

from tailstop.core.events import NS_PER_SECOND
from tailstop.core.format import cost_of, count, duration, money, percent, plural, short, status_of
from tailstop.core.runs import Flag, Run
from tailstop_dashboard import api, blocks, clock, decisions, links
from tailstop_dashboard.blocks import Figure, Tone

MAX_REMARKS = 5


def tell(run: Run, state: api.Json, series: list[api.Json], task: api.Json) -> None:
    """`state` is the ledger's view of the run, and `task` its yardstick. Either may be empty."""
    step, why = _turning_point(run, series, task)
    tone: Tone = "red" if run.kill else "orange" if step or run.hit_ceiling else "gray"
    with st.container(horizontal=True, vertical_alignment="center"):
        blocks.notice(tone, run.story or "No steps yet.", "\n".join(filter(None, [why, *_remarks(run, state)])))
        with st.container(width=160, gap="xsmall", key="next-moves"):
            if step:
                view = {"step": step, "page": None, "first": None, "last": None}
                st.button(f"Go to step {step:,}", on_click=links.change, kwargs=view, type="primary", width="stretch")
            links.button("Write a rule", links.link("rules", like=run.id), ":material/rule:")


def figures(run: Run, used: list[decisions.Use], task: api.Json) -> None:
    def compared(label: str, text: str, value: float, fact: str) -> Figure:
        if not task:
            return Figure(label, text, "too few runs to compare")
        word, p50, p99 = money if fact == "cost_usd" else count, task[f"p50_{fact}"], task[f"p99_{fact}"]
        return Figure(label, text, f"task p50 {word(p50)} · p99 {word(p99)}", "orange" if value > p99 else "gray")

    tokens = run.input_tokens + run.output_tokens
    cached = percent(run.cache_read_tokens / max(run.input_tokens, 1))
    tiles = [
        compared("Steps", count(run.steps), run.steps, "steps"),
        compared("Cost, partly estimated" if run.cost_estimated else "Cost", cost_of(run), run.cost_usd, "cost_usd"),
        Figure("Tokens", short(tokens), f"{short(run.output_tokens)} out · {cached} cached"),
        Figure("Tool calls", count(run.tool_calls), plural(run.errors, "error")),
        Figure("Time", duration(run.seconds), f"last active {clock.ago(run.updated_at)}"),
    ]
    blocks.tiles(tiles + [Figure("Budget gone", percent(use.share), str(use)) for use in used[:1]])


def flag_name(run: Run, flag: Flag) -> str:
    """Only a guard can deliver a nudge, and a kill is a mere flag on a run that had ended."""
    done = {"alert": "alerted", "nudge": "nudged", "kill": "killed"}[flag.action]
    happened = not flag.shadow and (flag.action == "alert" or (flag.action == "nudge" and run.guarded))
    return done if happened else f"would have {done}"


def _turning_point(run: Run, series: list[api.Json], task: api.Json) -> tuple[int, str]:
    """The step at which the run went wrong, or 0, and a reason if neither the story nor a rule gives one."""
    if run.loop_began:
        return run.loop_began, ""
    tripped = min((trip.step for trip in [*run.flags, run.kill] if trip), default=0)
    for point in series if task else []:
        if 0 < tripped <= point["step"]:
            break
        # The two costs are sums in different orders.
        if point["step"] > task["p99_steps"] or point["cost_usd"] > task["p99_cost_usd"] + 1e-9:
            return point["step"], f"It passed its task's p99 at step {point['step']:,}."
    return tripped, ""


def _remarks(run: Run, state: api.Json) -> list[str]:
    def remark(text: str, reason: str) -> str:
        """A rule's reason may hold the story, which need not be told twice."""
        rest = reason.replace(run.story, "").strip() if run.story else reason
        return f"{text} {rest}." if rest.startswith("(") else f"{text}: {rest}" if rest else f"{text}."

    events = []
    for flag in run.flags:
        retold = run.looped and flag.action == "nudge"
        events.append(
            (flag.step, f"Rule `{flag.rule}` {flag_name(run, flag)}{_at(flag.step)}", "" if retold else flag.reason)
        )
    for resume in state.get("resumes", []):
        when = clock.moment(datetime.fromtimestamp(resume["at_ns"] / NS_PER_SECOND, UTC))
        lifted = f", which lifted the kill by `{resume['rule']}`{_at(resume['step'])}" if resume["rule"] else ""
        events.append((resume["step"], f"Resumed by {resume['by']} on {when}{lifted}", resume["reason"]))
    events = sorted(events, key=lambda event: event[0])[-MAX_REMARKS:]
    lines = [remark(text, reason) for _, text, reason in events]
    if kill := run.kill:
        lines.append(remark(f"{status_of(run).capitalize()} by `{kill.rule}`{_at(kill.step)}", kill.reason))
    if kill and not kill.enforced:
        after = f" It went on for {plural(run.steps_after_kill, 'step')} and {money(run.cost_usd_after_kill)}."
        lines.append(
            "No guard stands in its path, so only a webhook can stop it." + (after if run.steps_after_kill else "")
        )
    return lines


def _at(step: int) -> str:
    return f" at step {step:,}" if step else ""
