"""Steps of a 7B model against a GPU's limits: python benchmarks/gpu.py [KV_HEADS]

The weights are random, in Vicuna-7B's shape. The limit of a step is the slower of multiplying by
its weights and reading them, plus reading its KV, at rates that torch's own kernels reach here.
"""

import random
import sys
import time
from statistics import median

import torch
from triton.testing import do_bench

from lpp.engine import Engine, ModelSpec
from lpp.engine.timing import time_steps

SHAPE = {
    "model_type": "llama", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 11008,
    "num_hidden_layers": 32, "num_attention_heads": 32, "max_position_embeddings": 8192,
}  # fmt: skip
JOBS = [(1, 128), (1, 4000), (16, 128), (16, 2000), (64, 128), (256, 128), (512, 128)]


def rates():
    """Multiply-adds and bytes in a second."""
    x = torch.randn(8192, 8192, device="cuda", dtype=torch.float16)
    block = torch.randn(1 << 29, device="cuda")
    return 1e3 * 8192**3 / do_bench(lambda: x @ x), 1e3 * block.nbytes / do_bench(block.sum)


def main(kv_heads=32):
    rate, bandwidth = rates()
    print(f"{torch.cuda.get_device_name()}: {rate / 5e11:.0f} TFLOP/s, {bandwidth / 1e9:.0f} GB/s")
    config, began = SHAPE | {"num_key_value_heads": int(kv_heads)}, time.perf_counter()
    engine = Engine(ModelSpec(name="7B", dtype="float16", random_config=config))
    runner, rng = engine.runner, random.Random(0)
    print(f"The {runner.path_name} path is ready in {time.perf_counter() - began:.1f} s")
    weights, head = runner.parameters, SHAPE["vocab_size"] * SHAPE["hidden_size"]

    def limit(work):
        products = (weights * work.tokens + head * work.samples) / rate
        kv = work.keys * runner.path.cache.token_bytes / bandwidth
        return max(products, 2 * (weights + head) / bandwidth) + kv

    time_steps(engine, 2000, [2], rng)
    print("Rows | Prompt | Prefill, tokens/s | Decode step, ms | Of the limit")
    for rows, prompt in JOBS:
        timings = time_steps(engine, prompt, [32] * rows, rng)
        decodes = [(w, s) for w, s in timings if w.tokens == w.samples == rows]
        prefill = rows * prompt / sum(s for w, s in timings if w.tokens > w.samples)
        step, share = median(s for _, s in decodes), median(limit(w) / s for w, s in decodes)
        print(f"{rows} | {prompt} | {prefill:,.0f} | {1e3 * step:.2f} | {share:.0%}")
    return engine


if __name__ == "__main__":
    main(*sys.argv[1:])
