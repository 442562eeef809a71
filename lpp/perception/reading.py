"""One pass of a language model over prompts, for its hidden states or its logits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lpp.engine import Capacity, Core, Engine, Work, answers, make_request
from lpp.engine.backends import Backend, Replay
from lpp.engine.engine import default_policy
from lpp.engine.states import StateReader, decoder_layers
from lpp.errors import UserError
from lpp.scheduling import Request, SamplingParams, Step


def layers_at(engine: Engine, depths: Sequence[float]) -> list[nn.Module]:
    """The layers at these shares of the model's depth, lowest first."""
    if not engine.runner.paged:
        raise UserError(
            f"{engine.model.name} runs on the padded path, whose states cannot be read; "
            "set predictor.reader to a Llama, Mistral or Qwen model"
        )
    layers = decoder_layers(engine.runner.model)
    return [layers[i] for i in sorted({max(0, round(d * len(layers)) - 1) for d in depths})]


def read_features(
    engine: Engine, rows: Sequence[list[int]], depths: Sequence[float],
    observed: Callable[[list[int]], int], pool: Callable[[Tensor], Tensor],
) -> tuple[Tensor, Work]:  # fmt: skip
    """For each row of tokens, `pool` of the states of its last `observed(tokens)` tokens."""
    features: dict[int, Tensor] = {}

    def receive(done: list[Request], states: list[Tensor]) -> None:
        features.update(
            (request.id, pool(s).cpu()) for request, s in zip(done, states, strict=True)
        )

    layers, side = layers_at(engine, depths), engine.runner.side_executor()
    reader = StateReader(Replay(side.forward), layers, receive, observed, only_read=True)
    work = _prefill(engine, rows, reader, side.capacity)
    return torch.stack([features[i] for i in range(len(rows))]), work


def read_logits(
    engine: Engine, rows: Sequence[list[int]], replies: list[int]
) -> tuple[Tensor, Work]:
    """For each row of tokens, the logit of each of `replies` as the token that follows."""
    logits, side = torch.empty(len(rows), len(replies)), engine.runner.side_executor()

    def forward(step: Step) -> list[int]:
        read = side.logits(step, replies)
        if ids := [request.id for request in step.sampled()]:
            logits[ids] = read
        return [0] * len(ids)

    return logits, _prefill(engine, rows, Replay(forward), side.capacity)


def _prefill(
    engine: Engine, rows: Sequence[list[int]], reader: Backend, capacity: Capacity
) -> Work:
    """A row's id is its place."""
    params = SamplingParams(max_tokens=1, seed=0)
    requests = [make_request(i, tokens, params) for i, tokens in enumerate(rows)]
    requests.sort(key=lambda request: request.tokens)  # so that shared prefixes meet
    core, quiet = Core(default_policy(engine.paged), reader, capacity), len(rows) <= 1024
    for request in tqdm(
        answers(core, requests), "Reading prompts", len(rows), False, disable=quiet
    ):
        if request.error:
            raise UserError(f"{engine.model.name} cannot read a prompt: {request.error}")
    return core.work
