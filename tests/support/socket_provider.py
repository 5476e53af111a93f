"""A fake of OpenAI's two WebSocket protocols, Responses and Realtime, with its own bill from genai-prices."""

import asyncio
import base64
import itertools
import json
import threading

from genai_prices import Usage, calc_price
from websockets.asyncio.server import serve
from websockets.exceptions import ConnectionClosed

from tests.support.provider import Reply

BYTES_PER_MS = 48  # of 24 kHz PCM
SPEECH = base64.b64encode(b"\1" * BYTES_PER_MS * 2000).decode()
SILENCE = base64.b64encode(b"\0" * BYTES_PER_MS * 500).decode()
DETECTION = {"type": "server_vad", "silence_duration_ms": 500, "create_response": True, "idle_timeout_ms": None}


class SocketProvider:
    """Each reply wants `wants` tokens, and makes the tool call of `script`, if any. `stalls` leaves it unfinished."""

    def __init__(self):
        self.ids = itertools.count(1)
        self.reset()

    def reset(self):
        self.received, self.charges, self.calls = [], [], 0
        self.wants, self.script, self.stalls, self.largest_limit = 500, Reply(), False, 128_000

    def __enter__(self):
        self._loop = asyncio.new_event_loop()
        self._server = self._loop.run_until_complete(self._listen())
        self.url = f"http://127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self._thread = threading.Thread(target=self._loop.run_until_complete, args=[self._server.wait_closed()])
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._loop.call_soon_threadsafe(self._server.close)
        self._thread.join()
        self._loop.close()

    @property
    def config(self):
        return f'upstreams:\n  - {{name: openai, api: openai, url: "{self.url}"}}\n'

    @property
    def bill_usd(self):
        return sum(self.charges)

    def sent(self, kind):
        return [event for event in self.received if event["type"] == kind]

    def charge(self, model, **counts):
        self.charges.append(float(calc_price(Usage(**counts), model, provider_id="openai").total_price))

    def output(self):
        number = next(self.ids)
        if self.script.tool_calls:
            name, arguments = self.script.tool_calls[0]
            call = {"call_id": f"call_{number:024}", "name": name, "arguments": json.dumps(arguments)}
            return {"type": "function_call", "id": f"fc_{number}", "status": "completed", **call}
        words = " ".join(f"{'bcdfghjklm'[int(digit)]}ip" for digit in str(number * 7919))
        content = [{"type": "output_text", "text": words, "annotations": []}]
        return {
            "type": "message",
            "id": f"msg_{number}",
            "status": "completed",
            "role": "assistant",
            "content": content,
        }

    async def _listen(self):
        return await serve(self._serve, "127.0.0.1", 0, max_size=None)

    async def _serve(self, socket):
        session = (Realtime if "/realtime" in socket.request.path else Responses)(self, socket)
        try:
            await session.begin()
            async for message in socket:
                self.received.append(event := json.loads(message))
                if "tailstop_call" in event:
                    await session.fail(event, "unknown_parameter", "Unknown parameter: 'tailstop_call'.")
                else:
                    await getattr(session, event["type"].replace(".", "_"))(event)
        except ConnectionClosed:
            pass


class Session:
    def __init__(self, provider, socket):
        self.provider, self.socket, self.contexts = provider, socket, {}

    async def begin(self):
        pass

    async def say(self, kind, **fields):
        await self.socket.send(json.dumps({"type": kind, "event_id": f"event_{next(self.provider.ids)}", **fields}))

    async def fail(self, event, code, message, **fields):
        error = {"type": "invalid_request_error", "code": code, "message": message, "event_id": event.get("event_id")}
        await self.say("error", error=error, **fields)


class Responses(Session):
    async def response_create(self, event):
        provider, previous = self.provider, event.get("previous_response_id")
        lane = {"stream_id": event["stream_id"]} if "stream_id" in event else {}
        if previous and previous not in self.contexts:
            return await self.fail(event, "previous_response_not_found", "Not found.", status=400, **lane)
        if (limit := event.get("max_output_tokens") or provider.largest_limit) > provider.largest_limit:
            message = f"max_output_tokens is too large: this model supports at most {provider.largest_limit}"
            return await self.fail(event, "invalid_value", message, status=400, **lane)
        read = self.contexts.get(previous, 0) + len(json.dumps(event.get("input", ""))) // 4
        written = min(limit, provider.wants)
        head = {"id": f"resp_{next(provider.ids)}", "object": "response", "model": event["model"], "output": []}
        await self.say("response.created", response=head | {"status": "in_progress"}, **lane)
        if event.get("generate") is False:
            self.contexts[head["id"]] = read
            usage = {"input_tokens": 0, "output_tokens": 0, "total_tokens": 0}
            return await self.say("response.completed", response=head | {"status": "completed", "usage": usage}, **lane)
        provider.calls += 1
        if provider.stalls:
            return None
        self.contexts[head["id"]], item = read + written, provider.output()
        provider.charge(event["model"], input_tokens=read, output_tokens=written)
        await self.say("response.output_item.done", output_index=0, item=item, **lane)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        usage |= {"input_tokens_details": {"cached_tokens": 0}, "output_tokens_details": {"reasoning_tokens": 0}}
        status = "completed" if written == provider.wants else "incomplete"
        details = None if status == "completed" else {"reason": "max_output_tokens"}
        whole = head | {"status": status, "output": [item], "usage": usage, "incomplete_details": details}
        return await self.say(f"response.{status}", response=whole, **lane)


