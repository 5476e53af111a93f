"""One attempt at a model call, as its driver sees it."""

import time
from collections.abc import Mapping

from tailstop.errors import report_own_fault
from tailstop.guard import rejections
from tailstop.guard.answers import AGAIN, REFUSAL_HEADER, TRY_AGAIN, Again, Go, Refusal, Wait, in_words_of, refusal_in
from tailstop.guard.background import PATIENCE_SECONDS, Background
from tailstop.guard.charges import Ending
from tailstop.guard.desk import Desk
from tailstop.guard.prompt import Prompt
from tailstop.guard.scope import Scope
from tailstop.guard.step import GuardedStep
from tailstop.providers.reading import Reading

REMOTE_CHECK_SECONDS = 0.25


class Call:
    def __init__(self, desk: Desk, background: Background, prompt: Prompt, scope: Scope) -> None:
        self.streaming = self.alters_reply = False
        self._desk, self._background, self._prompt = desk, background, prompt
        self._step = GuardedStep(desk, prompt, scope)
        self._reading: Reading | None = None
        self._ending = Ending()
        self._checked_at = time.monotonic()

    @property
    def scope(self) -> Scope:
        return self._step.scope

    @property
    def due(self) -> bool:
        """Whether to `check` before passing on a chunk."""
        if self._reading and self.streaming:
            late = time.monotonic() - self._checked_at >= REMOTE_CHECK_SECONDS
            return self._desk.ledger.local or late or self._step.cut_short(self._reading.reply)
        return self.seconds_left() == 0

    def seconds_left(self) -> float | None:
        deadline = self._step.deadline
        return None if deadline is None else max(deadline - time.monotonic(), 0)

    def admit(self) -> Go | Wait | Refusal:
        self._reading, self._ending = None, Ending()
        try:
            if self._background:
                self._background.give_up(older_than=PATIENCE_SECONDS)
            answer = self._step.admit()
        except Exception:
            report_own_fault("admitting a call")
            answer = self._admit_unread()
        return self._worded(answer) if isinstance(answer, Refusal) else answer

    def respond(self, status: int, headers: Mapping[str, str], decoded: bool = False) -> bool:
        """True if the reply must be read whole, and finished, before the caller sees any of it."""
        self._reading = reading = Reading(self._prompt.wire, headers, decoded, self._step.asked_for_usage)
        self.streaming, self.alters_reply = reading.splitter is not None, reading.hides_usage
        ending = self._ending
        if status < 300:
            ending.status, ending.unseen = status, self._step.limit is not None and not self.streaming
        else:
            ending.status, ending.refused_upstream = status, headers.get(REFUSAL_HEADER, "")
            ending.unseen = status in rejections.STATUSES or bool(ending.refused_upstream)
        return ending.unseen

    def feed(self, chunk: bytes) -> bytes:
        try:
            return self._reading.feed(chunk) if self._reading else chunk
        except Exception:
            report_own_fault("reading a reply")
            return chunk

    def drain(self) -> bytes:
        try:
            return self._reading.end() if self._reading else b""
        except Exception:
            report_own_fault("reading a reply")
            return b""

    def check(self) -> Refusal | None:
        """A refusal means that the call is settled, and that its connection must be closed."""
        if not self._step.open:
            return None
        self._checked_at, reading = time.monotonic(), self._reading
        if reading and reading.reply.ended and self._step.cut_short(reading.reply):
            return self._settle()
        refusal, seconds = self._desk.standing(self.scope)
        if refusal is None and reading and self._step.overran(reading):
            self._ending.left = self._ending.overran = True
            return self._settle()
        if refusal is None and seconds is not None:
            self._step.deadline = self._checked_at + seconds
        if refusal is None or (reading and reading.reply.ended):  # what is whole and paid for is not thrown away
            return None
        self._ending.left = True
        self._settle()
        return self._cut(refusal)

    def finish(self) -> Refusal | Again | None:
        """For a reply that has ended, or that the caller has closed."""
        if not self._step.open:
            return None
        if (reading := self._reading) and not reading.reply.ended:
            self.drain()
        if self._ending.refused_upstream:
            self._settle()
            upstream = self._desk.standing(self.scope)[0] or refusal_in(self._ending.refused_upstream)
            return AGAIN if upstream.rule == TRY_AGAIN and self._step.handed_over else self._worded(upstream)
        if (
            reading
            and self._ending.status in rejections.STATUSES
            and self._step.mend(reading.body.decode(errors="replace"))
        ):
            return AGAIN
        self._ending.left = reading is None
        refusal = self._settle()
        if self._step.again and self._step.relayed:  # the request carries the first guard's limit, which it must renew
            reason = "a reply was cut short at its share of the budget"
            return self._worded(Refusal(run_id=self.scope.run.id, rule=TRY_AGAIN, reason=reason, killed=False))
        return AGAIN if self._step.again else refusal

    def fail(self, error: BaseException | str, sent: bool = True) -> Refusal | None:
        """The refusal to show in place of the error, if the run is over."""
        if not self._step.open:
            return None
        self.drain()
        ending = self._ending
        ending.broke, ending.connected = error if isinstance(error, str) else type(error).__name__, sent
        ending.left, ending.unseen = not isinstance(error, Exception | str), False
        self._settle()
        refusal = self._desk.standing(self.scope)[0]
        return refusal and self._cut(refusal)

    def _admit_unread(self) -> Go | Wait | Refusal:
        """A request that we fail to understand is still held and charged, by its size."""
        try:
            self._ending = Ending(broke="fault", connected=False)
            self._settle()
            self._ending = Ending()
            self._prompt = self._prompt.as_unread()
            self._step = GuardedStep(self._desk, self._prompt, self.scope)
            return self._step.admit()
        except Exception:
            report_own_fault("admitting a call by its size")
            return self._desk.refusal_after_fault(self.scope) or Go()

    def _settle(self) -> Refusal | None:
        """A refusal when the reply was cut short for the budget, so that it must not pass for an answer."""
        step, reading = self._step, self._reading
        if not step.open:
            return None
        if self._prompt.request.background and reading and reading.reply.pending and reading.reply.id:
            step.open = False
            self._background.add(reading.reply.id, self.scope.run.id, self._settle_late)
            return None
        try:
            refusal = step.settle(reading, self._ending)
        except Exception:
            report_own_fault("settling a call")
            return None
        return refusal and self._cut(refusal)

    def _settle_late(self, last: Reading | None) -> None:
        """With no last word from the provider, the work is taken to have used all that it could."""
        self._step.open = True
        try:
            self._step.settle(last or self._reading, Ending(200))
        except Exception:
            report_own_fault("settling a background response")

    def _cut(self, refusal: Refusal) -> Refusal:
        refusal = self._worded(refusal)
        if self._reading:
            refusal.event = self._reading.last_words(refusal.event)
        return refusal

    def _worded(self, refusal: Refusal) -> Refusal:
        return in_words_of(self._prompt.route.family, refusal, self._prompt.wire)


class Fetch(Call):
    """Reads or cancels a background response. It is no step, and a killed run may do it."""

    def admit(self) -> Go:
        return self._prompt.sent_as_it_is()

    @property
    def due(self) -> bool:
        return False

    def finish(self) -> None:
        self.drain()
        if self._reading and self._ending.status == 200 and self._reading.reply.ended:
            self._background.settle(self._prompt.route.fetches, self._reading)
