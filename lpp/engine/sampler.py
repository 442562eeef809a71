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
    if not requests:
        return []
    if (
        logits.is_cpu
        and logits.dtype == torch.float32
        and not any(r.params.temperature for r in requests)
    ):
        return logits.numpy().argmax(1).tolist()
    if spare := -logits.shape[1] % GROUP:
        logits = F.pad(logits, (0, spare), value=-torch.inf)
    groups = logits.view(len(logits), -1, GROUP)
    # Below this a temperature is greedy in all but overflow.
    drawn = [row for row, request in enumerate(requests) if request.params.temperature > 1e-5]
    if len(drawn) == len(requests):
        return _in_slices(groups, requests).tolist()
    best = groups.amax(2).argmax(1)
    tokens = best * GROUP + groups[torch.arange(len(groups)), best].argmax(1)
    if drawn:
        tokens[drawn] = _in_slices(groups[drawn], [requests[row] for row in drawn])
    return tokens.tolist()


def _in_slices(groups: Tensor, requests: list[Request]) -> Tensor:
    # A slice's several passes stay in a CPU's cache.
    size = 32 if groups.is_cpu else len(groups)
    starts = range(0, len(groups), size)
    return torch.cat([_draw(groups[i : i + size], requests[i : i + size]) for i in starts])


def _draw(groups: Tensor, requests: list[Request]) -> Tensor:
    temperatures = torch.tensor([r.params.temperature for r in requests], device=groups.device)
    scaled = groups.flatten(1).to(torch.float32, copy=True).div_(temperatures[:, None])
    probs = scaled.softmax(1)
    _truncate(probs, requests)
    probs = probs.view(groups.shape)
    # The largest probability over exponential noise is the Gumbel-max choice.
    noise = _exponential(requests, groups.shape[1] + GROUP).to(groups.device)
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
