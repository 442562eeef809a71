"""The paper's method: a LoRA adapter that makes the model reply with its response's length."""

import math
from collections.abc import Sequence
from pathlib import Path

import torch
import torch.nn.functional as F

from lpp.data.records import Prompt, Query
from lpp.engine.adapter import Adapter
from lpp.perception.predictor import Log, Predictor
from lpp.perception.prompting import ask, encode, first_number
from lpp.perception.tuning import Example, padded, save_lora, tune, with_lora
from lpp.scheduling import Forecast, SamplingParams
from lpp.settings import Count, Positive, Share, settings

REQUEST = "\n\nDo not answer. How many tokens would it take?"
_UNSCORED = -100


@settings
class Lora(Predictor):
    """The defaults are the paper's. Targets are rounded up to a multiple of `cell`."""

    cell: Count = 50
    rank: Count = 8
    alpha: Count = 16
    dropout: Share = 0.05
    epochs: Count = 3
    batch_size: Count = 32
    learning_rate: Positive = 2e-5

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        torch.manual_seed(seed)
        model = with_lora(self.engine, self.rank, self.alpha, self.dropout, task_type="CAUSAL_LM")

        def loss(batch: Sequence[Example[int]]) -> torch.Tensor:
            # Labels go by position, never by token id: the end token may also be the pad token.
            labels = [[_UNSCORED] * (start - 1) + tokens[start:] for tokens, start in batch]
            targets = padded(labels, model.device, _UNSCORED)[:, min(s for _, s in batch) - 1 :]
            inputs = padded([tokens[:-1] for tokens, _ in batch], model.device)
            kept = targets.shape[1]
            logits = model(input_ids=inputs, logits_to_keep=kept, use_cache=False).logits[:, -kept:]
            scored = targets != _UNSCORED
            return F.cross_entropy(logits[scored].float(), targets[scored], reduction="sum") / len(
                batch
            )

        tune(
            model,
            [self._example(query) for query in queries],
            loss,
            epochs=self.epochs,
            batch_size=self.batch_size,
            learning_rate=self.learning_rate,
            seed=seed,
            log=log,
        )
        save_lora(model, folder)

    def load(self, folder: Path) -> None:
        self._adapter = Adapter(folder)

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        runner = self.engine.runner
        requests = [encode(prompt, self.engine.tokenizer, REQUEST) for prompt in prompts]
        digits = len(self.engine.tokenizer.encode_text("8" * len(str(self.limit))))
        with runner.aside(), self._adapter.applied(runner.model):
            replies, work = ask(self.engine, requests, SamplingParams(max_tokens=digits))
        self.work += work
        return [Forecast.point(first_number(reply), self.limit) for reply in replies]

    def _example(self, query: Query) -> Example[int]:
        """The request with its reply, and where the reply starts."""
        tokenizer = self.engine.tokenizer
        request = encode(query.prompt, tokenizer, REQUEST)
        length = min(self.limit, math.ceil(self.label(query) / self.cell) * self.cell)
        return [*request, *tokenizer.encode_text(str(length)), *tokenizer.eos], len(request)
