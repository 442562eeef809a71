"""Sampling whose draws depend only on a request's seed and its position.

It is the Gumbel-max trick in two stages: a group of tokens, then a token in that group. That is
exact, needs a few hundred random numbers instead of one for each token, and, unlike inverting the
CDF, is changed by rounding only in a near tie.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from lpp.scheduling import Request

GROUP = 256
_SHORTLIST = 512  # top-p looks at this many tokens before it sorts them all


def sample(logits: Tensor, requests: list[Request]) -> list[int]:
    # Below this a temperature is greedy in all but overflow.
    drawn = [row for row, request in enumerate(requests) if request.params.temperature > 1e-5]
    if len(drawn) == len(requests):
        return _drawn(logits, requests)
    on_host = logits.is_cpu and logits.dtype == torch.float32  # where NumPy's is much the faster
    tokens = (logits.numpy() if on_host else logits).argmax(1).tolist()
    if drawn:
        for row, token in zip(
            drawn, _drawn(logits[drawn], [requests[i] for i in drawn]), strict=True
        ):
            tokens[row] = token
    return tokens


def grouped(logits: Tensor) -> Tensor:
    """[rows, groups, GROUP]"""
    if spare := -logits.shape[1] % GROUP:
        logits = F.pad(logits, (0, spare), value=-torch.inf)
    return logits.unflatten(1, (-1, GROUP))


def slices(logits: Tensor) -> list[slice]:
    """Of so few rows that several passes over them stay in a CPU's cache."""
    size = 32 if logits.is_cpu else max(1, len(logits))
    return [slice(i, i + size) for i in range(0, len(logits), size)]


def _drawn(logits: Tensor, requests: list[Request]) -> list[int]:
    parts = (_draw(grouped(logits[part]), requests[part]) for part in slices(logits))
    return [token for part in parts for token in part.tolist()]


def _draw(groups: Tensor, requests: list[Request]) -> Tensor:
    # First, so that a GPU is still at work on the step meanwhile.
    noise = _exponential(requests, groups.shape[1] + GROUP).to(groups.device)
    temperatures = torch.tensor([r.params.temperature for r in requests], device=groups.device)
    scaled = groups.flatten(1).to(torch.float32, copy=True).div_(temperatures[:, None])
    if any(r.params.min_p for r in requests):
        shares = torch.tensor([r.params.min_p for r in requests], device=groups.device)
        scaled.masked_fill_(scaled < (scaled.amax(1) + shares.log())[:, None], -torch.inf)
    probs = scaled.softmax(1)
    _truncate(probs, requests)
    probs = probs.view(groups.shape)
    # The largest probability over exponential noise is the Gumbel-max choice.
    group = (probs.sum(2) / noise[:, GROUP:]).argmax(1)
    return group * GROUP + (probs[torch.arange(len(probs)), group] / noise[:, :GROUP]).argmax(1)


def _truncate(probs: Tensor, requests: list[Request]) -> None:
    """Zero what top-k, and then top-p over the tokens left, would drop."""
    if all(r.params.top_k <= 0 and r.params.top_p == 1 for r in requests):
        return
    vocab = probs.shape[1]
    ks = [r.params.top_k if 0 < r.params.top_k < vocab else 0 for r in requests]
    k = torch.tensor(ks, device=probs.device)
    p = torch.tensor([r.params.top_p for r in requests], device=probs.device)
    floor, settled = _floor(probs, k, p, min(vocab, max(_SHORTLIST, *ks)))
    if not settled.all():
        rows = ~settled
        floor[rows], _ = _floor(probs[rows], k[rows], p[rows], vocab)
    probs.masked_fill_(probs < floor[:, None], 0)


def _floor(probs: Tensor, k: Tensor, p: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The least probability kept, and whether the `count` best tokens sufficed to find it."""
    top = probs.topk(count).values
    top = top * (torch.arange(count, device=top.device) < torch.where(k > 0, k, count)[:, None])
    mass = top.cumsum(1)
    wanted = p * torch.where(k > 0, mass[:, -1], 1)
    last = (mass < wanted[:, None]).sum(1, keepdim=True).clamp(max=count - 1)
    untouched = (k == 0) & (p == 1)
    floor = top.gather(1, last)[:, 0].masked_fill(untouched, 0)
    return floor, untouched | (mass[:, -1] >= wanted)


def _exponential(requests: list[Request], count: int) -> Tensor:
    """`count` draws for each request, from SplitMix64 on its seed and a counter."""
    seeds = np.array([request.seed for request in requests], np.uint64)[:, None]
    positions = np.array([request.generated for request in requests], np.uint64)[:, None]
    x: NDArray[Any] = (
        seeds + (positions * count + np.arange(count, dtype=np.uint64)) * 0x9E3779B97F4A7C15
    )
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    uniform = (((x ^ (x >> 31)) >> 12) + 0.5) / 2.0**52
    return torch.from_numpy(-np.log(uniform)).float()
