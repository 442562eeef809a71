"""Features from a frozen language model's hidden states."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lpp.engine import Engine, Work, make_request
from lpp.engine.states import StateReader, decoder_layers
from lpp.errors import UserError
from lpp.scheduling import Continuous, Request, SamplingParams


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

    requests, params = [], SamplingParams(max_tokens=1, seed=0)
    for i, tokens in enumerate(rows):
        requests.append(make_request(i, tokens, params))
        requests[-1].observed = max(1, min(len(tokens), observed(tokens)))
    requests.sort(key=lambda request: request.tokens)  # so that shared prefixes meet

    layers = layers_at(engine, depths)
    with engine.runner.aside():
        job = engine.job(Continuous())
        job.backend = StateReader(job.backend, layers, receive, only_read=True)
        reading = job.run(requests)
        for request in tqdm(
            reading, "Reading prompts", len(requests), leave=False, disable=len(requests) <= 1024
        ):
            if request.error:
                raise UserError(f"{engine.model.name} cannot read a prompt: {request.error}")
    return torch.stack([features[i] for i in range(len(rows))]), job.work
