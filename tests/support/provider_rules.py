"""What the real providers reject by their docs, so that the fake does too. Each rule gives its complaint or nothing."""

import itertools


def complaint(request):
    """Why the provider would answer 400, if it would."""
    try:
        body = request.json
    except ValueError:
        return None
    rules = RULES.get(request.api, ()) if isinstance(body, dict) else ()
    return next(filter(None, (rule(request) for rule in rules)), None)


def _messages(request):
    return [message for message in request.messages if isinstance(message, dict)]


def _blocks(message):
    content = message.get("content") or message.get("parts")
    return content if isinstance(content, list) else [{"type": "text", "text": content}]


def _turns(request):
    """The blocks of each turn, with its role. Messages of one role in a row are one turn."""
    grouped = itertools.groupby(_messages(request), lambda message: message.get("role"))
    return [(role, [block for message in group for block in _blocks(message)]) for role, group in grouped]


def _unanswered(asked, answered):
    if missing := set(asked) - set(answered):
        return f"These tool calls have no result: {sorted(missing)}"
    return None


def chat_results(request):
    messages = _messages(request)
    for position, message in enumerate(messages):
        results = itertools.takewhile(lambda later: later.get("role") == "tool", messages[position + 1 :])
        asked = [call["id"] for call in message.get("tool_calls") or ()]
        if fault := _unanswered(asked, [result.get("tool_call_id") for result in results]):
            return fault
    return None


def chat_fields(request):
    body = request.json
    if "max_tokens" in body and request.model.startswith(("gpt-5", "o1", "o3", "o4")):
        return "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens'."
    if body.get("max_tokens") and body.get("max_completion_tokens"):
        return "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported."
    if body.get("stream_options") and not body.get("stream"):
        return "'stream_options' is only allowed when 'stream' is enabled."
    return None


def mistral_order(request):
    roles = [message.get("role") for message in _messages(request)]
    if "mistral" in request.model and ("tool", "user") in itertools.pairwise(roles):
        return "Unexpected role 'user' after role 'tool'"
    return None


def responses_results(request):
    def ids(kind):
        return [item["call_id"] for item in [*request.conversation, *_messages(request)] if item.get("type") == kind]

    if (request.limit or 16) < 16:
        return "Invalid 'max_output_tokens': integer below minimum value."
    return _unanswered(ids("function_call"), ids("function_call_output"))


def tool_list(request):
    tools, choice = request.json.get("tools") or [], request.json.get("tool_choice")
    if choice and choice != "none" and not tools:
        return "'tool_choice' is only allowed when 'tools' are specified."
    if tools and all(tool.get("defer_loading") for tool in tools):
        return "At least one tool must not be deferred."
    if any(tool.get("defer_loading") and "cache_control" in tool for tool in tools):
        return "A deferred tool cannot have cache_control."
    servers = {server["name"] for server in request.json.get("mcp_servers") or ()}
    if servers != {tool["mcp_server_name"] for tool in tools if tool.get("type") == "mcp_toolset"}:
        return "Each MCP server must be named by one toolset."
    return None


def thinking_fits(request):
    budget = (request.json.get("thinking") or {}).get("budget_tokens")
    if budget is not None and request.limit is not None and not 1024 <= budget < request.limit:
        return "`max_tokens` must be greater than `thinking.budget_tokens`, which must be at least 1024."
    return None


def anthropic_results(request):
    for (_, said), (_, answer) in itertools.pairwise([*_turns(request), ("user", [])]):
        calls = [block for block in said if block.get("type") == "tool_use"]
        results = list(itertools.takewhile(lambda block: block.get("type") == "tool_result", answer))
        if fault := _unanswered([call["id"] for call in calls], [result["tool_use_id"] for result in results]):
            return fault
        by_code = any((call.get("caller") or {}).get("type", "direct") != "direct" for call in calls)
        if by_code and results != answer:
            return "Only tool_result blocks may answer a programmatic tool call."
    return None


def gemini_results(request):
    for (_, said), (_, answer) in itertools.pairwise(_turns(request)):
        calls = sum("functionCall" in part for part in said)
        if calls and calls != sum("functionResponse" in part for part in answer):
            return "The number of function response parts must equal that of function call parts."
    return None


def converse_turns(request):
    turns = _turns(request)
    if len(turns) != len(request.messages):
        return "A conversation must alternate between user and assistant roles."
    for (_, said), (_, answer) in itertools.pairwise(turns):
        results = [block["toolResult"]["toolUseId"] for block in answer if "toolResult" in block]
        if fault := _unanswered([block["toolUse"]["toolUseId"] for block in said if "toolUse" in block], results):
            return fault
        if results and "llama" in request.model and any("text" in block for block in answer):
            return "Conversation blocks and tool result blocks cannot be provided in the same turn."
    return None


RULES = {
    "chat": [chat_results, chat_fields, mistral_order, tool_list, thinking_fits],
    "responses": [responses_results, tool_list],
    "anthropic": [anthropic_results, tool_list, thinking_fits],
    "gemini": [gemini_results],
    "converse": [converse_turns],
}
