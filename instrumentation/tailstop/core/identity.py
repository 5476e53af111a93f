"""Which run a call belongs to, and what its task and labels are. The SDK, the proxies and the collector all ask here.

The first of these that a call has decides its run:

1. a run id: of an enclosing `run()`, or in the path, a header, baggage or an attribute;
2. a framework's invocation, which the SDK opens as a run;
3. a unit of work: the application's own enclosing span, or a trace id that an earlier call had;
4. a session;
5. the transcript that it continues.

Only the SDK sees open spans, so only it uses `unit_of_work`. A guard keeps a note in the ledger of each trace, session
and transcript that it has seen, and hands the best match to `choose_run`. The collector keeps its own record of them.

A task and labels are read from attributes by `Naming`, whether those are a resource's, a span's, baggage or a
framework's metadata.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from msgspec import Struct
from xxhash import xxh3_128_hexdigest

from tailstop.core.attributes import LABEL, RUN_ID, TASK
from tailstop.core.events import NS_PER_SECOND
from tailstop.core.redact import REDACTED, is_secret_name, scrub_text
from tailstop.core.values import Attributes, first_name, name_of

SILENCE_SECONDS = 600  # ends a run that nothing opened by name
SILENCE_NS = SILENCE_SECONDS * NS_PER_SECOND
MAX_WORK_NS = 3600 * NS_PER_SECOND  # a span or trace that is older is taken for the life of a process
MAX_LABELS = 32
RESERVED_LABELS = "tailstop."  # the prefix of the labels that Tailstop itself gives
OWNER_LABEL = "tailstop.owner"  # the name of the personal token that started the run

SESSION_KEYS = ("gen_ai.conversation.id", "session.id", "gen_ai.session.id")
DEFAULT_LABELS = {
    "environment": ("deployment.environment.name", "deployment.environment", "langfuse.environment"),
    "release": ("service.version", "langfuse.release"),
    "team": ("team",),
    "user": ("user.id",),
}
# How tracing libraries mark the span that they open around one model call.
_CALL_MARKS = {
    "gen_ai.operation.name": ("chat", "text_completion", "generate_content", "embeddings"),
    "openinference.span.kind": ("LLM", "EMBEDDING"),
    "langfuse.observation.type": ("generation", "embedding"),
    "langsmith.span.kind": ("llm", "embedding"),
    "mlflow.spanType": ("LLM", "CHAT_MODEL", "EMBEDDING"),
    "llm.request.type": ("chat", "completion", "embedding"),
}


class Naming:
    """Reads a task and labels from attributes, by the settings `task_attribute` and `label_attributes`."""

    def __init__(self, task_attribute: str | None, label_attributes: Mapping[str, str]) -> None:
        # Each key with its rank, lowest first. The service's name has rank 0.
        self.task_keys = [(task_attribute, 1), (TASK, 2)] if task_attribute else [(TASK, 2)]
        # Each attribute with the label that it gives. Of two for one label, the later wins.
        defaults = {name: keys for name, keys in DEFAULT_LABELS.items() if name not in label_attributes}
        self._label_keys = [(key, name) for name, keys in defaults.items() for key in reversed(keys)]
        self._label_keys += [(key, name) for name, key in label_attributes.items()]
        self.keys = frozenset(key for key, _ in (*self.task_keys, *self._label_keys))

    def task(self, attributes: Attributes, task: str = "", rank: int = 0) -> tuple[str, int]:
        """The task and its rank: the one given, unless these attributes name one of that rank or higher."""
        for key, key_rank in self.task_keys:
            if key_rank >= rank and key in attributes and (named := name_of(attributes[key])):
                task, rank = named, key_rank
        return task, rank

    def labels(self, attributes: Attributes, own_keys: Iterable[str] | None = None) -> dict[str, str]:
        """`own_keys` are the attributes that start with `tailstop.label.`, for a caller that has already found them."""
        if own_keys is None:
            own_keys = [key for key in attributes if key.startswith(LABEL)]
        labels: dict[str, str] = {}
        for key, name in self._label_keys + [(key, key.removeprefix(LABEL)) for key in own_keys]:
            if key in attributes and len(labels) < MAX_LABELS and (value := name_of(attributes[key])):
                labels[name_of(name)] = REDACTED if is_secret_name(key) else value
        return labels

    def describe(self, sources: Iterable[Attributes]) -> tuple[str, dict[str, str]]:
        """The task, or else "", and the labels, without credentials. Where sources disagree, the later wins."""
        task, rank = "", 0
        labels: dict[str, str] = {}
        for attributes in filter(None, sources):
            task, rank = self.task(attributes, task, rank)
            labels |= self.labels(attributes)
        kept = {name: scrub_text(value) for name, value in labels.items() if not name.startswith(RESERVED_LABELS)}
        return task and scrub_text(task), kept


def run_and_session(sources: Iterable[Attributes]) -> tuple[str, str]:
    """The ids that attributes give, or else "". Where sources disagree, the later wins."""
    run_id = session = ""
    for attributes in filter(None, sources):
        run_id = name_of(attributes.get(RUN_ID)) or run_id
        session = first_name(attributes, SESSION_KEYS) or session
    return run_id, session


def add_labels(known: dict[str, str], more: Mapping[str, str]) -> dict[str, str]:
    """A label that a run has keeps its value. Gives `known` itself if there is nothing to add."""
    new = [(name, value) for name, value in more.items() if name not in known]
    return known | dict(new[: max(MAX_LABELS - len(known), 0)]) if new else known


def owner_in(labels: Mapping[str, str]) -> str:
    """Empty for a run that no personal token started."""
    return labels.get(OWNER_LABEL, "")


class OpenSpan(Struct):
    """One of the application's spans around a call."""

    span_id: str
    kind: str  # SERVER, CONSUMER, CLIENT, PRODUCER or INTERNAL
    start_ns: int
    attributes: Mapping[str, Any]
    serves: bool = False  # it was already open when the server accepted this call's request


