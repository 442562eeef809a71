"""The training loop of the predictors that tune a transformer.

torch is imported where it is used: every config names `lora`, and many runs never need it.
"""

from __future__ import annotations

import logging
import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tqdm import tqdm

from lpp.perception.predictor import Log, Predictor
from lpp.scheduling.blocks import common
from lpp.settings import Count, Positive, Share, settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

logger = logging.getLogger(__name__)

type Example[T] = tuple[list[int], T]  # tokens, and what to learn from them

_LOSS_SCALE = (
    1024.0  # to start from; torch's own would overflow, and lose a short run's first steps
)


@settings
class Tuned(Predictor):
    """The defaults are the paper's."""

    epochs: Count = 3
    batch_size: Count = 32
    learning_rate: Positive = 2e-5

    def tune[T](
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

        # In float16, small gradients round to zero unless the loss is scaled up.
        half = any(p.dtype == torch.float16 for p in model.parameters())
        scaler = torch.amp.GradScaler(parameters[0].device.type, _LOSS_SCALE, enabled=half)
        micro_tokens = _fit_memory(model, examples, loss)

        def mean_loss(batch: Sequence[Example[T]]) -> float:
            total, size = 0.0, max(1, micro_tokens // max(len(tokens) for tokens, _ in batch))
            for i in range(0, len(batch), size):
                part = loss(batch[i : i + size]) * len(batch[i : i + size]) / len(batch)
                if part.requires_grad:
                    scaler.scale(part).backward()
                total += part.item()
            return total

        with tqdm(desc="Training", total=steps, unit="step", disable=steps < 10) as progress:
            for epoch in range(1, self.epochs + 1):
                model.train()
                for batch in _batches(train, self.batch_size, rng):
                    log({"loss": mean_loss(batch), "learning_rate": schedule.get_last_lr()[0]})
                    scaler.unscale_(optimizer)
                    torch.nn.utils.clip_grad_norm_(parameters, 1.0)
                    scaler.step(optimizer)
                    scaler.update()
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
    modules: ClassVar[tuple[str, ...]] = ("q_proj", "v_proj")  # adapted, by Llama's names
    frozen_share: ClassVar[float] = 0.0  # of the layers, the lowest, that get no adapter

    rank: Count = 8
    alpha: Count = 16
    dropout: Share = 0.05

    def load(self, folder: Path) -> None:
        from lpp.model.adapter import Adapter

        self.adapter = Adapter(folder)

    def with_lora(self, seed: int, **options: Any) -> Any:
        """The engine's model as transformers loads it, with a new adapter."""
        import torch

        from lpp.model.budget import usable_memory
        from lpp.model.device import pick_device
        from lpp.model.fused import can_fuse
        from lpp.model.loading import (
            count_parameters,
            import_bitsandbytes,
            load_model,
            repacking_layers,
        )
        from lpp.model.precision import for_generating, has_own_products

        import_bitsandbytes()  # as peft would
        from peft import LoraConfig, get_peft_model

        self.engine.unload()  # so that memory holds one copy of the model
        spec, device = self.engine.model, pick_device(self.engine.spec.device)
        # Our kernels hold each weight three times: as loaded, packed, and packed transposed.
        fast = (
            not spec.uses_bitsandbytes
            and has_own_products(spec, device.type)
            and 3 * 4 * count_parameters(spec) < usable_memory(device)
        )
        model = load_model(for_generating(spec, device.type) if fast else spec, device)
        if model.device.type == "cpu":
            model.set_attn_implementation("eager")  # on short rows, its backward pass is far faster
        for layer in repacking_layers(model):
            layer.support_avx512bf16_for_cpu = False  # or gradients through it would then be lost
        # Other architectures get peft's choice, which is their equivalent.
        named = any(name.endswith(".q_proj") for name, _ in model.named_modules())
        targets = list(self.modules) if named else None
        if named and self.frozen_share:
            depth = model.config.get_text_config().num_hidden_layers
            options["layers_to_transform"] = list(range(int(self.frozen_share * depth), depth))
        config = LoraConfig(
            r=self.rank,
            lora_alpha=self.alpha,
            lora_dropout=self.dropout,
            target_modules=targets,
            task_type="CAUSAL_LM",
            **options,
        )
        torch.manual_seed(seed)
        adapted = get_peft_model(model, config)
        if fast and can_fuse(model):
            from lpp.model.trainable import PackedDecoder

            adapted.packed = PackedDecoder(model)
        return adapted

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
    from lpp.model.fused import FAMILIES

    decoder, device = model.get_decoder(), model.device
    shared, cache = min(start, *(common(rows[0], row) for row in rows)), {}
    if packed := getattr(model, "packed", None):
        return packed(rows, shared, start)
    # Checkpointed layers keep no cache.
    if model.config.model_type not in FAMILIES or len(rows) == 1 or decoder.gradient_checkpointing:
        shared = 0
    if shared:
        *_, (name, prefix) = decoder(padded([rows[0][:shared]], device), use_cache=True).items()
        prefix.batch_repeat_interleave(len(rows))
        cache = {name: prefix}  # the name differs between versions of transformers
    inputs = padded([row[shared:] for row in rows], device)
    return decoder(inputs, use_cache=bool(shared), **cache).last_hidden_state[:, start - shared :]


def last_states(model: Any, rows: Sequence[list[int]]) -> Tensor:
    """The last hidden state of each row's last token."""
    first = min(map(len, rows)) - 1
    return final_states(model, rows, first)[range(len(rows)), [len(r) - 1 - first for r in rows]]


def _fit_memory[T](
    model: nn.Module, examples: Sequence[Example[T]], loss: Callable[[Sequence[Example[T]]], Tensor]
) -> int:
    """The tokens in a micro-batch. It switches checkpointing on if no less would do."""
    from lpp.model.budget import usable_memory
    from lpp.perception.activations import micro_batch, saved_bytes

    longest = max(examples, key=lambda example: len(example[0]))
    size, device = len(longest[0]), next(model.parameters()).device
    token_bytes = saved_bytes(model.train(), lambda: loss([longest])) / size
    fitted = micro_batch(usable_memory(device), token_bytes, size)
    if fitted.checkpointing:
        logger.info("Memory is short, so activations are computed twice, and training is slower")
        inner: Any = next(m for m in model.modules() if hasattr(m, "gradient_checkpointing_enable"))
        inner.gradient_checkpointing_enable({"use_reentrant": False})
    return fitted.tokens


def _batches[T](
    examples: list[Example[T]], size: int, rng: random.Random
) -> list[list[Example[T]]]:
    """Random batches of about equal lengths, so that little is padding."""
    ordered = sorted(examples, key=lambda example: len(example[0]) * rng.uniform(0.95, 1.05))
    batches = [ordered[i : i + size] for i in range(0, len(ordered), size)]
    return rng.sample(batches, len(batches))
