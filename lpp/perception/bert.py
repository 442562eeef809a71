"""A light BERT-class regressor, after the routing paper's: MiniLM, mean pooling and an MLP."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from transformers import AutoConfig, AutoModel, AutoTokenizer

from lpp.data.records import Prompt, Query
from lpp.engine import ModelSpec, Work
from lpp.model.device import pick_device, pick_dtype
from lpp.model.hub import fetching
from lpp.model.loading import pretrained
from lpp.perception.predictor import Log
from lpp.perception.prompting import as_text
from lpp.perception.tuning import Example, Tuned, padded
from lpp.scheduling import Forecast
from lpp.settings import settings

_MAX_TOKENS, _BATCH = 256, 64
_FILE = "regressor.safetensors"


class _Regressor(nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder
        self.head = nn.Sequential(
            nn.Linear(encoder.config.hidden_size, 256),
            nn.ReLU(),
            nn.LayerNorm(256),
            nn.Dropout(0.2),
            nn.Linear(256, 128),
            nn.ReLU(),
            nn.Linear(128, 1),
        )

    def forward(self, rows: Sequence[list[int]]) -> Tensor:
        """Lengths as shares of the limit."""
        device = self.encoder.device
        mask = padded([[1] * len(row) for row in rows], device)
        with torch.autocast(
            device.type, enabled=pick_dtype("auto", device) == torch.bfloat16, dtype=torch.bfloat16
        ):
            states = self.encoder(padded(rows, device), attention_mask=mask).last_hidden_state
        return self.head(F.normalize((states.float() * mask[..., None]).sum(1)))[:, 0]


@settings
class Bert(Tuned):
    """The whole encoder is tuned. It regresses on absolute error, where the routing paper sorts
    lengths into 20 buckets."""

    reads_with_model: ClassVar[bool] = False

    encoder: str = "sentence-transformers/all-MiniLM-L6-v2"

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        torch.manual_seed(seed)
        with fetching(self.encoder):
            self._tokenizer = AutoTokenizer.from_pretrained(self.encoder)
            model = _Regressor(pretrained(AutoModel, self.encoder, unused=("pooler.",)))
        model.to(pick_device(self.engine.spec.device))

        def loss(batch: Sequence[Example[float]]) -> Tensor:
            rows, shares = zip(*batch, strict=True)
            predicted = model(rows)
            return F.l1_loss(predicted, predicted.new_tensor(shares))

        rows = self._encode([as_text(query.prompt, self.engine) for query in queries])
        examples = [(row, self.label(q) / self.limit) for row, q in zip(rows, queries, strict=True)]
        self.tune(model, examples, loss, seed, log)
        save_model(model, str(folder / _FILE))
        model.encoder.config.save_pretrained(folder)
        self._tokenizer.save_pretrained(folder)

    def load(self, folder: Path) -> None:
        self._tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        self._model = _Regressor(AutoModel.from_config(config, trust_remote_code=False))
        load_model(self._model, folder / _FILE)
        self._model.to(pick_device(self.engine.spec.device)).eval()

    @torch.inference_mode()
    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        rows = self._encode([as_text(prompt, self.engine) for prompt in prompts])
        order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
        shares = torch.empty(len(rows))
        for batch in (order[i : i + _BATCH] for i in range(0, len(rows), _BATCH)):
            shares[batch] = self._model([rows[i] for i in batch]).cpu()
            self.work += Work(steps=1, tokens=len(batch) * len(rows[batch[-1]]))
        return self.from_shares(shares.tolist())

    def has_own_weights(self, model: ModelSpec) -> bool:
        return True

    def parameters(self) -> int:
        return self._model.encoder.num_parameters(exclude_embeddings=True)

    def _encode(self, texts: list[str]) -> list[list[int]]:
        return self._tokenizer(texts, truncation=True, max_length=_MAX_TOKENS).input_ids
