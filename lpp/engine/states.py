"""Reads the hidden states of prompts' last tokens, from the prefill that a job does anyway."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from lpp.engine.backends import Backend, Watcher
from lpp.engine.cost import Work
from lpp.scheduling import Request, Step

# Takes requests whose prefill has ended and, for each, states of [observed tokens, layers, width].
Receiver = Callable[[list[Request], list[Tensor]], None]


def decoder_layers(model: Any) -> nn.ModuleList:
    depth = model.config.get_text_config().num_hidden_layers
    return next(m for m in model.modules() if isinstance(m, nn.ModuleList) and len(m) == depth)


class _Enough(Exception):
    """Ends a forward pass after the last layer that is read."""


class StateReader(Watcher):
    """A backend that passes the outputs of `layers` to `receive`, for requests with no forecast.

    It reads a prompt's last `observed(tokens)` tokens. With `only_read`, the layers above are
    skipped, and the tokens that it returns mean nothing.
    """

    def __init__(
        self,
        backend: Backend,
        layers: Sequence[nn.Module],
        receive: Receiver,
        observed: Callable[[list[int]], int],
        only_read: bool = False,
    ) -> None:
        super().__init__(backend)
        self._layers, self._receive, self._observed = layers, receive, observed
        self._only_read = only_read
        self._partial: dict[Request, Tensor] = {}  # prefills that a chunk's end cut through

    def add(self, request: Request, length: int | None) -> None:
        super().add(request, length)
        request.observed = max(1, min(request.prompt_len, self._observed(request.tokens)))

    def remove(self, request: Request) -> None:
        super().remove(request)
        self._partial.pop(request, None)

    def run(self, step: Step, until: float) -> tuple[list[int], Work]:
        wanted: dict[Request, range] = {}
        at = 0
        for request, count in zip(step.requests, step.counts, strict=True):
            at += count
            if request.computed < request.prompt_len and request.forecast is None:
                seen = request.computed + count - (request.prompt_len - request.observed)
                if seen > 0:
                    wanted[request] = range(at - min(seen, count), at)
        if not wanted:
            return self.backend.run(step, until)

        rows = torch.tensor([row for span in wanted.values() for row in span])
        taken: list[Tensor] = []

        def take(_: nn.Module, __: Any, output: Tensor | tuple[Tensor]) -> None:
            taken.append((output[0] if isinstance(output, tuple) else output)[0][rows])
            if self._only_read and len(taken) == len(self._layers):
                raise _Enough

        with ExitStack() as hooks:
            for layer in self._layers:
                hooks.enter_context(layer.register_forward_hook(take))
            try:
                result = self.backend.run(step, until)
            except _Enough:
                result = [0] * len(step.sampled()), replace(Work.of(step), samples=0)

        pieces = torch.stack(taken, 1).split([len(span) for span in wanted.values()])
        for request, piece in zip(wanted, pieces, strict=True):
            earlier = self._partial.get(request, piece[:0])
            self._partial[request] = torch.cat([earlier, piece])[-request.observed :]
        if complete := [request for request in step.sampled() if request in wanted]:
            self._receive(complete, [self._partial.pop(request) for request in complete])
        return result
