"""The collector's tables as Polars frames, for notebooks and scripts."""

from typing import TYPE_CHECKING

import msgspec

from tailstop.client import Client
from tailstop.errors import TailstopError

if TYPE_CHECKING:
    import polars


def query(sql: str) -> "polars.DataFrame":
    """The answer to one SELECT. It finds the collector as the commands do, and needs the `polars` package."""
    try:
        import polars
    except ImportError as error:
        raise TailstopError("frames need the `polars` package, which Tailstop's `server` extra has too") from error

    body = msgspec.json.encode({"sql": sql, "format": "parquet"})
    return polars.read_parquet(Client().request("POST", "sql", body).data)
