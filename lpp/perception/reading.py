"""One pass of a language model over prompts, for its hidden states or its logits."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from tqdm import tqdm

from lpp.engine import Engine, Work, make_request, suited
from lpp.engine.backends import Backend, Replay
from lpp.engine.states import StateReader, decoder_layers
from lpp.errors import UserError
from lpp.scheduling import Continuous, Request, SamplingParams, Step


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

    layers = layers_at(engine, depths)
    work = _prefill(
        engine, rows, lambda real: StateReader(real, layers, receive, only_read=True), observed
    )
    return torch.stack([features[i] for i in range(len(rows))]), work


def read_logits(
    engine: Engine, rows: Sequence[list[int]], replies: list[int]
) -> tuple[Tensor, Work]:
    """For each row of tokens, the logit of each of `replies` as the token that follows."""
    logits = torch.empty(len(rows), len(replies))

    def forward(step: Step) -> list[int]:
        read = engine.runner.logits(step, replies)
        if ids := [request.id for request in step.sampled()]:
            logits[ids] = read
        return [0] * len(ids)

    return logits, _prefill(engine, rows, lambda _: Replay(forward, defaultdict(int)))


def _prefill(
    engine: Engine, rows: Sequence[list[int]], reader: Callable[[Backend], Backend],
    observed: Callable[[list[int]], int] = lambda _: 1,
) -> Work:  # fmt: skip
    """Run the rows on the backend that `reader` makes of the engine's. A row's id is its place."""
    requests, params = [], SamplingParams(max_tokens=1, seed=0)
    for i, tokens in enumerate(rows):
        requests.append(make_request(i, tokens, params))
        requests[-1].observed = max(1, min(len(tokens), observed(tokens)))
    requests.sort(key=lambda request: request.tokens)  # so that shared prefixes meet

    with engine.runner.aside():
        job = engine.job(suited(Continuous(), engine.paged))
        job.backend = reader(job.backend)
        reading = job.run(requests)
        for request in tqdm(
            reading, "Reading prompts", len(requests), leave=False, disable=len(requests) <= 1024
        ):
            if request.error:
                raise UserError(f"{engine.model.name} cannot read a prompt: {request.error}")
    return job.work
