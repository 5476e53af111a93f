"""The person who answers, and a look at what policies did."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tailstop.ledger import Approvals, Decide
from tailstop.sdk.runtime import runtime
from tests.support.waiting import eventually


def pending(run_id=None, ledger=None):
    return eventually(lambda: (ledger or runtime().ledger).do(Approvals(run_id, "pending")))[0]


@contextmanager
def answering(*answers, run_id=None, ledger=None, reason=""):
    """Gives each answer to the next question, while the block runs. The questions are in the list afterwards."""
    asked = []

    def answer():
        for approve in answers:
            asked.append(pending(run_id, ledger))
            (ledger or runtime().ledger).do(Decide(asked[-1].id, approve, "ada", reason))

    with ThreadPoolExecutor(1) as thread:
        person = thread.submit(answer)
        yield asked
        person.result()


def actions(guarded):
    return [action for span in guarded.spans("tailstop.actions") for action in span["tailstop.actions"]]
