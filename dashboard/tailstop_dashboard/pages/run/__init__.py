"""The Run page: why is this run in the tail? Its charts are in `chart_cards`, and its transcript in `reading`."""

import math
from datetime import UTC, datetime
from urllib.parse import parse_qs

import streamlit as st

from tailstop.client import run_path
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.format import cost_of, count, duration, money, percent, plural, short, status_of
from tailstop.core.runs import RunSummary
from tailstop.core.transcript import flag_name
from tailstop_dashboard import api, ceilings, clock, controls, links, live, run_columns, widgets
from tailstop_dashboard.pages.run import chart_cards, context, reading
from tailstop_dashboard.widgets import Figure, Tone

REFRESH_SECONDS = 3
NEARBY = (10, 499)  # how far a run is looked for in a live list, in which it may have moved
LIST_QUERY = ("task", "status", "model", "session", "rule", "label", "since", "until", "search", "where", "order")
MAX_REMARKS = 5


def show() -> None:
    if not st.query_params.get("id"):
        links.follow("runs")
    run = api.run(st.query_params["id"])
    resumes = api.get("ceilings", id=run.id).get(run.id, {}).get("resumes", [])
    _header(run, waiting=_waits(run, resumes))
    if run.status == "running" or (run.kill and not run.kill.enforced):
        _live_body(run)
    else:
        _body(run)
        live.redraw_when(lambda: _progress(api.run(run.id)) != _progress(run))  # an ended run can be entered again


@live.every(REFRESH_SECONDS)
def _live_body(shown: RunSummary) -> None:
    run = api.run(shown.id)
    if (run.status, run.looped, run.outcome) != (shown.status, shown.looped, shown.outcome):
        st.rerun()  # the header changes with these
    _body(run)


def _progress(run: RunSummary) -> tuple[object, ...]:
    """A killed run that keeps trying sends spans all the while, which must not close the Resume dialog."""
    return run.status, run.steps, run.tool_calls, run.outcome, run.kill or run.spans


def _waits(run: RunSummary, resumes: list[api.Json]) -> bool:
    """The kill was lifted, and nothing has been heard of the run since."""
    lifted_ns = max((resume["at_ns"] for resume in resumes if resume["rule"]), default=0)
    return run.status in ("failed", "abandoned") and lifted_ns > run.updated_at.timestamp() * NS_PER_SECOND


def _body(run: RunSummary) -> None:
    state = api.get("ceilings", id=run.id).get(run.id, {})
    used = ceilings.uses_of(run)[run.id]
    zoom = {name: links.number(name) for name in ("first", "last") if name in st.query_params}
    drawn = api.get("charts/run", id=run.id, **zoom)
    task = api.get("charts/yardstick", id=run.id) or {}
    _story(run, state, drawn["series"], task)
    with st.container():  # keeps what follows in place as these come and go
        controls.approvals(run.id)
        reading.snapshot(run)
    _figures(run, used, task)
    if not drawn["waterfall"]:
        widgets.quiet("This run has made no model call and no tool call so far.")
        return
    chart_cards.strip(run, drawn)
    reading.card(run)
    chart_cards.growth(run, drawn["series"], used, task)
    context.show(run.id)
    chart_cards.structure(run, drawn)


def _header(run: RunSummary, waiting: bool) -> None:
    about = [run.id, clock.moment(run.started_at), *run.models[:3], *map("=".join, run.labels.items())]
    about += [f"session {run.session}"] if run.session else []
    badges: list[tuple[Tone, str]] = [("blue", "resumed, waiting for the run") if waiting else run_columns.badge(run)]
    badges += [
        ("orange", text) for text, holds in [("looped", run.looped), ("hit a ceiling", run.hit_ceiling)] if holds
    ]
    with st.container(horizontal=True):
        widgets.heading(run.task, " · ".join(about), badges)
        with st.container(horizontal=True, width="content", gap="xsmall"):
            _outcome(run)
            if run.status == "killed" and st.button("Resume", icon=":material/play_arrow:"):
                controls.resume(run)
            if (waiting or run.status in ("running", "abandoned")) and st.button("Kill", icon=":material/stop:"):
                controls.kill(run)
            _neighbours(run)


