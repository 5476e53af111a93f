"""Puts the text to the steps that are shown.

A row shows only what is new. A tool's result stands with its call, although many sources give it only in the next
prompt, and a prompt that repeats the one before loses what they share. So a row reads its agent's steps on either side.
"""

import os
from collections.abc import Iterable, Sequence
from itertools import pairwise

import msgspec

from tailstop.core.events import NANOS_PER_USD, NS_PER_SECOND, Mark, Step
from tailstop.core.runs import RunSummary
from tailstop.core.tool_dedupe import same_tool
from tailstop.core.transcript import Call, Message, Note, Row, Text, flag_name
from tailstop.core.values import parsed
from tailstop_collector.normalize.conversation import Content, Spoken, as_text, content_of, prompt_of
from tailstop_collector.otlp.spans import Attributes
from tailstop_collector.store import Store
from tailstop_collector.transcript.agents import tree_of
from tailstop_collector.transcript.outline import Outline, OutlineCall, OutlineStep

PREVIEW_CHARS = 600
SUBJECT_CHARS = 240
LEAD_CHARS = 40  # before a match
MAX_CALLS = 12  # of a row that is not open
MAX_NOTES = 8
MIN_SHARED_CHARS = 200  # two prompts that begin alike for less are different questions
MAIN_ARGUMENTS = (
    *("command", "cmd", "query", "sql", "pattern", "file_path", "path", "url", "code", "description", "prompt"),
    *("input", "text"),
)

Fold = Sequence[OutlineStep]  # one step, or several that only repeat


