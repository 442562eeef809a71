"""Log probabilities, penalties and samples, against transformers and cases worked by hand."""

from dataclasses import replace

import pytest
import tiny
import torch
from reference import random_prompts
from transformers import AutoModelForCausalLM, MinPLogitsWarper

from lpp import LLM, SamplingParams
from lpp.engine import make_request
from lpp.engine.logprobs import logprobs
from lpp.engine.rules import apply_rules
from lpp.engine.sampler import sample
from lpp.errors import UserError
from lpp.scheduling import SequenceScheduling


@pytest.fixture(scope="module")
def llm(tiny_llama):
    return LLM(tiny_llama, dtype="float32", kv_tokens=4096)


@pytest.fixture(scope="module")
def model(tiny_llama):
    return AutoModelForCausalLM.from_pretrained(tiny_llama).requires_grad_(False)


def test_log_probabilities_are_transformers_own_in_any_chunks(tiny_llama, model):
    llm = LLM(tiny_llama, dtype="float32", kv_tokens=176, max_rows=4)  # so that some are preempted
    path, widths = llm.engine.runner.path, []
    path.forward = lambda batch, own=path.forward: widths.append(len(batch.last)) or own(batch)
    params = SamplingParams(
        max_tokens=30, temperature=2, presence_penalty=1, logprobs=3, prompt_logprobs=2, n=2, seed=0
    )
    for output in llm.generate(random_prompts(), params):
        assert output.prompt_logprobs[0] is None
        for each in output.outputs:
            ids = output.prompt_token_ids + each.token_ids
            expected = model(torch.tensor([ids])).logits[0, :-1].log_softmax(1)
            found = output.prompt_logprobs[1:] + each.logprobs
            for i, (token, at, truth) in enumerate(zip(ids[1:], found, expected, strict=True)):
                count = 2 if i < output.prompt_tokens - 1 else 3
                assert set(at) == {token, *truth.topk(count).indices.tolist()}
                for id, entry in at.items():
                    assert entry.logprob == pytest.approx(truth[id].item(), abs=1e-4)
                assert abs(at[token].rank - 1 - (truth > truth[token]).sum()) <= 1  # a near tie
    assert max(widths) <= 4


def test_the_likeliest_are_found_across_groups():
    logits = torch.randn(40, 1500, generator=torch.Generator().manual_seed(0))
    for at, row in zip(logprobs(logits, [7] * 40, [20] * 40, str), logits, strict=True):
        ranked = sorted(at, key=lambda id: at[id].rank)
        assert ranked[:20] == row.topk(20).indices.tolist()
        assert at[7].rank == 1 + (row > row[7]).sum()


def test_the_repetition_penalty_is_transformers(llm, model):
    prompts = random_prompts()
    outputs = llm.generate(prompts, SamplingParams(max_tokens=20, repetition_penalty=1.7))
    for prompt, output in zip(prompts, outputs, strict=True):
        whole = model.generate(torch.tensor([prompt]), max_new_tokens=20, repetition_penalty=1.7)
        assert output.token_ids == whole[0, len(prompt) :].tolist()


def test_min_p_keeps_what_transformers_keeps():
    logits = 2 * torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    kept = MinPLogitsWarper(0.3)(None, logits / 2)[0].isfinite().nonzero()[:, 0]
    params = SamplingParams(temperature=2, min_p=0.3, seed=0)
    drawn = sample(logits.expand(2000, -1), [make_request(i, [1], params) for i in range(2000)])
    assert set(drawn) == set(kept.tolist())


def test_the_rules_on_a_case_worked_by_hand():
    params = SamplingParams(
        repetition_penalty=2, frequency_penalty=0.5, presence_penalty=0.25,
        logit_bias={1: 2, 5: -1}, min_tokens=4, stop_token_ids=[4],
    )  # fmt: skip
    ruled, free = make_request(0, [0], params), make_request(1, [0], SamplingParams())
    ruled.tokens += [1, 1, 2]
    free.tokens += [1]
    logits = torch.tensor([[3.0, 4, -1, 9, 9, 1]] * 2)
    apply_rules(logits, [ruled, free], eos={3})
    # 3 / 2;  (4 + 2) / 2 - 2 * 0.5 - 0.25;  -1 * 2 - 0.5 - 0.25;  two ends;  1 - 1
    assert logits.tolist() == [[1.5, 1.75, -2.75, -torch.inf, -torch.inf, 0], [3, 4, -1, 9, 9, 1]]


def test_an_answer_ends_no_sooner_than_min_tokens(llm):
    a = llm.engine.tokenizer.encode_text("a")[0]
    eager = SamplingParams(logit_bias={tiny.END: 100, a: 50}, min_tokens=3)
    assert llm.generate("Hi", eager)[0].token_ids == [a, a, a, tiny.END]
    only_a = replace(eager, logit_bias={a: 100})
    assert llm.generate("Hi", replace(only_a, stop="a"))[0].text == "aaa"
    (stopped,) = llm.generate("Hi", replace(only_a, stop_token_ids=[a], min_tokens=0))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == ([a], "", "stop")


def test_samples_share_their_prompt_and_depend_on_no_policy(tiny_llama):
    llm, prompt = LLM(tiny_llama, dtype="float32", kv_tokens=4096), random_prompts([1000])
    params = SamplingParams(max_tokens=9, temperature=1, seed=0, n=8, ignore_eos=True, logprobs=0)
    (output,) = llm.generate(prompt, params)
    assert llm.core._core.work.tokens == 999 + 8 * 9  # each sample computes the last prompt token
    tokens = [each.token_ids for each in output.outputs]
    assert len(set(map(tuple, tokens))) == 8
    assert llm.generate(prompt, replace(params, n=1))[0].token_ids == tokens[0] == output.token_ids

    streamed = [[] for _ in tokens]
    for delta in llm.submit(prompt[0], params):
        streamed[delta.sample] += [next(iter(at)) for at in delta.logprobs]
    assert streamed == tokens
    static = LLM(
        tiny_llama, dtype="float32", kv_tokens=2100, policy=SequenceScheduling(batch_size=3)
    )
    assert [each.token_ids for each in static.generate(prompt, params)[0].outputs] == tokens


@pytest.mark.parametrize(
    "given", [{"best_of": 2}, {"logprobs": 21}, {"min_tokens": 513}, {"logit_bias": {1: 101}}]
)
def test_a_bad_parameter_is_named_in_one_line(given):
    with pytest.raises(UserError, match=f"^{next(iter(given))}[^\\n]*$"):
        SamplingParams(**given)


def test_a_token_outside_the_vocabulary_fails_its_request_alone(llm):
    each = [SamplingParams(max_tokens=2, logit_bias={id: 1}, n=2) for id in (288, 287)]
    bad, good = llm.generate(["Hi", "Hi"], each)
    assert bad.error.startswith("logit_bias") and not good.error
