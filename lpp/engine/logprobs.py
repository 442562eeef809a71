"""Log probabilities, from logits that no rule or temperature has touched."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from lpp.engine.sampler import grouped, slices
from lpp.scheduling.sampling import Logprob, Logprobs


def logprobs(
    logits: Tensor, tokens: list[int], counts: list[int], text: Callable[[int], str]
) -> Iterator[Logprobs]:
    """For each row: its token, and then its `count` likeliest ones."""
    for part in slices(logits):
        rows, chosen = logits[part].float(), tokens[part]
        values, ids = _top(rows, max(1, *counts[part]))
        # Every term is then at most 1. torch's own logsumexp would search for the peak again.
        total = values[:, :1] + (rows - values[:, :1]).exp_().sum(1, keepdim=True).log()
        own = rows[range(len(rows)), chosen]
        found = (own - total[:, 0]).tolist(), (values - total).tolist(), ids.tolist()
        for i, (token, count, logprob, tops, best) in enumerate(
            zip(chosen, counts[part], *found, strict=True)
        ):
            rank = 1 + (best.index(token) if token in best else int((rows[i] > own[i]).sum()))
            others = {id: Logprob(tops[j], j + 1, text(id)) for j, id in enumerate(best[:count])}
            yield {token: Logprob(logprob, rank, text(token))} | others


def _top(rows: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`rows.topk(count)`, several times faster: those can only be in the `count` best groups."""
    groups = grouped(rows)
    best = groups.amax(2).topk(min(count, groups.shape[1])).indices
    values, at = groups[torch.arange(len(rows))[:, None], best].flatten(1).topk(count)
    return values, best.gather(1, at // groups.shape[2]) * groups.shape[2] + at % groups.shape[2]
