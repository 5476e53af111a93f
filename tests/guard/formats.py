"""A client's side of each wire format: its address, its request, and how it goes on after a reply."""

import json
from dataclasses import dataclass

import pytest

TOOLS = ["lookup", "refund"]
SCHEMA = {"type": "object"}


@dataclass
class Chat:
    name = "chat"
    model: str = "gpt-4.1"
    field = "messages"

    def path(self, stream):
        return "/v1/chat/completions"

    def body(self, messages, stream=False, limit=None, tools=False):
        body = {"model": self.model, self.field: messages} | ({"stream": True} if stream else {})
        return body | (self.limit(limit) if limit else {}) | (self.tools() if tools else {})

    def limit(self, tokens):
        return {"max_completion_tokens": tokens}

    def tools(self):
        return {"tools": [{"type": "function", "function": {"name": name, "parameters": SCHEMA}} for name in TOOLS]}

    def user(self, text):
        return {"role": "user", "content": text}

    def said(self, text):
        return {"role": "assistant", "content": text}

    def used(self, calls):
        """The messages for one reply's calls and their results, each as (id, name, arguments, result)."""
        asked = [
            {"id": i, "type": "function", "function": {"name": n, "arguments": json.dumps(a)}} for i, n, a, _ in calls
        ]
        results = [{"role": "tool", "tool_call_id": i, "content": result} for i, _, _, result in calls]
        return [{"role": "assistant", "content": None, "tool_calls": asked}, *results]


@dataclass
class Responses(Chat):
    name = "responses"
    field = "input"

    def path(self, stream):
        return "/v1/responses"

    def limit(self, tokens):
        return {"max_output_tokens": tokens}

    def tools(self):
        return {"tools": [{"type": "function", "name": name, "parameters": SCHEMA} for name in TOOLS]}

    def used(self, calls):
        asked = [{"type": "function_call", "call_id": i, "name": n, "arguments": json.dumps(a)} for i, n, a, _ in calls]
        return asked + [{"type": "function_call_output", "call_id": i, "output": result} for i, _, _, result in calls]


@dataclass
class Anthropic(Chat):
    name = "anthropic"
    model: str = "claude-sonnet-4-5"

    def path(self, stream):
        return "/v1/messages?beta=true"

    def body(self, messages, stream=False, limit=None, tools=False):
        return super().body(messages, stream, limit or 32_000, tools)

    def limit(self, tokens):
        return {"max_tokens": tokens}

    def tools(self):
        return {"tools": [{"name": name, "input_schema": SCHEMA} for name in TOOLS]}

    def used(self, calls):
        asked = [{"type": "tool_use", "id": i, "name": n, "input": a} for i, n, a, _ in calls]
        results = [{"type": "tool_result", "tool_use_id": i, "content": result} for i, _, _, result in calls]
        return [{"role": "assistant", "content": asked}, {"role": "user", "content": results}]


@dataclass
class Gemini(Chat):
    name = "gemini"
    model: str = "gemini-2.5-flash"
    field = "contents"

    def path(self, stream):
        return f"/v1beta/models/{self.model}:{'streamGenerateContent?alt=sse' if stream else 'generateContent'}"

    def body(self, messages, stream=False, limit=None, tools=False):
        return {self.field: messages} | (self.limit(limit) if limit else {}) | (self.tools() if tools else {})

    def limit(self, tokens):
        return {"generationConfig": {"maxOutputTokens": tokens}}

    def tools(self):
        return {"tools": [{"functionDeclarations": [{"name": name} for name in TOOLS]}]}

    def user(self, text):
        return {"role": "user", "parts": [{"text": text}]}

    def said(self, text):
        return {"role": "model", "parts": [{"text": text}]}

    def used(self, calls):
        asked = [{"functionCall": {"name": n, "args": a}} for _, n, a, _ in calls]
        results = [{"functionResponse": {"name": n, "response": {"result": result}}} for _, n, _, result in calls]
        return [{"role": "model", "parts": asked}, {"role": "user", "parts": results}]


@dataclass
class Converse(Gemini):
    name = "converse"
    model: str = "global.anthropic.claude-sonnet-4-5-20250929-v1:0"
    field = "messages"

    def path(self, stream):
        return f"/model/{self.model.replace(':', '%3A')}/converse{'-stream' * stream}"

    def limit(self, tokens):
        return {"inferenceConfig": {"maxTokens": tokens}}

    def tools(self):
        return {
            "toolConfig": {"tools": [{"toolSpec": {"name": name, "inputSchema": {"json": SCHEMA}}} for name in TOOLS]}
        }

    def user(self, text):
        return {"role": "user", "content": [{"text": text}]}

    def said(self, text):
        return {"role": "assistant", "content": [{"text": text}]}

    def used(self, calls):
        asked = [{"toolUse": {"toolUseId": i, "name": n, "input": a}} for i, n, a, _ in calls]
        results = [{"toolResult": {"toolUseId": i, "content": [{"text": result}]}} for i, _, _, result in calls]
        return [{"role": "assistant", "content": asked}, {"role": "user", "content": results}]


CHAT, RESPONSES, ANTHROPIC, GEMINI, CONVERSE = FORMATS = [Chat(), Responses(), Anthropic(), Gemini(), Converse()]


def every_format(test):
    return pytest.mark.parametrize("wire", FORMATS, ids=lambda wire: wire.name)(test)
