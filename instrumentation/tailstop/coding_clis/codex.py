"""Codex: its telemetry, its headers, its session logs and its hook.

In telemetry a subagent has a conversation id of its own, and only the result of `spawn_agent` ties it to its parent.
Its spans repeat the counts of its log events, so only those are read.

A log has a `token_usage_record` for each call. Earlier versions have only `token_count`, which is written again without
a call, and which stands before the reply's items in some versions and after the tools' results in others. A fork may
copy its parent's lines, from the parent's `session_meta` on.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import structs

from tailstop.coding_clis.session_log import (
    Line,
    LogReader,
    Reply,
    Speaker,
    Thread,
    project_of,
    result_of,
    text_of,
    time_of,
)
from tailstop.coding_clis.types import (
    SPAWNED,
    Attributes,
    CodingCli,
    Connection,
    Hooks,
    Role,
    Settings,
    Telemetry,
    deny_tool,
    stop_turn,
)
from tailstop.core.attributes import SUBSCRIPTION
from tailstop.core.values import count_of, name_of, parsed

_PREFIX = "codex."
_CALLS = ("codex.api_request", "codex.sse_event", "codex.websocket_request", "codex.websocket_event")

# A command that ran is a success to the CLI, whatever its exit code. That stands in the lines before the output.
_EXIT_CODE = re.compile(r"(?:(?!Output:)[^\n]*\n){0,4}(?:Process exited with code|Exit code:) (-?\d+)\n")


def _command_failed(result: Any) -> bool:
    if not isinstance(result, str):
        return False
    if result.startswith('{"output"') and isinstance(whole := parsed(result), dict):  # earlier versions
        return isinstance(about := whole.get("metadata"), dict) and bool(about.get("exit_code"))
    found = _EXIT_CODE.match(result)
    return bool(found and found[1] != "0")


def _failed(attributes: Attributes) -> bool:
    status = count_of(attributes.get("http.response.status_code"))
    refused = name_of(attributes.get("success")) == "false"
    return refused or status >= 400 or bool(attributes.get("error.message"))


def _role(name: str, attributes: Attributes) -> Role | None:
    if name in _CALLS:
        # A stream that fails is logged more than once, and last as its completion.
        attempt = name.endswith("_request") or attributes.get("event.kind") == "response.completed"
        return "step" if "input_token_count" in attributes or (attempt and _failed(attributes)) else None
    if name == "codex.tool_result":
        return "tool"
    return "other" if name == "codex.user_prompt" or "event.name" not in attributes else None


def _restate(name: str, attributes: Attributes) -> Attributes:
    failed = _failed(attributes) or _command_failed(attributes.get("output"))
    found: Attributes = {"error.type": "error"} if failed else {}
    if attributes.get("tool_name") == "spawn_agent" and isinstance(result := parsed(attributes.get("output")), dict):
        found[SPAWNED] = name_of(result.get("agent_id"))
    if name_of(attributes.get("auth_mode")).lower() == "chatgpt":
        found |= SUBSCRIPTION
    return found


_TELEMETRY = Telemetry(
    name="codex",
    speaks=lambda name, attributes: name.startswith(_PREFIX) or any(key.startswith(_PREFIX) for key in attributes),
    name_prefix=_PREFIX,
    role=_role,
    restate=_restate,
    keys={
        "session": ("conversation.id",),
        "spawned": (SPAWNED,),
        "model": ("model", "slug"),
        "service_tier": ("service_tier",),
        "input": ("input_token_count",),  # `tool_token_count` holds the total
        "output": ("output_token_count",),
        "cache_read": ("cached_token_count",),
        "cache_write": ("cache_write_token_count",),
        "tool": ("tool_name",),
        "call_id": ("call_id",),
        "arguments": ("arguments",),
        "result": ("output",),
    },
)


def _subagent_in(headers: Mapping[str, str], session: str) -> tuple[str, int] | None:
    thread = headers.get("thread-id")
    return (thread, 1) if thread and thread != headers.get("session-id", session) else None


_TOOL_CALLS = ("function_call", "custom_tool_call", "local_shell_call")
_TOOL_RESULTS = ("function_call_output", "custom_tool_call_output")


class _Reader(LogReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._thread = Thread(self.calls)
        self._speaker = Speaker(session=path.stem, task="codex")
        self._first_ancestor = ""  # the thread that the first of the copied lines came from, or else this one
        self._own_from = 0  # the ordinal of the first line that is known not to be a copy
        self._model = ""
        self._total_tokens = 0
        self._has_records = False
        self._answered = False  # the model has had input since its latest reply began

    def take(self, line: Line) -> None:
        kind, payload = line.get("type"), line.get("payload")
        if kind == "session_meta":
            self._take_meta(line["payload"])
        elif kind == "turn_context":
            self._model = name_of(line["payload"].get("model")) or self._model
        elif not isinstance(payload, dict) or line.get("ordinal", self._own_from) < self._own_from:
            return
        elif kind == "response_item":
            self._take_item(payload, time_of(line["timestamp"]))
        elif kind == "event_msg":
            self._take_event(payload, line)
        elif kind == "token_usage_record":
            self._take_record(payload, time_of(line["timestamp"]))
        elif kind == "compacted" and (reply := self._thread.reply) and not self._answered:
            reply.compaction = payload.get("compaction_response_id") == reply.response_id

    def finish(self) -> None:
        self._thread.end_reply()

    def _take_meta(self, meta: Line) -> None:
        own_id, is_first, self._first_ancestor = name_of(meta["id"]), not self._first_ancestor, name_of(meta["id"])
        if not is_first:
            return
        self._own_from = count_of(meta.get("subagent_history_start_ordinal"))
        task, project = name_of(meta.get("originator")) or "codex", project_of(name_of(meta.get("cwd")))
        self._speaker = Speaker(session=own_id, task=task, project=project)
        match meta.get("source"):
            case {"subagent": {"thread_spawn": dict(spawn)}}:
                pass
            case _:
                spawn = {}
        if parent := meta.get("parent_thread_id") or spawn.get("parent_thread_id"):
            root = meta["session_id"] if meta.get("session_id") not in (None, own_id) else parent
            agent, depth = name_of(spawn.get("agent_role")) or "subagent", count_of(spawn.get("depth")) or 1
            self._speaker = structs.replace(
                self._speaker, session=name_of(root), agent=agent, worker=own_id, depth=depth
            )

    def _take_item(self, item: Line, at_ns: int) -> None:
        kind = item.get("type")
        if kind in _TOOL_RESULTS:
            result = result_of(item["output"])
            self._thread.answer(item["call_id"], result, at_ns, failed=_command_failed(result))
            self._answered = True
        elif kind in _TOOL_CALLS:
            call_id, tool = name_of(item["call_id"]), name_of(item.get("name", "local_shell"))
            arguments = item.get("arguments", item.get("input", item.get("action")))
            key = f"{self._first_ancestor} {self._total_tokens} {call_id}"
            self._thread.ask(
                self._written(at_ns), key=key, call_id=call_id, tool=tool, arguments=arguments, at_ns=at_ns
            )
        elif kind == "reasoning" or item.get("role") == "assistant":
            self._written(at_ns).text += text_of(item.get("content")) if kind == "message" else ""

    def _take_event(self, event: Line, line: Line) -> None:
        match event:
            case {"type": "user_message", "message": said} | {"item": {"type": "UserMessage", "content": said}}:
                self._thread.end_reply()
                self._thread.prompt(text_of(said), time_of(line["timestamp"]))
            case {"type": "task_started"}:
                self._thread.end_reply()
                self._thread.wait_until(time_of(line["timestamp"]))
            case {"type": "token_count", "info": {"total_token_usage": total, "last_token_usage": usage}}:
                tokens = count_of(total["input_tokens"]) + count_of(total["output_tokens"])
                if tokens != self._total_tokens and usage["input_tokens"] and not self._has_records:
                    key = f"{self._first_ancestor} {tokens} {usage['input_tokens']}"
                    self._billed(key, usage, time_of(line["timestamp"]))
                self._total_tokens = tokens

    def _take_record(self, record: Line, at_ns: int) -> None:
        self._has_records, response_id = True, name_of(record.get("response_id"))
        key = f"{record.get('thread_id')} {record.get('turn_id')} {response_id or at_ns} {record['usage']}"
        reply = self._billed(key, record["usage"], at_ns)
        reply.response_id, reply.model, reply.end_ns = response_id, name_of(record.get("model")) or self._model, at_ns

    def _written(self, at_ns: int) -> Reply:
        """The reply that an item of the model's belongs to."""
        reply = self._thread.reply
        if reply is None or (reply.usage and (self._answered or self._has_records)):
            return self._begin(at_ns)
        if not reply.usage:
            reply.end_ns = max(reply.end_ns, at_ns)
        return reply

    def _billed(self, key: str, usage: Line, at_ns: int) -> Reply:
        reply = self._thread.reply
        if reply is None or reply.usage:
            reply = self._begin(at_ns)
        reply.key, reply.model, reply.usage = key, self._model, _in_openais_shape(usage)
        return reply

    def _begin(self, at_ns: int) -> Reply:
        self._answered = False
        return self._thread.begin_reply("", self._speaker, at_ns)


