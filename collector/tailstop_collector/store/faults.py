from tailstop.errors import TailstopError


class Overloaded(TailstopError):
    """The store cannot do it now. Nothing of the request was stored, and sending it again later can succeed."""

    retry_after_seconds = 1  # exporters give up on a wait that passes their deadline of ten seconds