def unit_of_work(spans: Sequence[OpenSpan], now_ns: int) -> int | None:
    """The index of the span that stands for the job, among those around a call, outermost first.

    It is the outermost that is neither a process's whole life nor a client library's span for this one call. If such
    a span holds one that handles a request or a message, it is only the loop that takes them, and that one is the job.
    """
    own = [index for index in range(first_of_job(spans, now_ns), len(spans)) if not _is_one_call(spans[index])]
    handlers = [index for index in own if spans[index].kind in ("SERVER", "CONSUMER")]
    return next(iter(handlers or own), None)


def first_of_job(spans: Sequence[OpenSpan], now_ns: int) -> int:
    """How many of the outermost spans stand for the life of a server or a process, and not for a job."""
    lasting = (index + 1 for index, span in enumerate(spans) if span.serves or now_ns - span.start_ns > MAX_WORK_NS)
    return max(lasting, default=0)


def own_trace_id(run_id: str) -> str:
    """The trace of a guarded run that is in none of the application's."""
    return xxh3_128_hexdigest(run_id.encode(errors="replace"))


def work_run_id(trace_id: str, spans: Sequence[OpenSpan], work: int) -> str:
    """The trace's id, unless the trace holds other jobs too."""
    return xxh3_128_hexdigest((trace_id + spans[work].span_id).encode()) if work else trace_id


def session_run_id(session: str, start_ns: int, *, first: bool) -> str:
    """A session's first run takes its id. One that begins after a silence adds its Unix time."""
    return session if first else f"{session}-{start_ns // NS_PER_SECOND}"


class EarlierRun(Struct):
    """The run of an earlier call that had this call's trace, its session or its transcript, the first that matches."""

    id: str
    session: str | None
    idle_seconds: float
    killed: bool


def choose_run(
    *, trace_id: str, session: str | None, earlier: EarlierRun | None, new_id: str, now_ns: int
) -> tuple[str, str | None]:
    """The run's id and session, for a call with no run id. `trace_id` is empty unless the trace may be a job's."""
    if earlier is None:
        if session:
            return session_run_id(session, now_ns, first=True), session
        return (trace_id, None) if trace_id else (new_id, new_id)
    session = session or earlier.session
    if earlier.killed or earlier.idle_seconds < SILENCE_SECONDS or earlier.id == trace_id:
        return earlier.id, session
    session = session or earlier.id
    # The time is rounded down, so that calls which arrive together at several guards choose one id.
    return session_run_id(session, now_ns - now_ns % SILENCE_NS, first=False), session


def _is_one_call(span: OpenSpan) -> bool:
    marked = (name_of(span.attributes.get(key)) in kinds for key, kinds in _CALL_MARKS.items())
    return span.kind == "CLIENT" or any(marked)
