"""Whether each engine's answers are the model's own."""

from dataclasses import replace
from itertools import accumulate, chain
from statistics import fmean
from typing import Any

from lpp.experiments.peers.peer import Workload
from lpp.experiments.run import Run
from lpp.model.device import pick_device

_CHECKED_PROMPT_TOKENS, _CHECKED_TOKENS = 600, 128  # of the first prompts, and of each answer


def right_tokens(
    run: Run, workload: Workload, answers: list[list[list[int]]]
) -> list[float | None]:
    """The share of each engine's tokens that transformers would have chosen, after the same text.

    Two right answers part for good at their first near tie, so they cannot simply be compared.
    """
    import torch

    from lpp.model.loading import load_model

    if workload.temperature:
        return [None] * len(answers)
    device = pick_device(run.config.engine.device)
    exact: Any = {"dtype": "float32"} if device.type == "cpu" else {}
    model = load_model(replace(run.config.model, **exact), device)
    count = 1 + sum(n < _CHECKED_PROMPT_TOKENS for n in accumulate(map(len, workload.prompts)))

    def right(prompt: list[int], response: list[int]) -> list[bool]:
        ids = torch.tensor([prompt + (response := response[:_CHECKED_TOKENS])], device=device)
        best = model(ids[:, :-1], logits_to_keep=len(response)).logits.argmax(2)
        return (best == ids[:, len(prompt) :])[0].tolist()

    with torch.inference_mode():
        return [fmean(chain(*map(right, workload.prompts[:count], each))) for each in answers]
