"""Times by the viewer's clock."""

from datetime import UTC, datetime, tzinfo
from zoneinfo import ZoneInfo

import streamlit as st


def viewer_zone() -> tzinfo:
    try:
        return ZoneInfo(st.context.timezone or "UTC")
    except (KeyError, ValueError):
        return UTC


def moment(time: datetime) -> str:
    local = time.replace(tzinfo=time.tzinfo or UTC).astimezone(viewer_zone())
    year = "" if local.year == datetime.now(local.tzinfo).year else f" {local.year}"
    return f"{local.day} {local:%b}{year}, {local:%H:%M:%S}"


def ago(time: datetime) -> str:
    """Relative within the hour, and by the viewer's clock after that."""
    seconds = (datetime.now(UTC) - time).total_seconds()
    if -5 < seconds < 60:
        return f"{max(seconds, 0):.0f} s ago"
    return f"{seconds // 60:.0f} min ago" if 0 < seconds < 3600 else moment(time)[:-3]