class Realtime(Session):
    """Any sound is speech, and silence ends it. A second of speech is ten tokens."""

    async def begin(self):
        model = self.socket.request.path.partition("model=")[2]
        self.input = {
            "format": {"type": "audio/pcm", "rate": 24000},
            "turn_detection": DETECTION,
            "transcription": None,
        }
        self.session = {"type": "realtime", "model": model, "max_output_tokens": "inf", "audio": {"input": self.input}}
        self.clock_ms = self.audio_tokens = self.text_tokens = 0
        self.speech_from = self.active = None
        await self.say("session.created", session=self.session)

    async def session_update(self, event):
        self.input |= event["session"].get("audio", {}).get("input", {})
        if self.input["turn_detection"]:
            self.input["turn_detection"] = DETECTION | self.input["turn_detection"]
        self.session |= {name: value for name, value in event["session"].items() if name != "audio"}
        await self.say("session.updated", session=self.session)

    async def conversation_item_create(self, event):
        self.text_tokens += len(json.dumps(event["item"])) // 8

    async def input_audio_buffer_append(self, event):
        sound, detection = base64.b64decode(event["audio"]), self.input["turn_detection"]
        if any(sound) and self.speech_from is None:
            self.speech_from = self.clock_ms
            if detection:
                await self.say("input_audio_buffer.speech_started", audio_start_ms=self.clock_ms, item_id="item")
        self.clock_ms += len(sound) // BYTES_PER_MS
        if detection and self.speech_from is not None and not any(sound):
            await self.say("input_audio_buffer.speech_stopped", audio_end_ms=self.clock_ms, item_id="item")
            await self.input_audio_buffer_commit(event)
            if detection["create_response"]:
                await self.response_create({})

    async def input_audio_buffer_commit(self, event):
        tokens, self.speech_from = (self.clock_ms - self.speech_from) // 100, None
        self.audio_tokens += tokens
        await self.say("input_audio_buffer.committed", item_id="item")
        if not (model := (self.input["transcription"] or {}).get("model")):
            return
        if model.startswith("gpt-4o"):
            self.provider.charge(model, input_tokens=tokens, input_audio_tokens=tokens, output_tokens=9)
            usage = {"type": "tokens", "input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9}
            usage["input_token_details"] = {"audio_tokens": tokens, "text_tokens": 0}
        else:
            self.provider.charge(model, audio_seconds=tokens // 10)
            usage = {"type": "duration", "seconds": tokens // 10}
        done = {"item_id": "item", "content_index": 0, "transcript": "Hello", "usage": usage}
        await self.say("conversation.item.input_audio_transcription.completed", **done)

    async def response_create(self, event):
        limit = event.get("response", {}).get("max_output_tokens", "inf")
        if self.active:
            return await self.fail(event, "conversation_already_has_active_response", "A response is in progress.")
        if limit != "inf" and not 1 <= limit <= 4096:
            return await self.fail(event, "integer_above_max_value", "Invalid 'response.max_output_tokens'.")
        self.provider.calls += 1
        self.active = {"id": f"resp_{next(self.provider.ids)}", "object": "realtime.response", "output": []}
        await self.say("response.created", response=self.active | {"status": "in_progress"})
        if not self.provider.stalls:
            written = min(self.provider.wants, 4096 if limit == "inf" else limit)
            cut = {"type": "incomplete", "reason": "max_output_tokens"} if written < self.provider.wants else None
            await self.finish(written, "incomplete" if cut else "completed", cut, [self.provider.output()])
        return None

    async def response_cancel(self, event):
        if not self.active:
            return await self.fail(event, "response_cancel_not_active", "No active response.")
        return await self.finish(0, "cancelled", {"type": "cancelled", "reason": "client_cancelled"}, [])

    async def finish(self, written, status, details, output):
        """A response that is cancelled before it has begun to write uses nothing."""
        audio, text = (self.audio_tokens, self.text_tokens) if written else (0, 0)
        counts = {"input_tokens": audio + text, "output_tokens": written}
        self.provider.charge(self.session["model"], **counts, input_audio_tokens=audio, output_audio_tokens=written)
        self.audio_tokens += written
        usage = counts | {
            "total_tokens": audio + text + written,
            "input_token_details": {"audio_tokens": audio, "text_tokens": text, "cached_tokens": 0},
            "output_token_details": {"audio_tokens": written, "text_tokens": 0},
        }
        whole = self.active | {"status": status, "status_details": details, "output": output, "usage": usage}
        self.active = None
        await self.say("response.done", response=whole)
