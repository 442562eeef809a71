"""Training `lora` against plain peft and `Trainer`: python benchmarks/lora.py [MODEL] [ROWS]

Both get the same adapter, loss, schedule and batches of like lengths, for one epoch, with loading
counted. `Trainer` computes no logits that the loss does not read. transformers and peft then score
both saved adapters in float32, on rows that neither saw.
"""

import sys
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

from lpp.data.datasets import Data, DataSpec
from lpp.engine import Engine, ModelSpec
from lpp.model.device import pick_device, pick_dtype
from lpp.perception.lora import Lora
from lpp.perception.tuning import padded


class Watched(Lora):
    def tune(self, model, examples, loss, seed, log):
        def noted(batch):
            if torch.is_grad_enabled():
                self.batches.append(batch)
            return loss(batch)

        self.batches = []
        super().tune(model, examples, noted, seed, log)
        del self.batches[0]  # it only measured the memory


def plain_loss(score, model, rows, labels):
    states = model.get_decoder()(padded(rows, model.device), use_cache=False).last_hidden_state
    return score(states[range(len(rows)), [len(row) - 1 for row in rows]], labels)


def with_trainer(lora, ours, folder, attention):
    dtype = pick_dtype("auto", pick_device())
    base = AutoModelForCausalLM.from_pretrained(
        lora.engine.model.name, dtype=dtype, attn_implementation=attention
    )
    torch.manual_seed(0)
    config = LoraConfig.from_pretrained(ours)
    config.inference_mode = False
    model = get_peft_model(base, config)
    score = lora.scorer(model)

    class Own(Trainer):
        def compute_loss(self, model, inputs, **_):
            return plain_loss(score, model, *zip(*inputs["batch"], strict=True))

    arguments = TrainingArguments(
        folder, per_device_train_batch_size=1, num_train_epochs=1, learning_rate=lora.learning_rate,
        lr_scheduler_type="cosine", warmup_steps=int(0.03 * len(lora.batches)),
        train_sampling_strategy="sequential", remove_unused_columns=False, report_to=[],
        save_strategy="no", logging_strategy="no", disable_tqdm=True, dataloader_pin_memory=False,
    )  # fmt: skip
    Own(model, arguments, lambda items: {"batch": items[0]}, lora.batches).train()
    model.save_pretrained(folder)


@torch.inference_mode()
def held_out_loss(lora, queries, folder):
    base = AutoModelForCausalLM.from_pretrained(lora.engine.model.name, dtype=torch.float32)
    model = PeftModel.from_pretrained(base, folder)
    score, examples = lora.scorer(model), sorted(lora.examples(queries), key=lambda e: len(e[0]))
    batches = [zip(*examples[i : i + 8], strict=True) for i in range(0, len(examples), 8)]
    return sum(plain_loss(score, model, *batch).item() for batch in batches) / len(batches)


def main(scratch, name="HuggingFaceTB/SmolLM2-135M-Instruct", rows=1024):
    data, lora = Data(DataSpec(name="alpaca_vicuna")), Watched(epochs=1)
    lora.bind(Engine(ModelSpec(name=name)), data.limit())
    queries, ours = data.train[: int(rows)], scratch / "lpp"
    lora.fit(queries[:16], ours, 0, lambda _: None)  # so that neither pays for imports
    ways = {"lpp": lambda folder: lora.fit(queries, folder, 0, lambda _: None)}
    for kind in ("sdpa", "eager"):
        ways[f"Trainer, {kind}"] = lambda at, kind=kind: with_trainer(lora, ours, at, kind)
    print("Way | Seconds | Held-out loss")
    for way, train in ways.items():
        began = time.perf_counter()
        train(scratch / way)
        seconds = time.perf_counter() - began
        print(f"{way} | {seconds:.1f} | {held_out_loss(lora, data.eval[:256], scratch / way):.3f}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), *sys.argv[1:])
