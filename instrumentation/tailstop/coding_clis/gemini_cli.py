"""Gemini CLI: its telemetry, its session logs and its hook. Its model calls have no header that names a session.

Its log events have the whole counts. Its spans have the content, and an output count that leaves out the thoughts.

A session log has a header and then messages, each written again whole when its tool calls change. Earlier versions
keep one JSON document, which holds the messages. A subagent's log lies in a folder named for the session.
"""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from tailstop.coding_clis.session_log import Line, LogReader, Speaker, Thread, project_of, text_of, time_of
from tailstop.coding_clis.types import SUBAGENT, Attributes, CodingCli, Connection, Hooks, Role, Settings, Telemetry
from tailstop.core.attributes import SUBSCRIPTION
from tailstop.core.values import count_of, name_of, parsed

_PREFIX = "gemini_cli."
_OPERATION = "gen_ai.operation.name"
_EVENTS: dict[str, Role] = {"api_response": "step", "api_error": "step", "tool_call": "tool", "user_prompt": "other"}
_OPERATIONS: dict[str, Role] = {
    "llm_call": "step",
    "tool_call": "tool",
    "agent_call": "other",  # it bears the main agent's name, and the log events of its calls lie outside it
    "user_prompt": "other",
    "system_prompt": "other",
    "schedule_tool_calls": "other",
}
_SUBAGENTS_PROMPT = re.compile(r"(.*[^#])#\d+")  # its id and a count; the main agent's has eight of these signs


def _subagent(prompt_id: Any) -> Attributes:
    found = _SUBAGENTS_PROMPT.fullmatch(name_of(prompt_id))
    return {SUBAGENT: found[1]} if found else {}


def _command_failed(details: Any) -> bool:
    """A command that ran is a success to the CLI, whatever its exit code."""
    return isinstance(details, dict) and bool(details.get("isError") or details.get("exitCode"))


def _result_in(parts: Any) -> Any:
    match parts:
        case [{"functionResponse": {"response": {"output": str(text)} | {"error": str(text)}}}]:
            return text
        case [{"functionResponse": {"response": response}}, *media]:
            return [response, *media]
    return parts


def _restate_event(name: str, attributes: Attributes) -> Attributes:
    def total(*keys: str) -> int:
        return sum(count_of(attributes.get(key)) for key in keys)

    found: Attributes = {
        "gen_ai.usage.input_tokens": total("input_token_count", "tool_token_count"),
        "gen_ai.usage.output_tokens": total("output_token_count", "thoughts_token_count"),
    }
    refused = name.endswith(".api_error") or name_of(attributes.get("success")) == "false"
    if refused or _command_failed(parsed(attributes.get("metadata"))):
        found["error.type"] = name_of(attributes.get("error_type")) or "error"
    if attributes.get("auth_type") == "oauth-personal":
        found |= SUBSCRIPTION
    return found | _subagent(attributes.get("prompt_id"))


def _span_role(name: str, attributes: Attributes) -> Role | None:
    """Unless content is turned on, a call's span has no counts, and tells nothing that its log event does not."""
    role = _OPERATIONS.get(name_of(attributes[_OPERATION]))
    return "other" if role == "step" and "gen_ai.usage.input_tokens" not in attributes else role


def _restate_span(name: str, attributes: Attributes) -> Attributes:
    """A tool span's content is the scheduler's whole record of the call, with ids and times."""
    found = _subagent(attributes.get("gen_ai.prompt.name"))
    if attributes[_OPERATION] == "tool_call":
        match parsed(attributes.get("gen_ai.output.messages")):
            case {"request": dict(request), "response": dict(response)} as call:
                found |= _subagent(request.get("prompt_id"))
                found["gen_ai.tool.call.arguments"] = request.get("args")
                found["gen_ai.tool.call.result"] = _result_in(response.get("responseParts"))
                if call.get("status") == "error" or _command_failed(response.get("data")):
                    found["error.type"] = "error"
    return found


_LOG_EVENTS = Telemetry(
    name="gemini-cli-logs",
    speaks=lambda name, attributes: name.startswith(_PREFIX),
    name_prefix=_PREFIX,
    role=lambda name, attributes: _EVENTS.get(name.removeprefix(_PREFIX)),
    restate=_restate_event,
    keys={
        "session": ("session.id",),
        "subagent": (SUBAGENT,),
        "model": ("model", "model_name"),
        "cache_read": ("cached_content_token_count",),
        "reasoning": ("thoughts_token_count",),
        "tool": ("function_name",),
        "arguments": ("function_args",),
        "result": ("error",),
        "result_size": ("content_length",),
    },
)

_SPANS = Telemetry(
    name="gemini-cli",
    speaks=lambda name, attributes: name_of(attributes.get(_OPERATION)) in _OPERATIONS,
    role=_span_role,
    restate=_restate_span,
    keys={"subagent": (SUBAGENT,), "call_id": ("gen_ai.tool.call_id",)},
    partial_usage=True,
)

_OPEN_MESSAGES = 8  # the latest, which a later line may still write again
_EXIT_CODE = re.compile(r"^Exit Code: -?[1-9]", re.MULTILINE)
_COUNTS = {
    "input": "promptTokenCount",
    "output": "candidatesTokenCount",
    "cached": "cachedContentTokenCount",
    "thoughts": "thoughtsTokenCount",
    "tool": "toolUsePromptTokenCount",
}