def _outcome(run: RunSummary) -> None:
    key = f"outcome-{run.id}-{run.outcome}"
    options = {"success": ":material/thumb_up: Success", "failure": ":material/thumb_down: Failure"}
    outcome = st.segmented_control(
        "Outcome",
        options,
        default=run.outcome,
        format_func=options.__getitem__,
        key=key,
        size="large",
        label_visibility="collapsed",
    )
    if outcome != run.outcome:
        api.post(run_path(run.id, "outcome"), {"outcome": outcome})
        del st.session_state[key]  # the application's own outcome may stand again
        st.rerun()


def _neighbours(run: RunSummary) -> None:
    if "list" not in st.query_params:
        return
    listed = {name: values for name, values in parse_qs(st.query_params["list"]).items() if name in LIST_QUERY}
    at = links.number("at", 0, least=0)
    for reach in NEARBY:
        start = max(0, at - reach)
        ids = [other.id for other in api.runs(**listed, offset=start, limit=2 * reach + 1)[1]]
        if run.id in ids[1:-1] or len(ids) <= reach:
            break
    # The run may have left the list, say by being killed. Its place is then between two of the remaining runs.
    place = ids.index(run.id) if run.id in ids else at - start - 0.5
    before, after = math.ceil(place) - 1, math.floor(place) + 1
    if st.button("Previous", icon=":material/chevron_left:", disabled=not 0 <= before < len(ids)):
        links.follow(run_columns.link_to(ids[before], listed, start + before))
    if st.button("Next", icon=":material/chevron_right:", icon_position="right", disabled=after >= len(ids)):
        links.follow(run_columns.link_to(ids[after], listed, start + after))


def _story(run: RunSummary, state: api.Json, series: list[api.Json], task: api.Json) -> None:
    """`state` is the ledger's view of the run, and `task` its yardstick. Either may be empty."""
    step, why = _turning_point(run, series, task)
    tone: Tone = "red" if run.kill else "orange" if step or run.hit_ceiling else "gray"
    told, moves = st.columns([5, 1], vertical_alignment="center")
    with told:
        widgets.notice(tone, run.story or "No steps yet.", "\n".join(filter(None, [why, *_remarks(run, state)])))
    with moves.container(gap="xsmall", key="next-moves"):
        if step:
            view = {"step": step, **dict.fromkeys(["first", "last", *chart_cards.UNFILTERED])}
            st.button(f"Go to step {step:,}", on_click=links.change, kwargs=view, type="primary", width="stretch")
        links.button("Write a rule", links.link("rules", like=run.id), ":material/rule:")


def _figures(run: RunSummary, used: list[ceilings.CeilingUse], task: api.Json) -> None:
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
    widgets.tiles(tiles + [Figure("Budget gone", percent(use.share), str(use)) for use in used[:1]])


def _turning_point(run: RunSummary, series: list[api.Json], task: api.Json) -> tuple[int, str]:
    """The step at which the run went wrong, or 0, and a reason if neither the story nor a rule gives one."""
    if run.loop_began:
        return run.loop_began, ""
    tripped = min((trip.step for trip in [*run.flags, run.kill] if trip), default=0)
    for point in series if task else []:
        if 0 < tripped <= point["step"]:
            break
        # The two costs are summed in different orders, so they may differ by a rounding error.
        if point["step"] > task["p99_steps"] or point["cost_usd"] > task["p99_cost_usd"] + 1e-9:
            return point["step"], f"It passed its task's p99 at step {point['step']:,}."
    return tripped, ""


def _remarks(run: RunSummary, state: api.Json) -> list[str]:
    def remark(text: str, reason: str) -> str:
        """A rule's reason may hold the story's first sentence, which need not be told twice."""
        rest = reason.replace(run.story.partition(". ")[0].rstrip(".") + ".", "").strip() if run.story else reason
        return f"{text} {rest}." if rest.startswith("(") else f"{text}: {rest}" if rest else f"{text}."

    events = []
    for flag in run.flags:
        retold = run.looped and flag.action == "nudge"
        events.append(
            (
                flag.step,
                f"Rule `{flag.rule}` {flag_name(run, flag)}{_at(flag.step)}",
                "" if retold else flag.reason,
            )
        )
    for resume in state.get("resumes", []):
        when = clock.moment(datetime.fromtimestamp(resume["at_ns"] / NS_PER_SECOND, UTC))
        lifted = f", which lifted the kill by `{resume['rule']}`{_at(resume['step'])}" if resume["rule"] else ""
        if why := resume.get("kill_reason"):
            events.append((resume["step"], f"Killed by `{resume['rule']}`{_at(resume['step'])}", why))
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
