"""The filter bar's period. Times are typed and shown in the viewer's zone, and carry their offset in the URL."""

from datetime import UTC, datetime

import streamlit as st

from tailstop_dashboard import clock, links

ALL_TIME = "all"
NAMES = {
    "15m": "Last 15 minutes",
    "1h": "Last hour",
    "6h": "Last 6 hours",
    "24h": "Last 24 hours",
    "7d": "Last 7 days",
    "30d": "Last 30 days",
    ALL_TIME: "All time",
}
CUSTOM = "Custom"
RESETS = ("page", "pick")


def show(default: str) -> links.Query:
    """Adds the period and its two ends to a horizontal container, and gives the API's `since` and `until`."""
    since, until = st.query_params.get("since") or default, st.query_params.get("until")
    chosen = CUSTOM if until or _time(since) else since
    st.selectbox(
        "Period",
        dict.fromkeys([*NAMES, chosen]),
        format_func=lambda name: CUSTOM if name == CUSTOM else NAMES.get(name, f"Last {name}"),
        accept_new_options=True,
        width=160,
        **links.bound("since", chosen, resets=(*RESETS, "until"), written=_in_viewer_zone),
    )
    with st.popover(_ends(since, until) if chosen == CUSTOM else "Dates", icon=":material/date_range:", key="dates"):
        for name, label, value in ("since", "From", since), ("until", "To", until):
            time = _time(value)
            shown = time and time.astimezone(clock.viewer_zone()).replace(tzinfo=None)
            binding = links.bound(name, shown, RESETS, written=_in_viewer_zone, key=f"{name}-time")
            st.datetime_input(label, None, min_value=datetime(1970, 1, 1), format="YYYY-MM-DD", **binding)
    return {"since": None if since == ALL_TIME else since, "until": until}


def _time(text: str | None) -> datetime | None:
    """None for an age, and for anything else that only the collector can read or refuse."""
    try:
        time = datetime.fromisoformat(text or "")
    except ValueError:
        return None
    return time.replace(tzinfo=time.tzinfo or UTC) if 1970 < time.year < 9999 else None


def _in_viewer_zone(typed: datetime | str | None) -> str | None:
    if not typed or not _time(str(typed)):
        return str(typed) if typed else None
    time = datetime.fromisoformat(str(typed))
    return time.replace(tzinfo=time.tzinfo or clock.viewer_zone()).isoformat()


def _ends(since: str, until: str | None) -> str:
    def worded(end: str) -> str:
        time = _time(end)
        return clock.moment(time) if time else f"{end} ago" if end.isalnum() else "?"

    if not until:
        return f"Since {worded(since)}"
    return f"Until {worded(until)}" if since == ALL_TIME else f"{worded(since)} to {worded(until)}"