def _in_openais_shape(usage: Line) -> dict[str, Any]:
    return {
        "input_tokens": usage["input_tokens"],
        "input_tokens_details": {
            "cached_tokens": usage.get("cached_input_tokens", 0),
            "cache_write_tokens": usage.get("cache_write_input_tokens", 0),
        },
        "output_tokens": usage["output_tokens"],
        "output_tokens_details": {"reasoning_tokens": usage.get("reasoning_output_tokens", 0)},
    }


# How user messages start that no person typed.
_NOT_PROMPTS = ("<subagent_notification>", "<environment_context>", "<turn_aborted>")


def _stop(event: str, message: str) -> Line:
    """A hook can refuse a prompt or a tool call, but cannot end a turn. So the model is asked to."""
    for_model = f"{message}\nNo tool will run now. Make no more calls: end your turn and show the user this message."
    if event == "PreToolUse":
        return deny_tool(event, for_model)
    return stop_turn(event, for_model if event == "PostToolUse" else message)


def _telemetry_settings(to: Connection) -> Settings:
    exporter: dict[str, Any] = {"endpoint": f"{to.url}/v1/logs", "protocol": "binary"}
    if to.token:
        exporter["headers"] = {"Authorization": f"Bearer {to.token}"}
    return {("otel", "exporter"): {"otlp-http": exporter}}


