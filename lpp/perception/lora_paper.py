"""The paper's exact recipe: a LoRA adapter makes the model write its response's length."""

import copy
import math
from collections.abc import Sequence
from pathlib import Path

from lpp.data.records import Prompt, Query
from lpp.perception.predictor import Log
from lpp.perception.prompting import ask, encode, first_number
from lpp.perception.tuning import Example, LoraTuned, final_states, padded
from lpp.scheduling import Forecast, SamplingParams
from lpp.settings import Count, settings

REQUEST = "\n\nDo not answer. How many tokens would it take?"
_UNSCORED = -100


@settings
class PaperLora(LoraTuned):
    """It learns one target, rounded up to a multiple of `cell`, and its greedy reply is read."""

    cell: Count = 50

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        import torch
        import torch.nn.functional as F

        from lpp.model.torch_private import cpu_has_bfloat16

        model = self.with_lora(seed)
        head = model.get_output_embeddings()
        if model.device.type == "cpu" and not cpu_has_bfloat16():
            head = copy.deepcopy(head).float()  # torch would emulate bfloat16, and slowly

        def loss(batch: Sequence[Example[int]]) -> torch.Tensor:
            # Labels go by position, never by token id: the end token may also be the pad token.
            first = min(start for _, start in batch)
            labels = [[_UNSCORED] * (start - first) + tokens[start:] for tokens, start in batch]
            targets = padded(labels, model.device, _UNSCORED)
            states = final_states(model, [tokens[:-1] for tokens, _ in batch], first - 1)
            scored = targets != _UNSCORED
            logits = head(states[scored].to(head.weight.dtype)).float()
            return F.cross_entropy(logits, targets[scored], reduction="sum") / len(batch)

        self.tune(model, [self.example(query) for query in queries], loss, seed, log)
        self.save_lora(model, folder)

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        requests = [encode(prompt, self.engine.tokenizer, REQUEST) for prompt in prompts]
        digits = len(self.engine.tokenizer.encode_text("8" * len(str(self.limit))))
        with self.adapter.applied(self.engine.runner.model):
            replies, work = ask(
                self.engine.side_core(), requests, SamplingParams(max_tokens=digits)
            )
        self.work += work
        return [Forecast.point(first_number(reply), self.limit) for reply in replies]

    def example(self, query: Query) -> Example[int]:
        """The request with its reply, and where the reply starts."""
        tokenizer = self.engine.tokenizer
        request = encode(query.prompt, tokenizer, REQUEST)
        length = min(self.limit, math.ceil(self.label(query) / self.cell) * self.cell)
        return [*request, *tokenizer.encode_text(str(length)), *tokenizer.eos], len(request)
