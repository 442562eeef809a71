"""Would peft's activated LoRA cure the LoRA predictor of computing every prompt twice?

Its adapter acts only on the request that follows the prompt, so generation could keep the
prompt's KV. This trains it like `predictor=lora_paper` and scores it on the bundled prompts.
"""

from collections.abc import Sequence
from statistics import fmean

import torch
import torch.nn.functional as F

from lpp.data.datasets import DataSpec, load_splits
from lpp.engine import Engine, ModelSpec
from lpp.experiments.stages.lengths import LengthSampler
from lpp.perception.lora_paper import REQUEST, PaperLora
from lpp.perception.metrics import accuracy
from lpp.perception.prompting import first_number
from lpp.perception.tuning import Example, padded
from lpp.scheduling import Forecast


def main() -> None:
    engine, splits = (
        Engine(ModelSpec(name="HuggingFaceTB/SmolLM2-135M-Instruct")),
        load_splits(DataSpec()),
    )
    train, held_out = (
        LengthSampler(engine, 512, seed=0).label(s) for s in (splits.train, splits.eval)
    )
    lora, invocation = (
        PaperLora(batch_size=16, learning_rate=1e-3),
        engine.tokenizer.encode_text(REQUEST.strip()),
    )
    lora.bind(engine, 512)
    model = lora.with_lora(seed=0, alora_invocation_tokens=invocation)

    def loss(batch: Sequence[Example[int]]) -> torch.Tensor:
        first = min(start for _, start in batch)
        targets = padded(
            [[-100] * (start - first) + row[start:] for row, start in batch], model.device, -100
        )
        inputs = padded([row[:-1] for row, _ in batch], model.device)
        logits = model(
            input_ids=inputs, logits_to_keep=torch.arange(first - 1, inputs.shape[1])
        ).logits
        return F.cross_entropy(logits.float().mT, targets, reduction="sum") / len(batch)

    lora.tune(model, [lora.example(query) for query in train], loss, seed=0, log=lambda _: None)
    predicted, extra = [], []
    for query in held_out:
        row, start = lora.example(query)
        ids = padded([row[:start]], model.device)
        reply = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=3)
        number = first_number(engine.tokenizer.decode(reply[0, start:].tolist()))
        predicted.append(Forecast.point(number, 512).length)
        invoked = next(i for i in range(start) if row[i : i + len(invocation)] == invocation)
        extra.append(start - invoked + 2)
    scores = accuracy(predicted, [max(query.lengths) for query in held_out])
    print(f"Error {scores['error']:.1f}, Kendall tau {scores['kendall_tau']:.2f}")
    print(f"Tokens for each query beyond a shared prefill: {fmean(extra):.0f}")


if __name__ == "__main__":
    main()
