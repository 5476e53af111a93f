"""A run's running figures: one pass over its events, in bounded memory."""

import math

from msgspec import Struct, field

from tailstop.core.contexts import Segment
from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Event, Mark, Step, ToolCall, handoff_target
from tailstop.core.fingerprints import COMPLAINT, EXEMPT, GIST, is_failure
from tailstop.core.loop_signs import MAX_NAME, SIGNS, Loop, LoopSettings, Signs
from tailstop.core.profile import Profile, Waste, wasted_nanos
from tailstop.core.reply_loops import Streak, Talk
from tailstop.core.selectors import matches_any
from tailstop.core.tool_loops import Lane
from tailstop.core.turns import Turns

PEAK_COLUMNS = ("depth", "agents", "handoffs", *SIGNS, "loop_began", "loop_ended")

MAX_LANES = 32  # agents followed at once; the one that has been quiet for longest is forgotten
MAX_STATES = 32
_DEFAULTS = LoopSettings()


class Visits(Struct, array_like=True, gc=False):
    first_step: int
    returns: int = 0


class ToolError(Struct, array_like=True, gc=False):
    tool: str
    gist: int
    step: int


class Facts(Struct, array_like=True, gc=False):
    steps: int = 0
    tool_calls: int = 0
    tokens: int = 0
    cost_nanos: int = 0
    context_tokens: int = 0
    depth: int = 0
    agents: int = 0
    handoffs: int = 0
    errors: int = 0
    started_ns: int | None = None
    latest_ns: int = 0
    nanos_before_step: int = 0
    last_failed_tool: str = ""
    state: str = ""
    states: dict[str, Visits] | None = None
    lanes: dict[str, Lane] = {}
    talk: Talk = field(default_factory=Talk)
    signs: Signs | None = None
    peak_signs: Signs | None = None
    loop: Loop | None = None  # that the latest event is part of
    worst_loop: Loop | None = None  # the costliest
    tripped: tuple[str, ...] = ()  # rules that stay quiet from now on
    nudged_for: dict[str, list[int]] | None = None  # by rule, the steps at which it nudged for a loop
    turns: Turns = field(default_factory=Turns)
    stale: bool = False  # the latest event brought nothing new
    stale_nanos: int = 0  # what such calls have cost, each with its share of the step that asked for it
    profile: Profile | None = None  # a guard keeps it only if a rule needs it
    outer_agent: str = ""  # the outermost one that started last
    reentries: int = 0  # of `agents`, the starts of that same agent once more
    last_error: ToolError | None = None  # of the latest call that failed, or whose result reads as an error

    @property
    def cost_usd(self) -> float:
        return self.cost_nanos / NANOS_PER_USD

    @property
    def seconds(self) -> float:
        return 0.0 if self.started_ns is None else max(0, self.latest_ns - self.started_ns) / NS_PER_SECOND

    # These two are NaN while they are not known, so that no comparison holds.
    @property
    def cache_rate(self) -> float:
        return math.nan if not self.profile or (rate := self.profile.cache_rate) is None else rate

    @property
    def largest_result_tokens(self) -> float:
        return math.nan if not self.profile or (tokens := self.profile.largest_result_tokens) is None else tokens

    @property
    def wasted_usd(self) -> float:
        waste = self.waste(self.profile.segments() if self.profile else [])
        return wasted_nanos(waste, self.cost_nanos) / NANOS_PER_USD

    def waste(self, segments: list[Segment]) -> list[Waste]:
        """`segments` are the profile's. Stale calls count only in a run that had a loop."""
        waste = self.profile.waste(segments) if self.profile else []
        if (loop := self.worst_loop) and self.stale_nanos:
            steps = loop.last_step - loop.first_step + 1
            waste.append(("loops", loop.tools[0] if loop.tools else "", steps, min(self.stale_nanos, self.cost_nanos)))
        return waste

    def peaks(self) -> tuple[int, ...]:
        """The values of PEAK_COLUMNS."""
        peak, loop = self.peak_signs, self.worst_loop
        signs = [peak.get(sign, 0) for sign in SIGNS] if peak else [0] * len(SIGNS)
        steps = (loop.first_step, loop.last_step) if loop else (0, 0)
        return (self.depth, self.agents, self.handoffs, *signs, *steps)

    def amend(self, tokens: int, cost_nanos: int) -> None:
        """Add the difference that late usage makes to an estimate."""
        self.tokens += tokens
        self.cost_nanos += cost_nanos

    def resume(self, rule: str, stopped_ns: int = 0) -> None:
        if rule not in self.tripped:
            self.tripped += (rule,)
        self.lanes, self.talk = {}, Talk(reported_at_step=self.steps)
        self.signs = self.loop = None
        if self.started_ns is not None:
            self.started_ns += stopped_ns

    def add(self, event: Event, settings: LoopSettings = _DEFAULTS) -> None:
        self.signs = self.loop = None
        self.stale = False
        if self.turns.begins(event):
            self._begin_turn()
        if self.started_ns is None:
            self.started_ns = event.start_ns
        if event.depth > self.depth:
            self.depth = event.depth
        if isinstance(event, Mark):
            # An agent's mark may last as long as the agent, and its end is not known yet in a live run.
            self.latest_ns = max(self.latest_ns, event.start_ns)
            self._add_mark(event)
            return
        if self.profile:
            self.profile.add(event)
        idle_ns = event.start_ns - self.latest_ns
        if event.end_ns > self.latest_ns:
            self.latest_ns = event.end_ns
        name = f"{event.agent}\0{event.worker}" if event.worker else event.agent
        lane = self.lanes.get(name) or self._open_lane(name, event)
        wait_ns = settings.wait_seconds * NS_PER_SECOND
        if lane.busy_until_ns and event.start_ns > lane.busy_until_ns:
            lane.note_pause(event.start_ns - lane.busy_until_ns, idle_ns, wait_ns)
        if isinstance(event, Step):
            self._add_step(event, lane, wait_ns)
        else:
            self._add_tool_call(event, lane, wait_ns, settings.exempt_tools)
        if event.end_ns > lane.busy_until_ns:
            lane.busy_until_ns = event.end_ns

    def _begin_turn(self) -> None:
        self.talk.end("bounces", "compactions", "retries")
        for lane in self.lanes.values():
            lane.start_afresh()

    def _open_lane(self, name: str, event: Event) -> Lane:
        if len(self.lanes) >= MAX_LANES:
            del self.lanes[min(self.lanes, key=lambda name: self.lanes[name].busy_until_ns)]
        lane = self.lanes[name] = Lane(event.depth)
        return lane

    def _add_step(self, step: Step, lane: Lane, wait_ns: float) -> None:
        self.steps += 1
        self.nanos_before_step = self.cost_nanos
        self.tokens += step.tokens
        self.cost_nanos += step.cost_nanos
        self.errors += step.failed
        self.context_tokens = step.context_tokens
        talk, message = self.talk, step.user_message
        news = False
        if message and message != lane.user_message:
            news = talk.hears_news(message, by_gist=lane.takes_for_note(step, idle="idle_replies" in talk.streaks))
        lane.expect_calls(step, self.steps)
        if news:  # a page beside a tool's result, or the next job of a worker
            for other in self.lanes.values():
                if other is lane or other.depth > lane.depth:
                    other.start_afresh()
        if talk.streaks or not step.tools_asked or step.compaction:
            self._weigh_reply(step, lane, wait_ns, news=news)
        lane.user_message, lane.context_tokens, lane.step_tokens = message, step.context_tokens, step.tokens
        talk.speaker = step.agent
        if step.end_ns > talk.quiet_since_ns:
            talk.quiet_since_ns = step.end_ns

    def _weigh_reply(self, step: Step, lane: Lane, wait_ns: float, *, news: bool) -> None:
        talk = self.talk
        pause_ns = step.start_ns - talk.quiet_since_ns
        if pause_ns >= wait_ns:
            talk.end("retries", "idle_replies", "swelling_steps", "bounces")
        growth = step.context_tokens - lane.context_tokens if lane.context_tokens else 0
        if growth < 0 and any(steps[-1:] == [self.steps - 2] for steps in (self.nudged_for or {}).values()):
            growth = 1  # it has shrunk only by the nudge that the step before carried
        grown = talk.after_step(step, self.steps, growth, news=news)
        if grown and pause_ns >= 0:  # steps that run side by side do not answer one another, so they count once
            self._lengthen(grown)

    def _add_tool_call(self, call: ToolCall, lane: Lane, wait_ns: float, exempt: list[str]) -> None:
        self.tool_calls += 1
        self.tokens += call.tokens
        self.cost_nanos += call.cost_nanos
        if call.failed or is_failure(call.result):
            self.errors += 1
            self.last_failed_tool = call.tool[:MAX_NAME]
            self.last_error = ToolError(self.last_failed_tool, call.result & GIST, self.steps)
        elif call.result & COMPLAINT:
            self.last_error = ToolError(call.tool[:MAX_NAME], call.result & GIST, self.steps)
        talk = self.talk
        if call.arguments & EXEMPT or (exempt and matches_any(call.tool, exempt)):
            lane.unanswered -= 1
            talk.end("idle_replies", "compactions", "bounces")
            return
        judged, signs = lane.add(call, self.steps, wait_ns)
        if judged.stale:
            self.stale = True
            self.stale_nanos += judged.nanos
        if signs and self._raise(signs) and (loop := lane.note_loop(judged, signs, self.cost_nanos)):
            self._note_loop(loop)
        if handoff_target(call.tool) is not None:
            self._lengthen(talk.after_handoff(call.agent, call.tool, self.steps))
        elif (talk.streaks or talk.moves) and not lane.stale_calls:
            talk.end("idle_replies", "compactions")
            if talk.moves and (not (call.arguments and call.result) or talk.is_new_call(call)):
                talk.end("bounces")

    def _add_mark(self, mark: Mark) -> None:
        if mark.kind == "agent":
            self.agents += 1
            if mark.depth <= 1:
                name = mark.agent[:MAX_NAME]
                self.reentries += bool(name) and name == self.outer_agent
                self.outer_agent = name
        elif mark.kind == "handoff":
            self.handoffs += 1
            self._lengthen(self.talk.after_handoff(mark.agent, mark.name, self.steps))
        elif mark.kind == "progress":
            self._lengthen(self.talk.after_report(mark.value, self.steps))
        elif (state := mark.name[:MAX_NAME]) != self.state:
            self.state, self.states = state, self.states or {}
            if state in self.states:
                self.states[state].returns += 1
            elif len(self.states) < MAX_STATES:
                self.states[state] = Visits(self.steps + 1)

    def _lengthen(self, grown: dict[str, int]) -> None:
        streaks, signs = self.talk.streaks, {}
        for sign, by in grown.items():
            streak = streaks.get(sign) or streaks.setdefault(sign, Streak(0, self.steps, self.nanos_before_step, 0))
            streak.count += by
            streak.last_step = self.steps
            signs[sign] = streak.count
        if signs and (high := self._raise(signs)):
            streak = streaks[high]
            self._note_loop(
                Loop(high, streak.count, (), streak.first_step, self.steps, streak.nanos_before, self.cost_nanos)
            )

    def _raise(self, signs: Signs) -> str | None:
        """Gives one of the signs that is high enough to show a loop."""
        self.signs = self.signs | signs if self.signs else signs
        peak = self.peak_signs = self.peak_signs or {}
        high = None
        for sign, count in signs.items():
            if count > peak.get(sign, 0):
                peak[sign] = count
            if not high and count >= SIGNS[sign].shows_at:
                high = sign
        return high

    def _note_loop(self, loop: Loop) -> None:
        self.loop = loop
        if not self.worst_loop or loop.weight >= self.worst_loop.weight:
            self.worst_loop = loop
