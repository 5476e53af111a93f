"""How a store fails."""

import sqlite3

import duckdb

from tailstop.errors import TailstopError


class Overloaded(TailstopError):
    """The store cannot do it now. Sending the request again later can succeed, and counts no span twice."""

    retry_after_seconds = 1  # exporters give up on a wait that passes their deadline of ten seconds


# After one of these the store may need `recover`. Any other error leaves it as it was.
STORE_FAULTS = (Overloaded, duckdb.Error, sqlite3.Error, OSError)