_HOOKS = Hooks(
    file="hooks.json",
    events={"UserPromptSubmit": "prompt", "PreToolUse": "before", "PostToolUse": "after"},
    mark="turn_id",
    timeout=5,
    outcome=lambda line: (line.get("tool_response"), _command_failed(line.get("tool_response"))),
    stop=_stop,
)

CLI = CodingCli(
    name="codex",
    title="Codex",
    telemetry=(_TELEMETRY,),
    session_headers=("session-id", "session_id"),
    subagent_in=_subagent_in,
    settings_folder=".codex",
    folder_variable="CODEX_HOME",
    logs_folder="sessions",
    logs_pattern="**/rollout-*.jsonl*",
    wrote=lambda line: line.get("type") in ("session_meta", "turn_context", "response_item") and "payload" in line,
    reader=_Reader,
    task="codex",
    sent=lambda headers: headers.get("originator", "").startswith("codex") and "sdk" not in headers["originator"],
    on_subscription=lambda headers: "chatgpt-account-id" in headers,
    is_prompt=lambda text: bool(text.strip()) and not text.lstrip().startswith(_NOT_PROMPTS),
    hooks=_HOOKS,
    telemetry_file="config.toml",
    telemetry_settings=_telemetry_settings,
    left_to_do=lambda to: "Codex runs a new hook only once you have trusted it: start Codex and type /hooks.",
)
