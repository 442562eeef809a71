"""The training loop of the predictors that tune a transformer.

torch is imported where it is used: every config names `lora`, and many runs never need it.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tqdm import tqdm

from lpp.perception.predictor import Log, Predictor
from lpp.scheduling.blocks import common
from lpp.settings import Count, Positive, Share, settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

logger = logging.getLogger(__name__)

T = TypeVar("T")
Example = tuple[list[int], T]  # tokens, and what to learn from them

_MICRO_BATCH_TOKENS = 2048  # bounds the activations, whatever the batch size


@settings
class Tuned(Predictor):
    """The defaults are the paper's."""

    epochs: Count = 3
    batch_size: Count = 32
    learning_rate: Positive = 2e-5

    def tune(
        self,
        model: nn.Module,
        examples: Sequence[Example[T]],
        loss: Callable[[Sequence[Example[T]]], Tensor],
        seed: int,
        log: Log,
    ) -> None:
        """AdamW on a cosine schedule. `loss` is a mean over its examples.

        A twentieth of the examples is held out, and scored after each epoch.
        """
        import torch
        from transformers import get_cosine_schedule_with_warmup

        rng = random.Random(seed)
        shuffled = rng.sample(examples, len(examples))
        split = min(256, len(shuffled) // 20)
        held_out, train = shuffled[:split], shuffled[split:]
        parameters = [p for p in model.parameters() if p.requires_grad]
        optimizer = torch.optim.AdamW(parameters, self.learning_rate, weight_decay=0, fused=True)
        steps = self.epochs * -(-len(train) // self.batch_size)
        schedule = get_cosine_schedule_with_warmup(optimizer, int(0.03 * steps), steps)

        def mean_loss(batch: Sequence[Example[T]]) -> float:
            total, size = (
                0.0,
                max(1, _MICRO_BATCH_TOKENS // max(len(tokens) for tokens, _ in batch)),
            )
            for i in range(0, len(batch), size):
                part = loss(batch[i : i + size]) * len(batch[i : i + size]) / len(batch)
                if part.requires_grad:
                    part.backward()
                total += part.item()
            return total

        with tqdm(desc="Training", total=steps, unit="step") as progress:
            for epoch in range(1, self.epochs + 1):
                model.train()
                for batch in _batches(train, self.batch_size, rng):
                    log({"loss": mean_loss(batch), "learning_rate": schedule.get_last_lr()[0]})
                    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                    optimizer.step()
                    optimizer.zero_grad()
                    schedule.step()
                    progress.update()
                model.eval()
                if held_out:
                    with torch.no_grad():
                        score = mean_loss(sorted(held_out, key=lambda example: len(example[0])))
                    log({"epoch": epoch, "held_out_loss": score})
                    progress.clear()
                    logger.info("Epoch %d: held-out loss %.3f", epoch, score)


@settings
class LoraTuned(Tuned):
    rank: Count = 8
    alpha: Count = 16
    dropout: Share = 0.05

    def with_lora(self, seed: int, **options: Any) -> Any:
        """The engine's model as transformers loads it, with a new adapter on its attention."""
        import torch

        from lpp.engine.loading import (
            import_bitsandbytes,
            load_model,
            pick_device,
            repacking_layers,
        )

        import_bitsandbytes()  # as peft would
        from peft import LoraConfig, get_peft_model

        self.engine.unload()  # so that memory holds one copy of the model
        model = load_model(self.engine.model, pick_device(self.engine.spec.device))
        if model.device.type == "cpu":
            model.set_attn_implementation("eager")  # on short rows, its backward pass is far faster
        for layer in repacking_layers(model):
            layer.support_avx512bf16_for_cpu = False  # or gradients through it would then be lost
        # Other architectures get peft's choice, which is their equivalent.
        named = any(name.endswith(".q_proj") for name, _ in model.named_modules())
        targets = ["q_proj", "v_proj"] if named else None
        config = LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            lora_dropout=self.dropout,
            target_modules=targets,
            task_type="CAUSAL_LM",
            **options,
        )
        torch.manual_seed(seed)
        return get_peft_model(model, config)

    @staticmethod
    def save_lora(model: Any, folder: Path) -> None:
        """peft's own format, in half the size."""
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.half()
        model.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # an unfilled model card


def padded(rows: Sequence[list[int]], device: torch.device, value: int = 0) -> Tensor:
    """Padded on the right, where a causal model needs no mask."""
    import torch

    width = max(map(len, rows))
    return torch.tensor([[*row, *[value] * (width - len(row))] for row in rows], device=device)


def final_states(model: Any, rows: Sequence[list[int]], start: int) -> Tensor:
    """The last hidden states of `rows` from position `start` on, padded on the right.

    The chat template's prefix is a third of a short row, so it is computed once for the batch.
    """
    from lpp.engine.fused import FAMILIES

    decoder, device = model.get_decoder(), model.device
    shared, cache = 0, {}
    if model.config.model_type in FAMILIES and len(rows) > 1:
        shared = min(start, *(common(rows[0], row) for row in rows[1:]))
    if shared:
        *_, (name, prefix) = decoder(padded([rows[0][:shared]], device), use_cache=True).items()
        prefix.batch_repeat_interleave(len(rows))
        cache = {name: prefix}  # the name differs between versions of transformers
    inputs = padded([row[shared:] for row in rows], device)
    return decoder(inputs, use_cache=bool(shared), **cache).last_hidden_state[:, start - shared :]


def _batches(examples: list[Example[T]], size: int, rng: random.Random) -> list[list[Example[T]]]:
    """Random batches of about equal lengths, so that little is padding."""
    ordered = sorted(examples, key=lambda example: len(example[0]) * rng.uniform(0.95, 1.05))
    batches = [ordered[i : i + size] for i in range(0, len(ordered), size)]
    return rng.sample(batches, len(batches))
