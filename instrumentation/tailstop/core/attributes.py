"""The span attributes that Tailstop adds to the GenAI conventions: guards write them, the collector reads them."""

RUN_ID = "tailstop.run.id"
PARENT_RUN_ID = "tailstop.run.parent_id"
TASK = "tailstop.task"
OUTCOME = "tailstop.run.outcome"
ESCALATED = "tailstop.run.escalated"  # the reason
LABEL = "tailstop.label."  # followed by the label's name
# The label of a run whose dollars are notional, since a subscription covers them, and the same as an attribute.
SUBSCRIPTION_LABEL = {"billing": "subscription"}
SUBSCRIPTION = {LABEL + name: value for name, value in SUBSCRIPTION_LABEL.items()}
GUARD = "tailstop.guard"  # sdk, gateway or mcp; on every span that a guard writes
BOUNDARY = "tailstop.run.boundary"  # "start" on a span of no length, "end" on the run's own span
COPY = "tailstop.copy"  # on a copy for the application's own backend; the collector has the original
UNNAMED = "tailstop.run.unnamed"  # the run was inferred from a transcript or a session, so silence finishes it

WORKER = "tailstop.worker"
DEPTH = "tailstop.depth"
STATE = "tailstop.state"
REPEAT = "tailstop.repeat"  # in baggage: the key of a deliberate repeat
MARK = "tailstop.mark"  # a Mark's kind
MARK_NAME = "tailstop.mark.name"
MARK_VALUE = "tailstop.mark.value"

COST_NANOS = "tailstop.cost.nanos"
ESTIMATED = "tailstop.cost.estimated"
COST_PARTS = "tailstop.cost.parts"  # nanodollars of fresh input, cache reads, cache writes, output and fees
COST_BASIS = "tailstop.cost.basis"  # a `Basis` as JSON
CONTEXT_TOKENS = "tailstop.context_tokens"
CACHE_READ_RATE = "tailstop.cost.cache_read_rate"  # nanodollars for a token
PROMPT = "tailstop.prompt"  # a `Prompt` as JSON; only on a step whose usage was reported
RESULT_CHARS = "tailstop.result.chars"
BLANK = "tailstop.reply.blank"
TOOLS_ASKED = "tailstop.reply.tool_calls"
NEW_TURN = "tailstop.turn.begins"  # the step is the first to answer a person's message
COMPACTION = "tailstop.compaction"
ACTIONS = "tailstop.actions"  # what the guard did to this call, as short sentences: "nudge: …", "route: …"

USER_MESSAGE = "tailstop.fingerprint.user_message"
REPLY = "tailstop.fingerprint.reply"
ARGUMENTS = "tailstop.fingerprint.arguments"
RESULT = "tailstop.fingerprint.result"
