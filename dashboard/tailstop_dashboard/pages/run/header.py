"""What the run is, what happened to it, and what can be done about it."""

import math
from datetime import UTC, datetime
from urllib.parse import parse_qs

import streamlit as st

from tailstop.client import run_path
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.runs import Flag, Run
from tailstop.core.wording import cost_of, count, duration, money, percent, plural, short, status_of
from tailstop_dashboard import api, blocks, clock, decisions, links, run_columns
from tailstop_dashboard.blocks import Figure, Tone

NEARBY = 10  # how far a run may have moved in a live list and still be found
LIST_QUERY = ("task", "status", "model", "session", "rule", "label", "since", "until", "search", "where", "order")
MAX_REMARKS = 5


def title(run: Run, used: list[decisions.Use]) -> None:
    with st.container(horizontal=True, vertical_alignment="top"):
        remarks: list[tuple[Tone, str, bool]] = [
            ("orange", "looped", run.looped),
            ("orange", "hit a ceiling", run.hit_ceiling),
        ]
        about = [run.id, clock.moment(run.started_at), *run.models[:3]]
        about += [f"session {run.session}"] * bool(run.session) + [
            f"{name}={value}" for name, value in run.labels.items()
        ]
        badges = [run_columns.badge(run), *((tone, text) for tone, text, holds in remarks if holds)]
        blocks.heading(run.task, " · ".join(about), badges)
        with st.container(horizontal=True, width="content", gap="xsmall"):
            _outcome(run)
            if run.status == "killed" and st.button("Resume", icon=":material/play_arrow:"):
                decisions.resume(run, used)
            if run.status in ("running", "abandoned") and st.button("Kill", icon=":material/stop:"):
                decisions.kill(run)
            _neighbours(run)


def story(run: Run, state: api.Json | None) -> None:
    tone: Tone = "red" if run.kill else "orange" if run.looped or run.hit_ceiling else "gray"
    with st.container(horizontal=True, vertical_alignment="center"):
        blocks.notice(tone, blocks.sentence(run.story) or "No steps yet.", "\n".join(_remarks(run, state or {})))
        with st.container(width=175, gap="xsmall"):
            if step := turning_point(run):
                view = {"step": step, "page": None, "first": None, "last": None}
                st.button(f"Go to step {step:,}", on_click=links.change, kwargs=view, type="primary", width="stretch")
            if st.button(
                "Write a rule", icon=":material/rule:", width="stretch", help="Drafts a rule for runs like this one."
            ):
                links.follow(links.link("rules", like=run.id))


def turning_point(run: Run) -> int:
    """The step at which the run went wrong, or 0."""
    return run.loop_began or min((trip.step for trip in [*run.flags, run.kill] if trip), default=0)


def figures(run: Run, used: list[decisions.Use], task: api.Json) -> None:
    def usual(p50: str, p99: str) -> str:
        return f"task p50 {p50} · p99 {p99}" if task["runs"] else "no other run of this task"

    def tone(value: float, p99: float | None) -> Tone:
        return "orange" if p99 is not None and value > p99 else "gray"

    steps = usual(count(task["p50_steps"]), count(task["p99_steps"]))
    cost = usual(money(task["p50_cost_usd"]), money(task["p99_cost_usd"]))
    cached = percent(run.cache_read_tokens / max(run.input_tokens, 1))
    tiles = [
        Figure("Steps", count(run.steps), steps, tone(run.steps, task["p99_steps"])),
        Figure(
            "Cost, partly estimated" if run.cost_estimated else "Cost",
            cost_of(run),
            cost,
            tone(run.cost_usd, task["p99_cost_usd"]),
        ),
        Figure(
            "Tokens", short(run.input_tokens + run.output_tokens), f"{short(run.output_tokens)} out · {cached} cached"
        ),
        Figure("Tool calls", count(run.tool_calls), plural(run.errors, "error")),
        Figure("Time", duration(run.seconds), f"last active {clock.ago(run.updated_at)}"),
    ]
    blocks.tiles(tiles + [Figure("Budget gone", percent(use.share), str(use)) for use in used[:1]])


def flag_name(flag: Flag) -> str:
    done = {"alert": "alerted", "nudge": "nudged", "kill": "killed"}[flag.action]
    return f"would have {done}" if flag.shadow or flag.action == "kill" else done


def _remarks(run: Run, state: api.Json) -> list[str]:
    def because(reason: str) -> str:
        return (
            "."
            if not reason or reason.lower() in run.story.lower() or run.story.lower() in reason.lower()
            else f": {reason}"
        )

    events = [
        (flag.step, f"Rule {flag.rule} {flag_name(flag)} at step {flag.step:,}{because(flag.reason)}")
        for flag in run.flags
    ]
    for resume in state.get("resumes", []):
        when = clock.moment(datetime.fromtimestamp(resume["at_ns"] / NS_PER_SECOND, UTC))
        killed = f"Killed by {resume['rule']} at step {resume['step']:,}"
        events.append(
            (resume["step"], f"{killed}, and resumed by {resume['by']} on {when}{because(resume.get('reason', ''))}")
        )
    lines = [text for _, text in sorted(events, key=lambda event: event[0])][-MAX_REMARKS:]
    if kill := run.kill:
        lines.append(f"{status_of(run).capitalize()} by {kill.rule} at step {kill.step:,}{because(kill.reason)}")
        if not kill.enforced:
            after = f" It went on for {plural(run.steps_after_kill, 'step')} and {money(run.cost_usd_after_kill)}."
            lines.append(
                "No guard stands in its path, so only a webhook can stop it." + after * bool(run.steps_after_kill)
            )
    return lines


def _outcome(run: Run) -> None:
    key = f"outcome-{run.id}-{run.outcome}"
    options = {"success": ":material/thumb_up: Success", "failure": ":material/thumb_down: Failure"}
    hint = "Backtests count a kill of a successful run as a false kill."
    outcome = st.segmented_control(
        "Outcome",
        options,
        default=run.outcome,
        format_func=options.__getitem__,
        key=key,
        help=hint,
        required=True,
        label_visibility="collapsed",
    )
    if outcome and outcome != run.outcome:
        api.post(run_path(run.id, "outcome"), {"outcome": outcome})
        st.rerun()


def _neighbours(run: Run) -> None:
    if "list" not in st.query_params:
        return
    listed = {name: values for name, values in parse_qs(st.query_params["list"]).items() if name in LIST_QUERY}
    at = links.number("at", 0, least=0)
    start = max(0, at - NEARBY)
    _, nearby = api.runs(**listed, offset=start, limit=2 * NEARBY + 1)
    ids = [other.id for other in nearby]
    # A run that has left the list, as a killed one leaves the running, has given its place to the next.
    place = ids.index(run.id) if run.id in ids else at - start - 0.5
    for label, icon, index in (
        ("Previous", "chevron_left", math.ceil(place) - 1),
        ("Next", "chevron_right", math.floor(place) + 1),
    ):
        if st.button(
            label,
            icon=f":material/{icon}:",
            icon_position="left" if index < place else "right",
            disabled=not 0 <= index < len(ids),
        ):
            links.follow(run_columns.link_to(ids[index], listed, start + index))