class RowReader:
    """For one request. `find` is in lower case, and a text that holds it is cut around it."""

    def __init__(self, store: Store, outline: Outline, run: RunSummary, find: str = "") -> None:
        self._store, self._outline, self._run, self._find = store, outline, run, find
        self._places = tree_of(outline).places
        self._stored: dict[int, bytes] = {}
        self._contents: dict[int, Content] = {}

    def rows(self, folds: Sequence[Fold], whole_step: int = 0) -> list[Row]:
        shown = [_shown(fold) for fold in folds]
        self.load(step for steps in shown for step in steps)
        return [self._row(fold, steps, fold[0].number == whole_step) for fold, steps in zip(folds, shown, strict=True)]

    def load(self, steps: Iterable[OutlineStep]) -> None:
        """Fetches at once all that these steps' rows read."""
        seqs = sorted({seq for step in steps for seq in self._seqs(step)} - self._stored.keys())
        self._stored |= self._store.attributes_of(self._outline.run_id, seqs)

    def may_hold(self, step: OutlineStep, word: bytes) -> bool:
        """Whether the word is anywhere in the JSON that a loaded step's row is made of."""
        return any(word in self._stored.get(seq, b"").lower() for seq in self._seqs(step))

    def holds(self, step: OutlineStep) -> bool:
        row = self._row([step], [step], whole=True)
        texts = [row.model, row.error, row.reply.text, *(one.content.text for one in row.messages)]
        texts += [
            text for call in row.calls for text in (call.tool, call.subject, call.arguments.text, call.result.text)
        ]
        return any(self._find in text.lower() for text in texts)

    def _seqs(self, step: OutlineStep) -> list[int]:
        outline = self._outline
        nodes = [step.node, *(call.node for call in step.calls)]
        nodes += [outline.steps[number - 1].node for number in (step.before, step.after) if number]
        seqs = [seq for node in nodes for seq in outline.seqs_of(node)]
        if prompt := outline.prompts.get(step.number - 1):
            seqs.append(outline.seq_of(prompt))
        return seqs

    def _attributes(self, seq: int) -> Attributes:
        attributes: Attributes = msgspec.json.decode(self._stored.get(seq) or b"{}")
        return attributes

    def _content(self, number: int) -> Content:
        if number not in self._contents:
            seqs = self._outline.seqs_of(self._outline.steps[number - 1].node) if number else []
            self._contents[number] = content_of("step", map(self._attributes, seqs))
        return self._contents[number]

    def _row(self, fold: Fold, shown: Fold, whole: bool) -> Row:
        step, outline, run = fold[0], self._outline, self._run
        content = self._content(step.number)
        events = [one.event for one in fold if isinstance(one.event, Step)]
        calls = [call for one in shown for call in self._calls(one, whole)]
        kept = calls if whole else self._telling(calls)
        times = sorted((call.event.start_ns, call.event.end_ns) for call in step.calls if call.node)
        return Row(
            step=step.number,
            last_step=fold[-1].number,
            steps=len(fold),
            turn=step.turn,
            span_id=step.node.record.span_id if step.node else "",
            agent=self._places[step.lane],
            model=events[0].model if events else "",
            start_seconds=outline.seconds(step.event.start_ns),
            seconds=sum(event.end_ns - event.start_ns for event in events) / NS_PER_SECOND,
            context_tokens=max((event.context_tokens for event in events), default=0),
            output_tokens=sum(one.node.record.output_tokens for one in fold if one.node),
            cost_usd=sum(one.cost_nanos for one in fold) / NANOS_PER_USD,
            cost_estimated=any(one.estimated for one in fold),
            error=self._cut(content.error or "failed", whole).text if events and events[0].failed else "",
            messages=[Message(role, self._cut(text, whole)) for role, text in self._new_messages(step)],
            reply=self._cut(content.reply, whole),
            calls=kept,
            more_calls=len(calls) - len(kept),
            parallel=len(fold) == 1 and any(later[0] < one[1] for one, later in pairwise(times)),
            looping=len(fold) > 1 or (step.repeats and run.loop_began <= step.number <= run.loop_ended),
            notes=self._notes(fold, whole),
        )

    def _telling(self, calls: list[Call]) -> list[Call]:
        """A few of many calls, in their order. Matches and failures are the last to go."""

        def rank(place: int) -> tuple[bool, bool]:
            call = calls[place]
            found = bool(self._find) and self._find in f"{call.tool} {call.arguments.text} {call.result.text}".lower()
            return not found, not call.failed

        return [calls[place] for place in sorted(sorted(range(len(calls)), key=rank)[:MAX_CALLS])]

    def _new_messages(self, step: OutlineStep) -> list[Spoken]:
        content, earlier = self._content(step.number), self._content(step.before)
        known = [one for one in earlier.messages if one[0] == "system" or not content.follows_reply]
        new = [(role, _added(role, text, known)) for role, text in content.messages if (role, text) not in known]
        if step.turn > (self._outline.steps[step.before - 1].turn if step.before else 0):
            prompt = self._outline.prompts.get(step.number - 1)
            typed = prompt_of(self._attributes(self._outline.seq_of(prompt))) if prompt else ""
            if typed and not any(typed in text for _, text in new):
                new.append(("user", typed))
        if not (step.before and (earlier.asked or self._outline.steps[step.before - 1].calls)):
            new[:0] = [("tool", result) for result in content.results if result]  # no call has them
        return new

    def _calls(self, step: OutlineStep, whole: bool) -> list[Call]:
        asked = self._content(step.number).asked
        results = self._content(step.after).results[-len(asked) :] if asked else []
        results = results if len(results) == len(asked) else [""] * len(asked)
        waiting = [(tool, arguments, result) for (tool, arguments), result in zip(asked, results, strict=True)]
        calls = []
        for made in step.calls:
            own = content_of("tool", map(self._attributes, self._outline.seqs_of(made.node)))
            alike = [one for one in waiting if same_tool(one[0], made.event.tool)]
            told = next((one for one in alike if _same_json(one[1], own.arguments)), alike[0] if alike else None)
            if told:
                waiting.remove(told)
                own.result = own.result or told[2]
                if told[1] and (len(alike) == 1 or not own.arguments):  # a library may wrap what the model wrote
                    own.arguments = told[1]
            result = own.result or (own.error if made.failed else "")
            calls.append(call := self._timed(self._call(made.event.tool, own.arguments, result, whole), made))
            if call.result_chars is None and own.result:
                call.result_chars = len(own.result)
        return calls + [self._call(*one, whole) for one in waiting]  # asked for, with no sign that they ran

    def _call(self, tool: str, arguments: str, result: str, whole: bool) -> Call:
        return Call(
            tool=tool,
            subject=_subject(arguments),
            arguments=self._cut(arguments, whole),
            result=self._cut(result, whole),
        )

    def _timed(self, call: Call, made: OutlineCall) -> Call:
        event = made.event
        call.result_chars, call.failed, call.repeats_step = event.result_chars, made.failed, made.repeats_step
        call.cost_usd, call.start_seconds = event.cost_nanos / NANOS_PER_USD, self._outline.seconds(event.start_ns)
        if made.node:
            call.span_id, call.seconds = made.node.record.span_id, (event.end_ns - event.start_ns) / NS_PER_SECOND
        return call

    def _notes(self, fold: Fold, whole: bool) -> list[Note]:
        outline, run = self._outline, self._run
        first, last = fold[0].number, fold[-1].number
        notes = []
        for step in fold:
            for number in (0, 1) if step.number == 1 else (step.number,):
                notes += [("move", move) for move in map(_move, outline.marks.get(number, ())) if move]
                notes += [("guard", action) for action in outline.actions.get(number, ())]
            nodes = [step.node, *(call.node for call in step.calls)]
            notes += [("guard", action) for node in nodes if node for action in node.record.actions]
        notes = [note for note in notes if whole or not note[1].startswith("limit:")]  # it may be on every step
        told = msgspec.convert([{"kind": kind, "text": text} for kind, text in dict.fromkeys(notes)], list[Note])
        del told[MAX_NOTES:]
        for flag in run.flags:
            if first <= max(flag.step, 1) <= last:
                told.append(Note("rule", f"{flag.rule} {flag_name(run, flag)} at step {flag.step:,}"))
        if (kill := run.kill) and first <= min(max(kill.step, 1), len(outline.steps)) <= last:
            done = "killed the run" if kill.enforced else "requested a kill"
            told.append(Note("kill", f"{kill.rule} {done} at step {kill.step:,}"))
        return told

    def _cut(self, text: str, whole: bool) -> Text:
        if whole:
            return Text(text, len(text))
        start = max(0, text.lower().find(self._find) - LEAD_CHARS) if self._find else 0
        return Text("…" * bool(start) + text[start : start + PREVIEW_CHARS], len(text))


