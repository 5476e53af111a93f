"""Session logs written by hand, in the shapes that the CLIs' present and earlier versions write."""

import json
from datetime import UTC, datetime

BEGAN = 1_760_000_000


def at(seconds):
    return datetime.fromtimestamp(BEGAN + seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def write(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines))
    return path


def claude_line(session, seconds, kind, uuid, message, **more):
    about = {"isSidechain": False, "cwd": "/home/dev/shop", "sessionId": session, "version": "2.0.14"}
    return about | {"type": kind, "message": {"role": kind} | message, "uuid": uuid, "timestamp": at(seconds)} | more


def claude_step(session, number, seconds, command="ls", result="notes.txt", *, failed=False, **more):
    """A reply on two lines, of which the first has only the count so far, and its tool's result."""
    name = f"{session}-{number}"
    usage = {"input_tokens": 10, "cache_creation_input_tokens": 200, "cache_read_input_tokens": 9000}
    reply = {"id": f"msg_{name}", "model": "claude-sonnet-4-5-20250929"}
    call = {"type": "tool_use", "id": f"toolu_{name}", "name": "Bash", "input": {"command": command}}
    answer = {"type": "tool_result", "tool_use_id": call["id"], "content": result, "is_error": failed}
    first = reply | {"content": [{"type": "text", "text": f"Step {number}."}], "usage": usage | {"output_tokens": 1}}
    second = reply | {"content": [call], "usage": usage | {"output_tokens": 80}}
    more["requestId"] = f"req_{name}"
    return [
        claude_line(session, seconds, "assistant", f"{name}-a", first, **more),
        claude_line(session, seconds + 1, "assistant", f"{name}-b", second, **more),
        claude_line(session, seconds + 2, "user", f"{name}-c", {"content": [answer]}, toolUseResult=result, **more),
    ]


def claude_session(session, steps, seconds=0, **step):
    prompt = claude_line(session, seconds, "user", f"{session}-prompt", {"content": "Make the tests pass."})
    return [prompt, *(line for n in range(steps) for line in claude_step(session, n, seconds + 1 + 4 * n, **step))]


def codex_line(seconds, kind, **payload):
    return {"timestamp": at(seconds), "type": kind, "payload": payload}


def codex_count(seconds, calls):
    """The `token_count` after so many calls."""
    last = {"input_tokens": 9000, "cached_input_tokens": 8000, "output_tokens": 80, "reasoning_output_tokens": 20}
    info = {"total_token_usage": {name: calls * count for name, count in last.items()}, "last_token_usage": last}
    return codex_line(seconds, "event_msg", type="token_count", info=info if calls else None)


def codex_step(number, seconds, *, count_first):
    output = json.dumps({"output": "1 failed", "metadata": {"exit_code": 1, "duration_seconds": 0.1}})
    call_id = f"call_{number}"
    items = [
        codex_line(seconds, "response_item", type="function_call", name="shell", arguments="{}", call_id=call_id),
        codex_line(seconds + 1, "response_item", type="function_call_output", call_id=call_id, output=output),
    ]
    again = codex_count(seconds - 1, number)
    if count_first:
        return [again, codex_count(seconds, number + 1), *items]
    return [again, *items, codex_count(seconds + 1, number + 1)]


def codex_session(session, steps, *, count_first=True):
    return [
        codex_line(0, "session_meta", id=session, cwd="C:\\code\\shop", originator="codex_cli_rs"),
        codex_line(0, "event_msg", type="user_message", message="Make the tests pass."),
        codex_line(0, "turn_context", model="gpt-5"),
        *(line for n in range(steps) for line in codex_step(n, 2 + 4 * n, count_first=count_first)),
    ]


def gemini_document(session):
    response = {"functionResponse": {"response": {"output": "Output: 1 failed\nExit Code: 1\nSignal: 0"}}}
    call = {"id": "1", "name": "run_shell_command", "args": {}, "result": [response], "status": "success"}
    tokens = {"input": 9000, "output": 60, "cached": 8000, "thoughts": 20, "tool": 0}
    reply = {"type": "gemini", "content": "", "tokens": tokens, "model": "gemini-2.5-flash"}
    messages = [
        {"id": f"{session}-0", "timestamp": at(0), "type": "user", "content": "Make the tests pass."},
        {"id": f"{session}-1", "timestamp": at(2), **reply, "toolCalls": [call | {"timestamp": at(3)}]},
        {"id": f"{session}-2", "timestamp": at(4), "type": "info", "content": "An update is available."},
    ]
    return {"sessionId": session, "projectHash": "ab" * 32, "startTime": at(0), "messages": messages}
