"""Times an engine's steps on random tokens."""

import random
from collections.abc import Sequence
from operator import attrgetter
from statistics import median
from typing import NamedTuple

from lpp.engine.cost import Work
from lpp.engine.engine import Engine
from lpp.engine.job import make_request
from lpp.scheduling import SamplingParams

Timings = list[tuple[Work, float]]

ROWS, PROMPT = 16, 48  # the paper's batch, of prompts as long as Alpaca's
_STEPS = 12


class Speed(NamedTuple):
    token_s: float  # to prefill one token
    step_s: float  # to decode one for each of `ROWS` rows


def time_steps(engine: Engine, prompt: int, lengths: Sequence[int], rng: random.Random) -> Timings:
    """Each step of a job whose prompts have `prompt` tokens, and whose responses have `lengths`."""
    core = engine.core(backend="replay")
    kv_tokens, context, vocab = attrgetter("kv_tokens", "context", "vocab_size")(core.capacity)
    room = min(context or kv_tokens, kv_tokens) // 2
    for i, length in enumerate(lengths):
        tokens = rng.choices(range(vocab), k=min(prompt, room))
        core.add(make_request(i, tokens, SamplingParams(max_tokens=min(length, room))))
    timings = []
    while len(core):
        before, began = core.work, core.now()
        core.step()
        timings.append((core.work - before, core.now() - began))
    return timings


def speed(engine: Engine) -> Speed:
    rng = random.Random(0)
    time_steps(engine, PROMPT, [2] * ROWS, rng)  # compiles, and touches the memory
    timings = time_steps(engine, PROMPT, [_STEPS] * ROWS, rng)
    prefill, seconds = max(timings, key=lambda timing: timing[0].tokens)
    return Speed(seconds / prefill.tokens, median(seconds for _, seconds in timings))
