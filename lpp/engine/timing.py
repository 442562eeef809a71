"""Times an engine's steps on random tokens."""

import random
from collections.abc import Sequence
from statistics import median
from typing import NamedTuple

from lpp.engine.cost import Work
from lpp.engine.engine import Engine, suited
from lpp.engine.job import make_request
from lpp.engine.loop import Loop
from lpp.scheduling import BlockPool, Continuous, SamplingParams

Timings = list[tuple[Work, float]]

ROWS, PROMPT = 16, 48  # the paper's batch, of prompts as long as Alpaca's
_STEPS = 12


class Speed(NamedTuple):
    token_s: float  # to prefill one token
    step_s: float  # to decode one for each of `ROWS` rows


def time_steps(engine: Engine, prompt: int, lengths: Sequence[int], rng: random.Random) -> Timings:
    """Each step of a job whose prompts have `prompt` tokens, and whose responses have `lengths`."""
    job = engine.job(suited(Continuous(), engine.paged), "replay", dict(enumerate(lengths)))
    pool = BlockPool(job.memory.tokens)
    loop = job.memory.user = Loop(job.policy, job.backend, pool, job.limits)
    room = min(job.context or job.memory.tokens, job.memory.tokens) // 2
    for i, length in enumerate(lengths):
        tokens = rng.choices(range(job.vocab_size or 1), k=min(prompt, room))
        loop.policy.add(make_request(i, tokens, SamplingParams(max_tokens=min(length, room))))
    timings, unanswered = [], len(lengths)
    while unanswered:
        loop.work, began = Work(), job.backend.now()
        unanswered -= len(loop.step())
        timings.append((loop.work, job.backend.now() - began))
    return timings


def speed(engine: Engine) -> Speed:
    rng = random.Random(0)
    time_steps(engine, PROMPT, [2] * ROWS, rng)  # compiles, and touches the memory
    timings = time_steps(engine, PROMPT, [_STEPS] * ROWS, rng)
    prefill, seconds = max(timings, key=lambda timing: timing[0].tokens)
    return Speed(seconds / prefill.tokens, median(seconds for _, seconds in timings))
