"""What steps compute, and the time that a machine needs for it."""

from collections.abc import Sequence
from dataclasses import astuple, dataclass
from typing import NamedTuple

import numpy as np

from lpp.scheduling import Step
from lpp.settings import Count, NonNegative, settings

_OVERLAPPED = 16


@dataclass(slots=True)
class Work:
    """Totals over one or more steps."""

    steps: int = 0  # each reads all the weights
    tokens: int = 0  # through the layers
    samples: int = 0  # through the output head and the sampler
    keys: int = 0  # read from the KV cache
    pairs: int = 0  # query-key products beyond one for each key read: prefill attention
    overlapped: int = 0  # a step's first tokens, computed while the weights are still arriving

    @classmethod
    def of(cls, step: Step, repeats: int = 1) -> "Work":
        """The work of `step`; a decode step may be repeated, with contexts growing as it goes."""
        rows, tokens = len(step.requests), sum(step.counts)
        keys = sum([request.computed for request in step.requests]) + tokens
        pairs = 0
        if tokens > rows:
            chunks = zip(step.requests, step.counts, strict=True)
            pairs = sum((n - 1) * r.computed + n * (n - 1) // 2 for r, n in chunks)
        growth = rows * repeats * (repeats - 1) // 2
        samples = len(step.sampled())
        return cls(
            repeats,
            tokens * repeats,
            samples * repeats,
            keys * repeats + growth,
            pairs,
            min(tokens, _OVERLAPPED) * repeats,
        )

    def __add__(self, other: "Work") -> "Work":
        return Work(
            self.steps + other.steps,
            self.tokens + other.tokens,
            self.samples + other.samples,
            self.keys + other.keys,
            self.pairs + other.pairs,
            self.overlapped + other.overlapped,
        )

    def __sub__(self, other: "Work") -> "Work":
        return Work(*(a - b for a, b in zip(astuple(self), astuple(other), strict=True)))


class Shape(NamedTuple):
    """What the totals in `Work` leave out about one step."""

    rows: int
    distinct: int  # tokens in the KV cache, with shared ones counted once
    chunks: Sequence[tuple[int, int]]  # of each prefill: its tokens, and the context that they end


@settings
class CostModel:
    """Seconds for each unit of `Work`, for one model on one machine."""

    origin: str
    step_s: NonNegative
    token_s: NonNegative
    sample_s: NonNegative = 0.0
    key_s: NonNegative = 0.0
    pair_s: NonNegative = 0.0
    overlap_s: NonNegative = 0.0  # saved on each overlapped token
    kv_tokens: Count
    idle_tokens: Count | None = None  # of KV that its engine keeps for finished requests
    parameters: Count | None = None  # in the model's layers, to price other models' passes by

    def seconds(self, work: Work) -> float:
        return (
            self.step_s * work.steps
            + self.token_s * work.tokens
            + self.sample_s * work.samples
            + self.key_s * work.keys
            + self.pair_s * work.pairs
            - self.overlap_s * work.overlapped
        )

    def step_seconds(self, work: Work, shape: Shape) -> float:
        """The price of one step and its repeats, for a subclass that is not linear to override."""
        return self.seconds(work)

    def prefill_seconds(self, tokens: int, context: int) -> float:
        """One step that computes the last `tokens` of a lone prompt of `context`."""
        pairs = (tokens - 1) * (context - tokens) + tokens * (tokens - 1) // 2
        work = Work(1, tokens, 1, context, pairs)
        return self.step_seconds(work, Shape(1, tokens, [(tokens, context)]))

    @classmethod
    def fit(cls, timings: Sequence[tuple[Work, float]], origin: str, kv_tokens: int) -> "CostModel":
        """Non-negative prices, by least squares on relative errors that count by their duration."""
        from scipy.optimize import nnls

        weighted = np.array([np.array(astuple(work)) / seconds**0.5 for work, seconds in timings])
        weighted[:, -1] *= -1  # a saving
        step, token, sample, key, pair, overlap = (
            float(f"{price:.4g}")
            for price in nnls(weighted, np.sqrt([seconds for _, seconds in timings]))[0]
        )
        return cls(
            origin=origin,
            step_s=step,
            token_s=token,
            sample_s=sample,
            key_s=key,
            pair_s=pair,
            overlap_s=overlap,
            kv_tokens=kv_tokens,
        )
