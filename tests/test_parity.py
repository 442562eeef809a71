"""In fp32, every policy on every path gives the tokens of transformers' `generate`."""

import pytest
import tiny
import torch
from reference import POLICIES, answer, engine_for, greedy, random_prompts

from lpp import SamplingParams
from lpp.engine import ModelSpec
from lpp.model.kernels.cpu.kernels import CpuKernels
from lpp.model.kernels.plain import Kernels
from lpp.model.loading import load_model
from lpp.scheduling import Continuous, SequenceScheduling

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QWEN_WINDOW = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
NOT_LLAMA = dict.fromkeys(["head_dim", "num_key_value_heads", "intermediate_size"])
MODELS = {
    "llama": ("fused", "llama", {}),
    "llama, biases, no groups": (
        "fused",
        "llama",
        {"attention_bias": True, "mlp_bias": True, "num_key_value_heads": 4},
    ),
    "llama, odd sizes": (
        "fused",
        "llama",
        {"head_dim": 48, "hidden_size": 72, "intermediate_size": 100, "vocab_size": 300},
    ),
    "mistral, window": ("fused", "mistral", {"sliding_window": 9}),
    "qwen2, window in one layer": ("fused", "qwen2", QWEN_WINDOW),
    "qwen3": ("fused", "qwen3", {"num_attention_heads": 6, "num_key_value_heads": 1}),
    "gemma3": (
        "paged",
        "gemma3_text",
        {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "gpt2": ("paged", "gpt2", NOT_LLAMA),
    "llama, narrow heads": ("paged, plain kernels", "llama", {"head_dim": 8}),
    "gemma2, soft cap": ("padded", "gemma2", {"attn_logit_softcapping": 2.0, "sliding_window": 9}),
    "bloom": ("padded", "bloom", NOT_LLAMA),
}


@pytest.mark.parametrize("case", MODELS)
def test_greedy_tokens_are_transformers_own(case, tmp_path):
    path, family, config = MODELS[case]
    name, prompts = tiny.save(tmp_path, family, **config), random_prompts()
    expected = greedy(name, prompts, 24)
    # So little room that prefills are chunked and continuous batching has to preempt.
    engine = engine_for(name, device="cpu", kv_tokens=176, max_rows=4, max_step_tokens=32)
    assert engine.runner.path_name == path
    for policy in POLICIES:
        requests = answer(engine, policy, prompts, SamplingParams(max_tokens=24))
        assert [r.response for r in requests] == expected, policy
        if isinstance(policy, SequenceScheduling):
            assert any(r.recomputed for r in requests)


@pytest.mark.slow
def test_smollm2_under_every_policy():
    engine = engine_for(SMOL)
    texts = ["What is the capital of France?", "Write a poem about rain.", "Hi", "Name a colour."]
    prompts = [engine.tokenizer.encode(text) for text in texts]
    expected, samples = greedy(SMOL, prompts, 20), []
    assert len({len(tokens) for tokens in expected}) > 1  # some stop by themselves
    for policy in POLICIES:
        requests = answer(engine, policy, prompts, SamplingParams(max_tokens=20))
        assert [r.response for r in requests] == expected, policy
        params = SamplingParams(max_tokens=20, temperature=0.9, seed=1)
        samples.append([r.response for r in answer(engine, policy, prompts, params)])
    assert samples == [samples[0]] * len(POLICIES)
    assert samples[0] != expected


def test_a_faulty_kernel_is_caught_at_load(tiny_llama, monkeypatch):
    monkeypatch.setattr(CpuKernels, "swiglu", lambda _, x: 1.1 * Kernels().swiglu(x))
    engine, prompts = engine_for(tiny_llama, device="cpu"), random_prompts()
    assert engine.runner.path_name == "paged"
    requests = answer(engine, Continuous(), prompts, SamplingParams(max_tokens=8))
    assert [r.response for r in requests] == greedy(tiny_llama, prompts, 8)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "qwen2_moe",
            QWEN_WINDOW
            | {
                "num_experts": 4,
                "moe_intermediate_size": 32,
                "shared_expert_intermediate_size": 32,
            },
        ),
        ("mamba", NOT_LLAMA | {"num_attention_heads": None}),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
    ],
)
def test_other_architectures_are_right_on_whichever_path(family, config, tmp_path):
    name, prompts = tiny.save(tmp_path, family, **config), random_prompts()
    requests = answer(
        engine_for(name, max_rows=4), Continuous(), prompts, SamplingParams(max_tokens=6)
    )
    assert [r.response for r in requests] == greedy(name, prompts, 6)


@pytest.mark.cuda
@pytest.mark.parametrize("case", ["llama", "mistral, window", "qwen3"])
def test_cuda_graphs_give_transformers_tokens(case, tmp_path):
    _, family, config = MODELS[case]
    name, prompts = tiny.save(tmp_path, family, **config), random_prompts()
    engine = engine_for(name, device="cuda")
    assert engine.runner.path_name == "graphed"
    assert engine.runner.model.dtype == torch.float32
    for policy in POLICIES:
        requests = answer(engine, policy, prompts, SamplingParams(max_tokens=24))
        assert [r.response for r in requests] == greedy(name, prompts, 24)


def test_four_bits_take_widths_that_bitsandbytes_cannot_repack(tiny_llama):
    tokens, cpu = torch.tensor(random_prompts()[:1]), torch.device("cpu")
    exact, quantized = (
        load_model(ModelSpec(name=tiny_llama, dtype="float32", quantization=bits), cpu)(tokens)
        for bits in (None, "4bit")
    )
    assert torch.cosine_similarity(exact.logits, quantized.logits, dim=2).mean() > 0.85
