"""The plain paths, for models that cannot use our attention: padded batches, their own forward."""

import inspect
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from lpp.scheduling import Request, Step


def _pad(rows: list[list[int]], side: str, device: torch.device) -> Tensor:
    tensors = [torch.tensor(row) for row in rows]
    return pad_sequence(tensors, batch_first=True, padding_side=side).to(device)


class UncachedModel:
    """Computes every token again in every step: slow, but right for any causal model."""

    def __init__(self, model: Any) -> None:
        self.model = model

    def __call__(self, step: Step) -> Tensor:
        logits = [
            self.model(torch.tensor([r.tokens], device=self.model.device), use_cache=False).logits[
                0, -1
            ]
            for r in step.sampled()
        ]
        return torch.stack(logits) if logits else torch.empty(0)


@dataclass
class _Cohort:
    """Requests that were prefilled together, and so share a transformers cache."""

    sizes: dict[Request, int]  # the tokens cached for each row
    mask: Tensor
    state: dict[str, Any]  # the cache, under the name that this model gives it


class PaddedModel:
    """Left-padded batches. A request whose cache is gone is simply prefilled again."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self._accepted = inspect.signature(model.forward).parameters
        self._cohorts: list[_Cohort] = []

    def __call__(self, step: Step) -> Tensor:
        sampled = step.sampled()
        todo, logits = set(sampled), dict[Request, Tensor]()
        cohorts, self._cohorts = self._cohorts, []
        for cohort in cohorts:
            rows = {
                row: request
                for row, (request, size) in enumerate(cohort.sizes.items())
                if request in todo and len(request.tokens) == size + 1
            }
            if rows:
                logits |= self._decode(cohort, rows)
        if fresh := [request for request in sampled if request not in logits]:
            device = self.model.device
            mask = _pad([[1] * len(r.tokens) for r in fresh], "left", device)
            logits |= self._run(fresh, _pad([r.tokens for r in fresh], "left", device), mask, {})
        return torch.stack([logits[request] for request in sampled]) if sampled else torch.empty(0)

    def _decode(self, cohort: _Cohort, rows: dict[int, Request]) -> dict[Request, Tensor]:
        kept = cohort.mask.new_tensor(list(rows))
        if len(rows) < len(cohort.sizes):
            for cache in cohort.state.values():
                cache.reorder_cache(kept)
        tokens = kept.new_tensor([request.tokens[-1:] for request in rows.values()])
        mask = torch.cat([cohort.mask[kept], torch.ones_like(tokens)], dim=1)
        return self._run(list(rows.values()), tokens, mask, cohort.state)

    def _run(
        self, requests: list[Request], tokens: Tensor, mask: Tensor, state: dict[str, Any]
    ) -> dict[Request, Tensor]:
        positions = (mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        wanted = {"position_ids": positions, "logits_to_keep": 1}
        options = {name: value for name, value in wanted.items() if name in self._accepted}
        output = self.model(
            input_ids=tokens, attention_mask=mask, use_cache=True, **options, **state
        )
        state = {name: value for name, value in output.items() if name != "logits"}
        self._cohorts.append(_Cohort({r: len(r.tokens) for r in requests}, mask, state))
        return dict(zip(requests, output.logits[:, -1], strict=True))


class UnpaddedModel:
    """Each request alone, with a cache of its own: the very calls that `generate` would make."""

    def __init__(self, model: Any, attention: str | None = None) -> None:
        """`attention` is the model's own, if it now has ours."""
        self.model, self._attention = model, attention
        self._own: dict[Request, PaddedModel] = {}
        self._dynamic = [m for m in model.modules() if getattr(m, "rope_type", None) == "dynamic"]
        # Phi's `generate` computes all keys again once its positions are rescaled.
        self._rescaled_at = getattr(model.config, "original_max_position_embeddings", None)

    def __call__(self, step: Step) -> Tensor:
        self._own = {r: self._own.get(r) or PaddedModel(self.model) for r in step.sampled()}
        before = self.model.config._attn_implementation
        self.model.set_attn_implementation(self._attention or before)
        try:
            logits = [self._one(request) for request in self._own]
        finally:
            self.model.set_attn_implementation(before)
        return torch.cat(logits) if logits else torch.empty(0)

    def _one(self, request: Request) -> Tensor:
        if len(request.tokens) - 1 == self._rescaled_at:
            self._own[request] = PaddedModel(self.model)
        logits = self._own[request](Step([request], [request.pending]))
        origin = torch.zeros(1, 1, dtype=torch.long, device=logits.device)
        for rope in self._dynamic:  # it would keep this request's scale for the next
            rope(logits, origin)
        return logits