def _shown(fold: Fold) -> list[OutlineStep]:
    """The first step of each kind in a fold."""
    kinds: dict[object, OutlineStep] = {}
    for step in fold:
        kinds.setdefault(step.deeds, step)
        if len(kinds) == MAX_CALLS:
            break
    return list(kinds.values())


def _added(role: str, text: str, known: list[Spoken]) -> str:
    """A prompt that carries the history as one text is new only from the line at which it differs."""
    earlier = next((said for who, said in reversed(known) if who == role), "")
    shared = len(os.path.commonprefix([earlier, text]))  # noqa: RUF071 - these are texts, not paths
    if shared < MIN_SHARED_CHARS:
        return text
    start = shared if shared == len(earlier) else text.rfind("\n", 0, shared) + 1
    return "… " + text[start:].lstrip("\n") if start else text


def _subject(arguments: str) -> str:
    """The argument that says most, followed by the other short ones."""
    given = parsed(arguments) if arguments.startswith("{") else None
    if not isinstance(given, dict):
        return " ".join(arguments[: 4 * SUBJECT_CHARS].split())[:SUBJECT_CHARS]
    main = next((name for name in MAIN_ARGUMENTS if given.get(name) and isinstance(given[name], str | list)), None)
    value = given.pop(main) if main else ""
    parts = [" ".join(map(as_text, value)) if isinstance(value, list) else value]
    others = [f"{name}={as_text(value)}" for name, value in given.items()]
    parts += [one for one in others if not main or (len(one) < 60 and not one.startswith("description="))]
    return as_text(" ".join(" ".join(parts)[: 4 * SUBJECT_CHARS].split())[:SUBJECT_CHARS])


def _same_json(one: str, other: str) -> bool:
    return one == other or (parsed(one) or one) == (parsed(other) or other)


def _move(mark: Mark) -> str:
    words = {"handoff": f"hands over to {mark.name or 'another agent'}", "state": f"enters {mark.name}"}
    return words.get(mark.kind, "")
