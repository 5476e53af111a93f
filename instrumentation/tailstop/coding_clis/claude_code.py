"""Claude Code: its telemetry, its headers, its session logs and its hook.

A log has one line for each block of a reply, and each repeats the reply's id and its usage so far. A subagent has a
file of its own, or in early versions lines among its parent's. A fork copies its parent's lines, with their `uuid`.
"""

import re
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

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
from tailstop.core.values import count_of, name_of

_PREFIX = "claude_code."
_ROLES: dict[str, Role] = {
    "api_request": "step",
    "api_error": "step",
    "llm_request": "step",
    "tool_result": "tool",
    "tool": "tool",
    "user_prompt": "other",
}


def _restate(name: str, attributes: Attributes) -> Attributes:
    found: Attributes = {}
    if name.endswith(".api_error") or name_of(attributes.get("success")) == "false":
        found["error.type"] = name_of(attributes.get("status_code")) or "error"
    match attributes.get("otel.events"):
        case [*_, {"name": "tool.output", "attributes": dict(output)}]:
            found["gen_ai.tool.call.result"] = output.get("output", output.get("content"))
    return found


_TELEMETRY = Telemetry(
    name="claude-code",
    speaks=lambda name, attributes: name.startswith(_PREFIX),
    name_prefix=_PREFIX,
    role=lambda name, attributes: _ROLES.get(name.removeprefix(_PREFIX)),
    restate=_restate,
    keys={
        "session": ("session.id",),
        "agent": ("agent.name",),
        "subagent": ("agent_id",),
        "turn": ("prompt.id",),
        "model": ("model",),
        "speed": ("speed",),
        "response_id": ("request_id",),
        "fresh_input": ("input_tokens",),
        "output": ("output_tokens",),
        "cache_read": ("cache_read_tokens",),
        "cache_write": ("cache_creation_tokens",),
        "cache_write_1h": ("cache_creation_1h_tokens",),
        "cost_usd": ("cost_usd",),
        "tool": ("tool_name",),
        "call_id": ("tool_use_id",),
        "arguments": ("tool_input", "tool_parameters"),
        "result": ("error",),
        "result_size": ("tool_result_size_bytes",),
    },
)


def _subagent_in(headers: Mapping[str, str], session: str) -> tuple[str, int] | None:
    if agent := headers.get("x-claude-code-agent-id"):
        return agent, 2 if "x-claude-code-parent-agent-id" in headers else 1
    return None


# How user messages start that no person typed.
_NOT_PROMPTS = ("<local-command-", "<task-notification>", "[Request interrupted")
_NO_MODEL = "<synthetic>"  # of a reply that the CLI made up, such as an error's text


@lru_cache(64)
def _speaker(session: str, folder: str, agent: str, worker: str) -> Speaker:
    named = (agent or "subagent") if worker else ""
    project, depth = project_of(folder), 1 if worker else 0
    return Speaker(session=session, task="claude-code", project=project, agent=named, worker=worker, depth=depth)


