"""Provider scripts for agents that have tools."""

from tests.support.provider import Reply, in_turn


def calling(name, **arguments):
    return Reply("", tool_calls=[(name, arguments)])


def searches_then_answers(times=2):
    return in_turn(*(calling("search", query=f"order {number}") for number in range(times)), Reply("Refunded."))


def searches_for_ever(request):
    return calling("search", query=f"order {request.number}")


def search(query: str) -> str:
    """Finds an order."""
    return f"found {query}"
