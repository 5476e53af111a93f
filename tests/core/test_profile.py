import random

import msgspec
import pytest

from tailstop.core.events import Billed, Prompt, Step, ToolCall
from tailstop.core.profile import Profile


def any_step(rng, at, guarded):
    tokens, output = rng.choice([1, 3000, rng.randint(1, 9000), 3000 + 200 * at]), rng.randint(0, 900)
    read = rng.choice([0, tokens, rng.randint(0, tokens)])
    sizes = (rng.choice([0, rng.randint(0, 30_000)]) for _ in range(4))
    edit = rng.choice(["", "none", "rewritten", "dropped", "replaced"])
    prompt = Prompt(0, rng.randint(0, 1), rng.randint(0, 3), rng.randint(0, 3), edit, at, *sizes) if guarded else None
    parts = (tokens - read) * 2000, read * 500, 0, output * 8000, 0
    billed = Billed(tokens, output, read, 0, rng.randint(0, output), parts, rng.choice([None, 500.0]), False, prompt)
    worker, model = str(rng.randint(0, rng.choice([0, 0, 60]))), rng.choice("aaab")
    return Step(at, at + 1, worker=worker, model=model, context_tokens=tokens, cost_nanos=sum(parts), billed=billed)


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_events_every_token_and_dollar_is_placed_once_in_bounded_memory(seed):
    rng, profile, steps = random.Random(seed), Profile(), []
    for at in range(400):
        steps.append(step := any_step(rng, at, guarded=seed % 2))
        profile.add(step)
        sizes = [segment.tokens for segment in profile.context_after(step).segments]
        assert (sum(sizes), min(sizes) >= 0) == (step.context_tokens, True)
        for _ in range(rng.choice([0, 1, 1, 5])):
            tool, chars = f"tool-{rng.randint(0, 99)}", rng.choice([None, 0, rng.randint(0, 30_000)])
            profile.add(ToolCall(at + 1, at + 1, worker="0", tool=tool, failed=rng.random() < 0.2, result_chars=chars))
    packed = msgspec.msgpack.encode(profile)
    profile, cost = msgspec.msgpack.decode(packed, type=Profile), sum(step.cost_nanos for step in steps)
    segments = profile.segments()
    assert sum(segment.carried for segment in segments) == sum(step.context_tokens for step in steps)
    assert sum(segment.nanos for segment in segments) == pytest.approx(sum(sum(s.billed.cost_parts[:3]) for s in steps))
    nanos = [part[-1] for part in profile.parts(segments, cost)]
    assert (sum(nanos), min(nanos) >= 0, len(packed) < 40_000) == (cost, True, True)
