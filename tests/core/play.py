"""Acts out a run, call by call, before the real meter."""

from msgspec import msgpack

from tailstop.config.file import parse
from tailstop.core import fingerprints
from tailstop.core.events import NS_PER_SECOND, Mark, Step, ToolCall
from tailstop.core.facts import Facts
from tailstop.core.meter import Meter


class Play:
    """Each step costs a cent, and each event takes a second. The facts are saved and loaded as the ledger does it."""

    def __init__(self, config="", baselines=None, task="job", labels=None):
        self.meter = Meter(parse(config).with_built_ins(), baselines)
        self.task, self.labels = task, labels or {}
        self.facts = Facts()
        self.verdicts = []
        self.now_ns = 1_800_000_000 * NS_PER_SECOND

    @property
    def kill(self):
        return next((verdict for verdict in self.verdicts if verdict.action == "kill"), None)

    @property
    def nudges(self):
        return [verdict for verdict in self.verdicts if verdict.action == "nudge"]

    def wait(self, seconds):
        self.now_ns += seconds * NS_PER_SECOND

    def step(self, reply=None, *, user=None, asks=0, context=1000, cents=1, **more):
        said = {"user_message": fingerprints.of_text(user), "reply": fingerprints.of_text(reply)}
        used = {"tokens": context + 10, "context_tokens": context, "cost_nanos": cents * 10_000_000}
        self._see(Step, blank=reply == "" and not asks, tools_asked=asks, **said, **used, **more)

    def tool(self, tool, arguments, result, *, failed=False, **more):
        result = fingerprints.of_result(result, failed, arguments)
        arguments = fingerprints.of_arguments(arguments)
        self._see(ToolCall, tool=tool, arguments=arguments, result=result, failed=failed, **more)

    def call(self, tool, arguments, result, *, failed=False, seconds=1, user=None, **who):
        self.step(user=user, asks=1, context=1000 + 100 * self.facts.steps, **who)
        self.tool(tool, arguments, result, failed=failed, seconds=seconds, **who)

    def mark(self, kind, **more):
        self._see(Mark, kind=kind, seconds=0, **more)

    def progress(self, value):
        self.mark("progress", value=fingerprints.of_arguments(value))

    def _see(self, shape, seconds=1, **fields):
        event = shape(self.now_ns, self.now_ns + seconds * NS_PER_SECOND, **fields)
        self.now_ns = event.end_ns
        self.verdicts += self.meter.see(self.facts, event, self.task, self.labels)
        self.facts = msgpack.decode(msgpack.encode(self.facts), type=Facts)
