"""A run's moves between the states that its policy declares."""

from typing import ClassVar

from msgspec import Struct, field

from tailstop.core.accounts import RunInfo
from tailstop.core.format import plural
from tailstop.core.policies import Itinerary, State
from tailstop.core.refusal import Refusal
from tailstop.ledger.kills import kill
from tailstop.ledger.records import Receipt, RunRecord
from tailstop.ledger.runs import enter, kill_in
from tailstop.ledger.transaction import Operation, Transaction, new_request_id

REFUSED_MOVE, TOO_MANY_REFUSED = "state", "max_refused_moves"


class Moved(Struct):
    state: str  # where the mover now is
    refusal: Refusal | None = None


class Move(Operation[Moved]):
    """To stay in a state is not a move. A refused move leaves a note for the model's next call."""

    for_agents: ClassVar[bool] = True
    run: RunInfo
    states: dict[str, State]
    to: str
    max_refused: int
    origin: str = ""  # empty: wherever the run went last
    turn: str = ""
    objection: str = ""  # what a condition in code has against it
    worker: str = ""
    request_id: int = field(default_factory=new_request_id)

    def apply(self, tx: Transaction) -> Moved:
        chain = enter(tx, self.run)
        run, first = chain[0], next(iter(self.states))
        way = run.history.itinerary = run.history.itinerary or Itinerary(first, {first: 1})
        origins = [self.origin] if self.origin else way.origins(self.turn)
        if refusal := kill_in(chain):
            return Moved(origins[-1], refusal)
        if receipt := run.history.receipts.get(f"move {self.request_id}"):
            return Moved(origins[-1] if receipt.refusal else self.to, receipt.refusal)
        moves = self.to not in origins and self.to not in way.turns.get(self.turn, ())
        if moves and (objection := way.objection(self.states, origins, self.to) or self.objection):
            reason = f"the move from {origins[-1]} to {self.to} was refused: {objection}"
            refusal = self._refuse(tx, run, way, reason)
        else:
            way.arrive(self.to, self.turn, visit=moves)
        run.history.keep_receipt(f"move {self.request_id}", Receipt(refusal))
        return Moved(origins[-1] if refusal else self.to, refusal)

    def _refuse(self, tx: Transaction, run: RunRecord, way: Itinerary, reason: str) -> Refusal:
        way.refused += 1
        if way.refused < self.max_refused:
            run.history.leave_note(self.worker, f"Tailstop: {reason}.")
            return Refusal(run.info.id, REFUSED_MOVE, reason, run.account.steps)
        reason, way.refused = f"{plural(way.refused, 'refused move')}; {reason}", 0
        return kill(tx, run, Refusal(run.info.id, TOO_MANY_REFUSED, reason, run.account.steps))


class Origins(Operation[list[str]]):
    """Where a run is: several states after a graph's parallel nodes, and none before its first move."""

    for_agents: ClassVar[bool] = True
    reads_only: ClassVar[bool] = True
    run_id: str
    turn: str = ""

    def apply(self, tx: Transaction) -> list[str]:
        run = tx.run(self.run_id)
        return run.history.itinerary.origins(self.turn) if run and run.history.itinerary else []
