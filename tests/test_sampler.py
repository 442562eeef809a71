import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from lpp import SamplingParams
from lpp.engine import make_request
from lpp.engine.sampler import sample


def draw(logits, count, **options):
    params = SamplingParams(seed=0, **options)
    requests = [make_request(i, [1], params) for i in range(count)]
    return torch.tensor(sample(logits.expand(count, -1).contiguous(), requests))


@pytest.mark.parametrize(
    ("spread", "top_k", "top_p"), [(3, 0, 1), (3, 20, 1), (3, 0, 0.8), (3, 30, 0.7), (0.3, 0, 0.9)]
)
def test_samples_follow_transformers_distribution(spread, top_k, top_p):
    logits = spread * torch.randn(1, 700, generator=torch.Generator().manual_seed(0))
    warped = TemperatureLogitsWarper(0.9)(None, logits)
    warped = TopKLogitsWarper(top_k)(None, warped) if top_k else warped
    expected = TopPLogitsWarper(top_p)(None, warped)[0].double().softmax(0) * 8000
    tokens = draw(logits, 8000, temperature=0.9, top_k=top_k, top_p=top_p)
    counts = torch.bincount(tokens, minlength=700).double()
    assert not counts[expected == 0].any()
    common = expected >= 5
    pooled = [torch.cat([x[common], x[~common].sum()[None] + 1e-9]) for x in (counts, expected)]
    assert chisquare(*pooled).pvalue > 1e-3


def test_each_position_draws_anew():
    request, tokens = make_request(0, [1], SamplingParams(temperature=1, seed=0)), []
    for _ in range(200):
        tokens += sample(torch.zeros(1, 700), [request])
        request.tokens.append(0)
    assert len(set(tokens)) > 150


def test_batch_mates_do_not_change_a_draw():
    logits = torch.randn(40, 700, generator=torch.Generator().manual_seed(0))
    options = [
        {},
        {"temperature": 1.0},
        {"temperature": 0.7, "top_p": 0.9},
        {"temperature": 2, "top_k": 600},
    ]
    requests = [make_request(i, [1], SamplingParams(seed=3, **options[i % 4])) for i in range(40)]
    together = sample(logits, requests)
    assert together == [sample(logits[i : i + 1], [r])[0] for i, r in enumerate(requests)]
    assert together[::4] == logits[::4].argmax(1).tolist()