class _Reader(LogReader):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self._thread = Thread(self.calls)
        self._speaker = Speaker(session=path.stem, task="gemini-cli")
        self._open: dict[str, Line] = {}
        self._closed: set[str] = set()

    def take(self, line: Line) -> None:
        if _wrote(line):
            self._take_header(line)
        for message in line.get("$set", line).get("messages", [line]):
            is_known = message.get("type") in ("user", "gemini") or "tokens" in message
            if is_known and message["id"] not in self._closed:
                _tell(message, Thread([]), self._speaker)  # so that a wrong shape raises at its own line
                self._open[message["id"]] = self._open.get(message["id"], {}) | _without_nulls(message)
                self._close(len(self._open) - _OPEN_MESSAGES)

    def finish(self) -> None:
        self._close(len(self._open))

    def _take_header(self, header: Line) -> None:
        own_id, path = name_of(header["sessionId"]), self.path.absolute()
        worker = own_id if header.get("kind") == "subagent" else ""
        session = path.parent.name if worker and path.parent.name != "chats" else own_id
        project = name_of(header["projectHash"])[:12]
        if folder := next((above.parent for above in path.parents if above.name == "chats"), None):
            project = folder.name if folder.name != header["projectHash"] else project
            with suppress(OSError, ValueError):
                project = project_of((folder / ".project_root").read_text("utf-8").strip())
        agent, depth = ("subagent", 1) if worker else ("", 0)
        self._speaker = Speaker(
            session=session, task="gemini-cli", project=project, agent=agent, worker=worker, depth=depth
        )

    def _close(self, count: int) -> None:
        for message_id in list(self._open)[: max(count, 0)]:
            self._closed.add(message_id)
            _tell(self._open.pop(message_id), self._thread, self._speaker)


def _without_nulls(message: Line) -> Line:
    return {name: value for name, value in message.items() if value is not None}


def _tell(message: Line, thread: Thread, speaker: Speaker) -> None:
    at_ns, text, own_id = time_of(message["timestamp"]), text_of(message.get("content")), name_of(message["id"])
    if message["type"] == "user":
        if text and not _holds_results(message["content"]):
            thread.prompt(text, at_ns)
        return
    calls = message.get("toolCalls") or ()
    # One that was read before its tool calls were written has another key than the whole one, which then replaces it.
    reply = thread.begin_reply(f"{own_id} {len(calls)}", speaker, at_ns)
    reply.response_id, reply.model, reply.text = own_id, name_of(message.get("model")), text
    if tokens := message.get("tokens"):
        reply.usage = {theirs: tokens.get(ours, 0) for ours, theirs in _COUNTS.items()}
    for call in calls:
        call_id, tool, status = name_of(call["id"]), name_of(call["name"]), call.get("status")
        thread.ask(
            reply, key=f"{own_id} {call_id}", call_id=call_id, tool=tool, arguments=call.get("args"), at_ns=at_ns
        )
        if status in ("success", "error", "cancelled"):
            ended_ns = time_of(call.get("timestamp", message["timestamp"]))
            result = _result_in(call.get("result"))
            exited = tool == "run_shell_command" and isinstance(result, str) and _EXIT_CODE.search(result[-300:])
            thread.answer(call_id, result, ended_ns, failed=status == "error" or bool(exited))
    thread.end_reply()


def _holds_results(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and "functionResponse" in part for part in content)


def _wrote(line: Line) -> bool:
    return "projectHash" in line and "sessionId" in line


def _outcome(line: Line) -> tuple[Any, bool]:
    if not isinstance(response := line.get("tool_response"), dict):
        return response, False
    result = response.get("llmContent")
    exited = line.get("tool_name") == "run_shell_command" and _EXIT_CODE.search(text_of(result)[-300:])
    return result, bool(response.get("error") or exited)


def _telemetry_settings(to: Connection) -> Settings:
    settings = {"enabled": True, "target": "local", "otlpEndpoint": to.url, "otlpProtocol": "http", "logPrompts": False}
    return {("telemetry", name): value for name, value in settings.items()}


def _left_to_do(to: Connection) -> str:
    if not to.token:
        return ""
    return (
        "Gemini CLI's settings cannot hold a token for its telemetry. Put this in your shell's profile:\n"
        '  export OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer $TAILSTOP_TOKEN"'
    )


_HOOKS = Hooks(
    file="settings.json",
    events={"BeforeAgent": "prompt", "BeforeTool": "before", "AfterTool": "after"},
    mark="timestamp",
    timeout=5000,
    outcome=_outcome,
)

CLI = CodingCli(
    name="gemini",
    title="Gemini CLI",
    telemetry=(_LOG_EVENTS, _SPANS),
    settings_folder=".gemini",
    folder_variable="GEMINI_CLI_HOME",
    variable_names_home=True,
    logs_folder="tmp",
    logs_pattern="*/chats/session-*.json*",
    wrote=_wrote,
    reader=_Reader,
    task="gemini-cli",
    sent=lambda headers: headers.get("user-agent", "").startswith("GeminiCLI"),
    is_prompt=lambda text: bool(text.strip()) and not text.startswith("System: "),
    hooks=_HOOKS,
    telemetry_file="settings.json",
    telemetry_settings=_telemetry_settings,
    left_to_do=_left_to_do,
)
