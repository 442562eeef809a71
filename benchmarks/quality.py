"""How far each precision is from float32: python benchmarks/quality.py [MODEL] [POSITIONS]

transformers, in float32, scores answers that the model itself sampled for Alpaca prompts. Every
position of every answer is then compared with lpp's distribution after the same text.
"""

import json
import sys

import torch

from lpp import LLM, SamplingParams
from lpp.data.sources import fetch
from lpp.engine import Engine, ModelSpec
from lpp.model.batch import LAST, Batch, index_lists
from lpp.model.loading import load_model
from lpp.scheduling import Request, Step

CPU = torch.device("cpu")


def sampled(name, positions):
    """Texts as tokens, each with where its answer starts."""
    llm, tasks, texts = LLM(name), json.loads(fetch("alpaca_data.json").read_bytes()), []
    while sum(len(tokens) - start for tokens, start in texts) < positions:
        prompts = [f"{t['instruction']}\n{t['input']}" for t in tasks[-1 - len(texts) :: -1][:32]]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=256, temperature=0.7, seed=0))
        for prompt, output in zip(prompts, outputs, strict=True):
            tokens = llm.engine.tokenizer.encode(prompt)
            texts.append((tokens + output.token_ids, len(tokens)))
    return texts


def log_probabilities(path, tokens, start):
    request = Request(0, tokens[:-1], 1, blocks=list(range(len(tokens) // 16 + 1)))
    fields = index_lists(Step([request], [request.pending]), 16)
    fields[LAST] = list(range(start - 1, len(tokens) - 1))
    return path.forward(Batch.joined(fields, CPU)).log_softmax(1)


@torch.inference_mode()
def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", positions=10_000):
    texts, exact = (
        sampled(name, int(positions)),
        load_model(ModelSpec(name=name, dtype="float32"), CPU),
    )
    specs = {"bfloat16": {"dtype": "bfloat16"}, "w8a8": {"quantization": "w8a8"}}
    paths = {key: Engine(ModelSpec(name=name, **spec)).runner.path for key, spec in specs.items()}
    found = {key: [] for key in paths}
    for tokens, start in texts:
        truth = exact(torch.tensor([tokens[:-1]])).logits[0, start - 1 :].log_softmax(1)
        for key, path in paths.items():
            ours = log_probabilities(path, tokens, start)
            kl = (truth.exp() * (truth - ours)).sum(1)
            found[key].append(torch.stack([kl, truth.argmax(1) == ours.argmax(1)]))
    print("Precision | Positions | Mean KL | p99 KL | Same top token")
    for key, parts in found.items():
        kl, same = torch.cat(parts, 1)
        print(
            f"{key} | {len(kl):,} | {kl.mean():.5f} | {kl.quantile(0.99):.4f} | {same.mean():.2%}"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
