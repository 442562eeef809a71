"""The paper's method, read in full: a LoRA adapter's distribution over replies of one token."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from lpp.data.records import Prompt, Query
from lpp.errors import UserError
from lpp.perception.cells import KINDS, Cells, Floats
from lpp.perception.predictor import Log
from lpp.perception.prompting import encode
from lpp.perception.tuning import Example, LoraTuned, last_states
from lpp.scheduling import Forecast
from lpp.settings import Count, Positive, Share, settings

if TYPE_CHECKING:
    from torch import Tensor

REQUEST = "\n\nHow long would the answer be?"
# A letter names each cell, the shortest first, and the last stands for a response that is cut.
_LETTERS = {"one": "ABCDEFGHIJKLM", "max": "abcdefghijklm", "mean": "nopqrstuvwxyz"}
_ORDINAL_WEIGHT = 2.0  # of the ranked probability score against the cross-entropy


@settings
class Lora(LoraTuned):
    """The model is asked for the length, and replies with the letter of a cell.

    So the one pass that reads the prompt gives the whole distribution, with nothing decoded. Each
    kind of length has letters of its own, and one adapter serves both targets.

    cell: the estimate is rounded up to a multiple of this; the paper's is 50.
    """

    modules: ClassVar[tuple[str, ...]] = ("v_proj", "o_proj", "down_proj")
    frozen_share: ClassVar[float] = 1 / 3  # the backward pass stops there, and little is lost
    read_out_by: ClassVar[tuple[str, ...]] = ("target", "cell")

    batch_size: Count = 8
    learning_rate: Positive = 1.5e-3
    dropout: Share = 0.0
    cell: Count = 1

    def fit(self, queries: Sequence[Query], folder: Path, seed: int, log: Log) -> None:
        model = self.with_lora(seed)
        score = self.scorer(model)

        def loss(batch: Sequence[Example[Floats]]) -> "Tensor":
            rows, labels = zip(*batch, strict=True)
            return score(last_states(model, rows), labels)

        self.tune(model, self.examples(queries), loss, seed, log)
        self.save_lora(model, folder)

    def examples(self, queries: Sequence[Query]) -> list[Example[Floats]]:
        return [(self._request(q.prompt), self._cells.labels(q)) for q in queries]

    def scorer(self, model: Any) -> Callable[["Tensor", Sequence[Floats]], "Tensor"]:
        """The mean loss, from the last hidden states of some examples and their labels."""
        import torch

        replies, head = self.replies(), model.get_output_embeddings()
        # Only the letters' logits are needed, and the whole head costs as much as several layers.
        weight = head.weight[replies].float()
        bias = 0 if head.bias is None else head.bias[replies].float()

        def score(states: "Tensor", labels: Sequence[Floats]) -> "Tensor":
            wanted = torch.stack([torch.from_numpy(each) for each in labels]).to(weight)
            logits = (states.float() @ weight.T + bias).view(wanted.shape)
            # Cross-entropy alone does not know that a near cell is a better guess than a far one.
            ordinal = (logits.softmax(2) - wanted).cumsum(2).square()
            return (_ORDINAL_WEIGHT * ordinal - wanted * logits.log_softmax(2)).sum(2).mean()

        return score

    def predict(self, prompts: Sequence[Prompt]) -> list[Forecast]:
        from lpp.perception.reading import read_logits

        with self.adapter.applied(self.engine.runner.model):
            logits, work = read_logits(
                self.engine, list(map(self._request, prompts)), self.replies()
            )
        self.work += work
        mass = logits.unflatten(1, (len(KINDS), -1)).double().softmax(2).numpy()
        return [
            replace(each, length=min(self.limit, ceil(each.length / self.cell) * self.cell))
            for each in self._cells.forecasts(mass, self.target)
        ]

    def replies(self) -> list[int]:
        """The letters' tokens, kind by kind."""
        letters = "".join(_LETTERS[kind] for kind in KINDS)
        tokens = [self.engine.tokenizer.encode_text(letter)[-1] for letter in letters]
        if len(set(tokens)) < len(tokens):
            raise UserError("lora needs a tokenizer with a token for each letter; try lora_paper")
        return tokens

    def _request(self, prompt: Prompt) -> list[int]:
        return encode(prompt, self.engine.tokenizer, REQUEST)

    @property
    def _cells(self) -> Cells:
        return Cells(self.limit, len(_LETTERS["one"]) - 1, growth=1.3)