class _Reader(LogReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._threads: dict[str, Thread] = {}  # by worker
        self._workers: dict[str, str] = {}  # by line, for subagents that have no id
        self._blocks: set[str] = set()  # the lines of replies, which a compaction may write again
        self._folder = ""  # where the session began, since `cwd` follows the shell

    def take(self, line: Line) -> None:
        worker = self._worker_of(line) if line.get("isSidechain") else ""
        if (kind := line.get("type")) not in ("user", "assistant"):
            return
        thread = self._threads.get(worker) or self._threads.setdefault(worker, Thread(self.calls))
        self._folder = self._folder or name_of(line.get("cwd"))
        if kind == "user":
            self._take_user(line, thread)
        elif line["message"].get("model") != _NO_MODEL and line.get("uuid") not in self._blocks:
            self._take_block(line, thread, worker)

    def finish(self) -> None:
        for thread in self._threads.values():
            _end_reply(thread)

    def _worker_of(self, line: Line) -> str:
        if agent_id := name_of(line.get("agentId")):
            return agent_id
        own_id = name_of(line.get("uuid"))
        self._workers[own_id] = self._workers.get(name_of(line.get("parentUuid")), own_id or "subagent")
        return self._workers[own_id]

    def _take_user(self, line: Line, thread: Thread) -> None:
        content, at_ns = line["message"]["content"], time_of(line["timestamp"])
        results = [block for block in _blocks(content) if block.get("type") == "tool_result"]
        for block in results:
            result = result_of(block.get("content", ""))
            thread.answer(block["tool_use_id"], result, at_ns, failed=bool(block.get("is_error")))
        if results or line.get("isMeta") or line.get("isCompactSummary"):
            return
        if not (text := text_of(content)).startswith(_NOT_PROMPTS):
            thread.prompt(text, at_ns)

    def _take_block(self, line: Line, thread: Thread, worker: str) -> None:
        message, at_ns, own_id = line["message"], time_of(line["timestamp"]), name_of(line.get("uuid"))
        usage, blocks, response_id = message["usage"], _blocks(message["content"]), name_of(message.get("id"))
        output_tokens = count_of(usage.get("output_tokens"))
        reply = thread.reply
        if not (reply and response_id and reply.response_id == response_id):
            _end_reply(thread)
            session = name_of(line.get("requestSessionId") or line.get("sessionId")) or self.path.stem
            speaker = _speaker(session, self._folder, name_of(line.get("attributionAgent")), worker)
            reply = thread.begin_reply(f"{own_id} {response_id}", speaker, at_ns)
            reply.response_id, reply.model = response_id, name_of(message.get("model"))
        if output_tokens >= _output_tokens(reply):
            reply.usage = usage
        reply.end_ns, reply.text = max(reply.end_ns, at_ns), reply.text + text_of(blocks)
        for block in blocks:
            if block.get("type") == "tool_use":
                call_id, tool = name_of(block["id"]), name_of(block["name"])
                key = f"{own_id} {call_id}"
                thread.ask(reply, key=key, call_id=call_id, tool=tool, arguments=block.get("input"), at_ns=at_ns)
        if own_id:
            self._blocks.add(own_id)


def _blocks(content: str | list[Line]) -> list[Line]:
    return [{"text": content}] if isinstance(content, str) else content


def _output_tokens(reply: Reply) -> int:
    return count_of(reply.usage.get("output_tokens")) if reply.usage else 0


def _end_reply(thread: Thread) -> None:
    """A reply that was read while it was being written has another key than the whole one, which then replaces it."""
    if reply := thread.reply:
        reply.key += f" {_output_tokens(reply)} {reply.tools_asked}"
    thread.end_reply()


def _wrote(line: Line) -> bool:
    return "type" in line and "payload" not in line and ("sessionId" in line or "leafUuid" in line)


_REMINDER = re.compile(r"<system-reminder>.*?(?:</system-reminder>|\Z)", re.DOTALL)


def _is_prompt(text: str) -> bool:
    text = _REMINDER.sub("", text).strip()
    return bool(text) and not text.startswith("<task-notification>")


def _sent(headers: Mapping[str, str]) -> bool:
    """The Claude Agent SDK runs the same program, with nobody at it."""
    agent = headers.get("user-agent", "")
    return agent.startswith("claude-cli/") and "sdk-ts" not in agent and "sdk-py" not in agent


def _outcome(line: Line) -> tuple[Any, bool]:
    if "error" in line:
        return line["error"], not line.get("is_interrupt")
    match line.get("tool_response"):
        case {"stdout": str(out), "stderr": str(err)}:
            return out + err, False
        case {"structuredPatch": _}:  # the model gets only a receipt
            return "The file has been updated successfully.", False
        case other:
            return other, False


def _stop(event: str, message: str) -> Line:
    """Ending the turn does not by itself keep the tool from running."""
    return stop_turn(event, message) | (deny_tool(event, message) if event == "PreToolUse" else {})


def _telemetry_settings(to: Connection) -> Settings:
    """The variables are those for logs alone, so that metrics and traces go where they went before."""
    variables = {
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_EXPORTER_OTLP_LOGS_PROTOCOL": "http/protobuf",
        "OTEL_EXPORTER_OTLP_LOGS_ENDPOINT": f"{to.url}/v1/logs",
        "OTEL_LOGS_EXPORT_INTERVAL": "1000",  # milliseconds, by which a budget lags
    }
    if to.token:
        variables["OTEL_EXPORTER_OTLP_LOGS_HEADERS"] = f"Authorization=Bearer {to.token}"
    if to.subscription:  # its telemetry does not say so
        variables["OTEL_RESOURCE_ATTRIBUTES"] = ",".join(map("=".join, SUBSCRIPTION.items()))
    return {("env", name): value for name, value in variables.items()}


_HOOKS = Hooks(
    file="settings.json",
    events={
        "UserPromptSubmit": "prompt",
        "PreToolUse": "before",
        "PostToolUse": "after",
        "PostToolUseFailure": "after",
    },
    timeout=5,
    outcome=_outcome,
    stop=_stop,
)

CLI = CodingCli(
    name="claude",
    title="Claude Code",
    telemetry=(_TELEMETRY,),
    session_headers=("x-claude-code-session-id",),
    subagent_in=_subagent_in,
    settings_folder=".claude",
    folder_variable="CLAUDE_CONFIG_DIR",
    logs_folder="projects",
    logs_pattern="*/*.jsonl",
    wrote=_wrote,
    reader=_Reader,
    task="claude-code",
    sent=_sent,
    on_subscription=lambda headers: "oauth-" in headers.get("anthropic-beta", ""),
    is_prompt=_is_prompt,
    hooks=_HOOKS,
    telemetry_file="settings.json",
    telemetry_settings=_telemetry_settings,
)
