"""How a request differs from the one that it goes on from, so that its cost and its cache misses can be explained.

It uses the digests that the guard has anyway, and parses no message unless the history was edited.
"""

from msgspec import Raw

from tailstop.core.events import Prompt
from tailstop.guard.memory import RunMemory
from tailstop.guard.transcript import Transcript, reply_key
from tailstop.providers.types import Reply, Request

REMEMBERED_REQUESTS = 12  # of a run, whose agents may take turns
FIXED = 2  # digests: those of the tools and the system prompt come before the messages'


def describe(transcript: Transcript, shown: Request, digests: list[int], reply: Reply, memory: RunMemory) -> Prompt:
    """`shown` and `digests` are of the request as the provider saw it."""
    messages = shown.messages
    leading = not shown.system and bool(messages) and _is_system(messages[0])
    prompt = Prompt(
        tools=digests[0] >> 1,
        system=digests[FIXED if leading else 1] >> 1,
        reply=reply_key(reply.text, reply.asked),
        follows=transcript.reply,
        fixed_chars=len(shown.tools) + len(messages[0] if leading else shown.system),
        uncached=not shown.cache_write,
    )
    new = min(len(transcript.tail), len(messages)) if transcript.reply or shown.continues else 0
    for raw, message in zip(messages[len(messages) - new :], transcript.tail, strict=False):
        if message.role == "assistant":
            prompt.reply_chars += len(raw)
        elif message.results:
            prompt.result_chars += max(len(raw) - len(message.text), 0)
            prompt.message_chars += len(message.text)
        else:
            prompt.message_chars += len(raw)
    requests = memory.requests
    if shown.continues:
        prompt.edit = "none"
    elif not transcript.reply:
        prompt.edit = "replaced"
    elif (before := requests.pop(transcript.reply, None)) is not None:
        _compare(prompt, before, digests, shown, first=FIXED + leading, new=new)
    requests[prompt.reply] = digests
    if len(requests) > REMEMBERED_REQUESTS:
        requests.pop(next(iter(requests)), None)
    return prompt


def _is_system(raw: Raw) -> bool:
    """Some formats have the system prompt as their first message."""
    edges = bytes(memoryview(raw)[:48]) + bytes(memoryview(raw)[-48:])
    return b'"system"' in edges or b'"developer"' in edges


def _compare(prompt: Prompt, before: list[int], now: list[int], shown: Request, *, first: int, new: int) -> None:
    """`first` is the place of the first digest after the system prompt's."""
    if before[first:] == now[first : len(before)]:
        prompt.edit = "none"
        return
    changed = next((at for at in range(first, min(len(before), len(now))) if before[at] != now[at]), len(now))
    prompt.changed_message = changed - FIXED + 1
    if len(now) - new >= len(before):
        prompt.edit = "rewritten"
        return
    prompt.edit, known = "dropped", set(before)
    history = zip(shown.messages[changed - FIXED :], now[changed : len(now) - new], strict=False)
    prompt.message_chars += sum(len(raw) for raw, digest in history if digest not in known)  # such as a summary
