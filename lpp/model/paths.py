"""The check at load: take the fastest path that gives the untouched model's own logits."""

import gc
import logging
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from lpp.errors import UserError
from lpp.model.device import TOLERANCE, triton_fault
from lpp.model.fused import can_fuse, fuse
from lpp.model.graphs import GraphedModel
from lpp.model.kernels import fast_kernels
from lpp.model.kernels.plain import Kernels
from lpp.model.padded import PaddedModel, UncachedModel, UnpaddedModel
from lpp.model.paged import PagedModel
from lpp.model.positions import counts_its_own
from lpp.model.reference import own_logits
from lpp.scheduling import BlockPool, Request, Step

log = logging.getLogger(__name__)

# Two prompts that share one block and part of the next, and then decode.
_PROMPTS, _SHARED, _DECODES, _KV_TOKENS = (37, 23), 19, 2, 256
_W8A8_TOLERANCE = 0.25


class ModelPath(Protocol):
    model: Any

    def __call__(self, step: Step) -> Tensor:
        """Logits for the step's sampled requests."""


def _fused(model: Any, kind: type[PagedModel], w8a8: bool = False) -> PagedModel:
    kernels: Any = fast_kernels(model.device, model.dtype, w8a8)
    if model.device.type == "cpu" and kernels.can_record(model.config):
        from lpp.model.recorded import RecordedModel

        kind = RecordedModel
    fuse(model, kernels)
    return kind(model, kernels, _KV_TOKENS)


PATHS: dict[str, Callable[[Any], ModelPath]] = {
    "graphed": lambda model: _fused(model, GraphedModel),
    "fused": lambda model: _fused(model, PagedModel),
    "paged": lambda model: PagedModel(model, fast_kernels(model.device, model.dtype), _KV_TOKENS),
    "paged, plain kernels": lambda model: PagedModel(model, Kernels(), _KV_TOKENS),
    "padded": PaddedModel,
    "unpadded": UnpaddedModel,
}
_FUSING = ("graphed", "fused")


class Reference:
    """The untouched model's logits, for the paths that are then built on it to be held to."""

    def __init__(self, model: Any, w8a8: bool = False) -> None:
        self._texts = _probe_texts(model.get_input_embeddings().num_embeddings)
        with torch.inference_mode():
            self._logits = [own_logits(model, text) for text in self._texts]
        if any(logits.isnan().any() for logits in self._logits):
            raise UserError(f"the model's logits are not numbers in {model.dtype}; try float32")
        quantized = getattr(model, "is_quantized", False)
        own = TOLERANCE[torch.bfloat16 if quantized else model.dtype]
        self._tolerance = _W8A8_TOLERANCE if w8a8 else own

    def check(self, path: ModelPath) -> float:
        """The relative error of the path's logits, which must be within the tolerance."""
        if not (error := _error(path, self._texts, self._logits)) <= self._tolerance:
            raise ArithmeticError(f"its logits are off by {error:.1%}")
        return error


def paths_for(model: Any, device: torch.device) -> list[str]:
    """Those that are worth trying, the fastest first."""
    if counts_its_own(model.config.get_text_config()):
        return ["unpadded"]
    unfit = set() if can_fuse(model) else set(_FUSING)
    if device.type != "cuda":
        unfit.add("graphed")
    return [name for name in PATHS if name not in unfit]


def w8a8_path(model: Any) -> tuple[str, ModelPath]:
    """No other path could stand in for it, since answers are stored under its name."""
    reference = Reference(model, w8a8=True)
    try:
        reference.check(path := _fused(model, PagedModel, w8a8=True))
    except ArithmeticError as failure:
        raise UserError(f"this model cannot run in w8a8, as {failure}; try llm_int8") from None
    return "fused", path


def choose_path(load: Callable[[], Any]) -> tuple[str, ModelPath]:
    """`load` is called again whenever a failed path has left the model transformed."""
    model = load()
    attention, reference = model.config._attn_implementation, Reference(model)
    names = paths_for(model, model.device)
    if names == ["unpadded"]:
        log.warning("This model must answer one prompt at a time, so it will be slower")
    if model.device.type == "cuda" and (fault := triton_fault()):
        log.warning("The fast GPU kernels cannot run, so this will be far slower. %s", fault)
        names = [name for name in names if name not in (*_FUSING, "paged")]

    for name in names:
        try:
            path = PATHS[name](model)
            reference.check(path)
            return name, path
        except Exception as failure:  # whatever stops a fast path, the next one may still run
            reason = " ".join(str(failure).split())[:200]
        log.warning("This model cannot take the %s path, so it will be slower: %s", name, reason)
        if name in _FUSING:
            model = path = None  # type: ignore[assignment]
            gc.collect()
            model = load()
        elif model.config._attn_implementation != attention:
            model.set_attn_implementation(attention)
    return "uncached", UncachedModel(model)


def _probe_texts(vocab_size: int) -> list[list[int]]:
    # Low ids are common tokens, whose logits are least disturbed by rounding.
    generator = torch.Generator().manual_seed(0)
    high = min(vocab_size, 1000)
    first, second = (
        torch.randint(high // 3, high, (size + _DECODES,), generator=generator).tolist()
        for size in _PROMPTS
    )
    return [first, first[:_SHARED] + second[_SHARED:]]


@torch.inference_mode()
def _error(path: ModelPath, texts: list[list[int]], expected: list[Tensor]) -> float:
    pool = BlockPool(_KV_TOKENS)
    requests = [Request(i, text[:-_DECODES], _DECODES) for i, text in enumerate(texts)]
    got, wanted = [], []
    for _ in range(1 + _DECODES):
        step = Step()
        for request in requests:
            if not request.blocks:
                pool.admit(request)
            pool.extend(request, request.pending)
            step.add(request, request.pending)
        step.copies = pool.end_step()
        got.append(path(step).clone())
        for request, text, logits in zip(requests, texts, expected, strict=True):
            request.computed = len(request.tokens)
            wanted.append(logits[request.computed - 1])
            request.tokens = text[: request.computed + 1]
    a, b = (
        x.float() - x.float().mean(1, keepdim=True) for x in (torch.cat(got), torch.stack(wanted))
    )
    return float((a - b).norm() / b.norm())
