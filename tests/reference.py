"""Transformers' own output, one prompt at a time."""

import random

import torch
from transformers import AutoModelForCausalLM, GenerationConfig

from lpp.engine import Engine, EngineSpec, ModelSpec, answers, make_request
from lpp.scheduling import (
    Continuous,
    Forecast,
    Gittins,
    LeastServed,
    LengthAware,
    SequenceScheduling,
    ShortestPredicted,
    ShortestPrompt,
    Vanilla,
)

POLICIES = [
    Vanilla(batch_size=3),
    SequenceScheduling(batch_size=2, cell=4),
    Continuous(),
    LengthAware(),
]
EVERY_POLICY = {
    "vanilla": Vanilla(batch_size=4),
    "paper": SequenceScheduling(batch_size=3, group_size=10, cell=8),
    "arrival": Continuous(),
    "shortest_prompt": Continuous(order=ShortestPrompt()),
    "least_served": Continuous(order=LeastServed(quantum=2)),
    "shortest_predicted": Continuous(order=ShortestPredicted(patience_s=1e-3, quantum=3)),
    "gittins": Continuous(order=Gittins()),
    "lpp": LengthAware(),
}


def engine_for(name, dtype="float32", **spec):
    return Engine(ModelSpec(name=name, dtype=dtype), EngineSpec(**{"kv_tokens": 4096} | spec))


def random_prompts(sizes=(1, 45, 7, 45, 70, 18)):
    """Token ids; the prompts of 45 are the same, and the one of 70 starts like them."""
    rng = random.Random(0)
    shared = rng.choices(range(3, 259), k=45)
    return [
        (shared[:n] if n >= 45 else []) + rng.choices(range(3, 259), k=n - 45 * (n >= 45))
        for n in sizes
    ]


def greedy(name, prompts, max_tokens):
    model = AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager"
    )
    eos = model.generation_config.eos_token_id
    model.generation_config = GenerationConfig(eos_token_id=eos, pad_token_id=0)
    outputs = []
    for prompt in prompts:
        ids = torch.tensor([prompt])
        output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=max_tokens)
        outputs.append(output[0, len(prompt) :].tolist())
    return outputs


def answer(engine, policy, prompts, params):
    """Forecasts are far too short, so that FCR has to recompute."""
    requests = [make_request(i, prompt, params) for i, prompt in enumerate(prompts)]
    for request in requests:
        request.forecast = Forecast(2 + request.id)
    list(answers(engine.core(policy), requests))
    return requests
