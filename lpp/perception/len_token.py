"""The paper's "[LEN] token": the model is tuned to give the length at an added token."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from lpp.data.records import Prompt, Query
from lpp.errors import UserError
from lpp.perception.predictor import Log
from lpp.perception.prompting import encode
from lpp.perception.reading import read_features
from lpp.perception.tuning import Example, LoraTuned, last_states
from lpp.scheduling import Forecast
from lpp.settings import settings

_FILE = "token.safetensors"


@settings
class LenToken(LoraTuned):
    """[LEN] has an embedding of its own. It borrows the id of the vocabulary's last token, so that
    the model that generates needs no larger table."""

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        model = self.with_lora(seed)
        if not hasattr(model.get_decoder(), "norm"):
            raise UserError("len_token needs a model laid out like Llama, Mistral or Qwen")
        table = model.get_input_embeddings().weight
        own = nn.ParameterDict(
            {
                "embedding": table.detach().float().mean(0),
                "weight": torch.zeros(table.shape[1], device=table.device),
                "bias": torch.tensor(0.3, device=table.device),
            }
        )

        def loss(batch: Sequence[Example[float]]) -> Tensor:
            rows, shares = zip(*batch, strict=True)
            states = last_states(model, rows)
            return F.l1_loss(_share(states, own), torch.tensor(shares, device=states.device))

        examples = [(self._encode(q.prompt, model), self.label(q) / self.limit) for q in queries]
        with _embedding(model, own):
            self.tune(nn.ModuleList([model, own]), examples, loss, seed, log)
        self.save_lora(model, folder)
        save_file({key: value.detach().cpu() for key, value in own.items()}, folder / _FILE)

    def load(self, folder: Path) -> None:
        super().load(folder)
        self._own = load_file(folder / _FILE)

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        model = self.engine.runner.model
        own = {key: value.to(model.device) for key, value in self._own.items()}
        rows, norm = [self._encode(prompt, model) for prompt in prompts], model.get_decoder().norm
        with torch.no_grad(), self.adapter.applied(model), _embedding(model, own):
            shares, work = read_features(
                self.engine, rows, [1.0], lambda _: 1, lambda s: _share(norm(s[0, 0]), own)
            )
        self.work += work
        return self.from_shares(shares.tolist())

    def _encode(self, prompt: Prompt, model: Any) -> list[int]:
        last = model.get_input_embeddings().num_embeddings - 1
        tokens = encode(prompt, self.engine.tokenizer)
        return [*(token for token in tokens if token != last), last]


def _share(states: Tensor, own: Any) -> Tensor:
    """The length as a share of the limit."""
    return 4 * F.normalize(states.float(), dim=-1) @ own["weight"] + own["bias"]


def _embedding(model: Any, own: Any) -> RemovableHandle:
    def swap(table: Any, inputs: tuple[Tensor], output: Tensor) -> Tensor:
        is_len = inputs[0][..., None] == table.num_embeddings - 1
        return torch.where(is_len, own["embedding"].to(output.dtype), output)

    return model.get_input_embeddings().register_forward_hook(swap)
