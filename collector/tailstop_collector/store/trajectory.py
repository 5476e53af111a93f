"""Stored spans as the entries of a trajectory, in SQL."""

from tailstop_collector.runs.dedupe import MAX_HOPS

# At the same instant a span that encloses others comes first.
ORDER = "start_ns, kind IN ('step', 'tool'), end_ns, span_id"
_UNCOUNTED = "kind IN ('step', 'tool') AND NOT counted"

# A guard names the agent on every span. Other libraries name it on an enclosing span, which arrives after the rest.
_LANES = f"""
    inside AS (
        SELECT seq, trace_id, span_id, agent, span_id AS worker, 1::BIGINT AS depth, 0::BIGINT AS hops
        FROM stored WHERE kind = 'agent' AND guard = ''
        UNION ALL
        SELECT child.seq, child.trace_id, child.span_id,
            CASE WHEN child.kind = 'agent' THEN child.agent ELSE above.agent END,
            CASE WHEN child.kind = 'agent' THEN child.span_id ELSE above.worker END,
            CASE WHEN child.kind = 'agent' THEN above.depth + 1 ELSE above.depth END, above.hops + 1
        FROM inside AS above JOIN stored AS child ON child.parent_id = above.span_id AND child.trace_id = above.trace_id
        WHERE child.guard = '' AND above.hops < {MAX_HOPS}
    ),
    lanes AS (
        SELECT seq AS lane_seq, min(agent) AS lane_agent, min(worker) AS lane_worker, max(depth) AS lane_depth
        FROM inside GROUP BY seq
    )"""


def _spent(column: str) -> str:
    return f"CASE WHEN counted THEN {column} ELSE 0 END"


def _fingerprint(column: str) -> str:
    return f"CASE WHEN {column} = 0 THEN '' ELSE lower(hex({column})) END"


def entries(spans: str) -> str:
    """The columns of Entry, and `run_id`, `start_ns` and `end_ns`. `spans` holds each run from its first span on."""
    window = f"OVER (PARTITION BY run_id ORDER BY {ORDER} ROWS BETWEEN UNBOUNDED PRECEDING AND CURRENT ROW)"
    return f"""
        WITH RECURSIVE stored AS ({spans}), {_LANES}
        SELECT run_id, row_number() {window} - 1 AS position,
            CAST(sum(CASE WHEN kind = 'step' AND counted THEN 1 ELSE 0 END) {window} AS BIGINT) AS step,
            span_id, parent_id, CASE WHEN kind = 'mark' THEN mark ELSE kind END AS kind,
            CASE WHEN mark_name = '' THEN name ELSE mark_name END AS name, NOT ({_UNCOUNTED}) AS counted,
            to_timestamp(start_ns / 1e9) AS started_at, (end_ns - start_ns) / 1e9 AS seconds,
            coalesce(lane_agent, agent) AS agent, coalesce(lane_worker, worker) AS worker,
            coalesce(lane_depth, depth) AS depth, model, tool, state, failed,
            {_spent("input_tokens")} AS input_tokens, {_spent("cache_read_tokens")} AS cache_read_tokens,
            {_spent("cache_write_tokens")} AS cache_write_tokens, {_spent("output_tokens")} AS output_tokens,
            context_tokens, {_spent("cost_nanos")} / 1e9 AS cost_usd, estimated AS cost_estimated,
            {_fingerprint("arguments")} AS arguments, {_fingerprint("result")} AS result,
            {_fingerprint("reply")} AS reply, actions, start_ns, end_ns
        FROM stored LEFT JOIN lanes ON lane_seq = seq
    """
