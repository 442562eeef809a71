"""What changes logits before the temperature does, in vLLM's order. Each rule works in place.

A rule reads only a request's own tokens, so preempting or resuming it changes nothing.
"""

from collections.abc import Callable, Collection, Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from lpp.scheduling import Request, SamplingParams


def has_rules(params: SamplingParams) -> bool:
    penalised = (
        params.repetition_penalty != 1 or params.frequency_penalty or params.presence_penalty
    )
    return bool(penalised or params.logit_bias or params.min_tokens or params.structured_outputs)


def apply_rules(logits: Tensor, requests: list[Request], eos: Collection[int]) -> None:
    """`logits` are contiguous float32."""
    flat, width = logits.view(-1), logits.shape[1]

    def places(tokens: Callable[[Request], Collection[int]]) -> tuple[Tensor, Tensor]:
        """Where each request's `tokens` are in `flat`, and the row of each."""
        each = list(map(tokens, requests))
        rows = np.repeat(np.arange(len(each)), list(map(len, each)))
        at = rows * width + np.fromiter(chain(*each), np.int64, len(rows))
        return torch.from_numpy(at).to(flat.device), torch.from_numpy(rows).to(flat.device)

    def values(name: str) -> Sequence[float]:
        return [getattr(request.params, name) for request in requests]

    if biases := [bias for r in requests for bias in (r.params.logit_bias or {}).values()]:
        flat[places(lambda r: r.params.logit_bias or ())[0]] += flat.new_tensor(biases)
    if any(values("min_tokens")):
        ends = places(
            lambda r: (*eos, *r.params.stop_token_ids) if r.generated < r.params.min_tokens else ()
        )
        flat[ends[0]] = -torch.inf
    # A token that occurs several times is assigned the same value each time, and so counts once.
    if any(penalty != 1 for penalty in values("repetition_penalty")):
        at, rows = places(lambda r: r.tokens if r.params.repetition_penalty != 1 else ())
        seen, penalty = flat[at], flat.new_tensor(values("repetition_penalty"))[rows]
        flat[at] = torch.where(seen > 0, seen / penalty, seen * penalty)
    if any(values("frequency_penalty")) or any(values("presence_penalty")):
        at, rows = places(lambda r: r.tokens[r.prompt_len :])
        flat.index_add_(0, at, -flat.new_tensor(values("frequency_penalty"))[rows])
        flat[at] -= flat.new_tensor(values("presence_penalty"))[rows]
