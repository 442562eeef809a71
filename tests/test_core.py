"""Requests that come and go at any time, on the real engine and through `LLM`."""

import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import pytest
from reference import EVERY_POLICY, engine_for, greedy, random_prompts

from lpp import LLM, SamplingParams
from lpp.engine import CostModel, answers, make_request
from lpp.errors import UserError
from lpp.model.kernels.cpu.program import Program
from lpp.scheduling import Forecast

PARAMS = SamplingParams(max_tokens=56)
ENDLESS = SamplingParams(max_tokens=900, ignore_eos=True)


@pytest.fixture(scope="module")
def prompts():
    return random_prompts((1, 45, 7, 45, 70, 18, 60, 3, 50, 30))


@pytest.fixture(scope="module")
def expected(tiny_llama, prompts):
    return greedy(tiny_llama, prompts, 56)


@pytest.fixture(scope="module")
def cramped(tiny_llama):
    return engine_for(tiny_llama, kv_tokens=176, max_rows=4, max_step_tokens=32)


@pytest.fixture
def llm(tiny_llama):
    llm = LLM(tiny_llama, dtype="float32", kv_tokens=4096)
    yield llm
    llm.close()


@pytest.fixture
def gate(llm):
    """Steps wait while it is closed."""
    gate = threading.Event()
    gate.set()
    path = llm.engine.runner.path
    path.forward = lambda batch, forward=path.forward: gate.wait(30) and forward(batch)
    yield gate
    gate.set()


@pytest.mark.parametrize("name", EVERY_POLICY)
def test_transformers_tokens_through_arrivals_aborts_and_preemptions(
    name, cramped, prompts, expected
):
    recomputed = aborted = 0
    for seed in range(3):
        rng, core = random.Random(seed), cramped.core(EVERY_POLICY[name])
        requests = [make_request(i, prompt, PARAMS) for i, prompt in enumerate(prompts)]
        coming, tokens, texts = rng.sample(requests, 10), [[] for _ in prompts], [""] * 10
        while coming or len(core):
            while coming and rng.random() < 0.4:
                request = coming.pop()
                request.forecast, request.streamed = (
                    Forecast(rng.randint(1, 24)),
                    rng.random() < 0.5,
                )
                core.add(request)
            if rng.random() < 0.025:
                core.abort(rng.randrange(10))
            for delta in core.step():
                tokens[delta.id] += delta.token_ids
                texts[delta.id] += delta.text
        for request, got, text, wanted in zip(requests, tokens, texts, expected, strict=True):
            if request.finish_reason == "abort":
                aborted += 1
                assert got == wanted[: len(got)]
            else:
                recomputed += request.recomputed
                assert (got, text) == (wanted, cramped.tokenizer.decode(wanted))
        assert core.pool.unclaimed == core.pool.capacity
    assert aborted and (recomputed or name == "vanilla")


def test_an_empty_core_steps_to_nothing_and_an_earlier_one_cannot_run(cramped):
    earlier = cramped.core()
    assert cramped.core().step() == []
    with pytest.raises(RuntimeError, match="a later core"):
        list(answers(earlier, [make_request(0, [5], PARAMS)]))


def test_a_second_turn_computes_only_its_new_tokens_on_every_backend(tiny_llama, prompts):
    engine = engine_for(tiny_llama)
    engine.spec = replace(engine.spec, cost=CostModel(origin="", step_s=1, token_s=0, kv_tokens=1))
    for backend in ("live", "simulate"):
        core, params = engine.core(backend=backend), replace(PARAMS, ignore_eos=True)
        (first,) = answers(core, [make_request(0, prompts[4], params)])
        before = core.work.tokens
        list(
            answers(
                core, [make_request(1, first.tokens + prompts[2], SamplingParams(max_tokens=1))]
            )
        )
        # An answer's last token was sampled, and never computed.
        assert core.work.tokens - before == 1 + len(prompts[2])


def test_a_second_turn_gives_transformers_tokens(llm, tiny_llama, prompts):
    (first,) = llm.generate([prompts[4]], PARAMS)
    chat = prompts[4] + first.token_ids + prompts[2]
    (second,) = llm.generate([chat], PARAMS)
    assert second.cached_tokens == len(chat) - len(prompts[2]) - 1
    assert [second.token_ids] == greedy(tiny_llama, [chat], 56)


def test_a_submitted_request_runs_with_no_one_waiting_and_streams_its_answer(llm):
    params = SamplingParams(max_tokens=60, temperature=1, seed=3, stop="zz")
    handle = llm.submit("Hello", params)
    while not handle.done():
        time.sleep(0.01)
    output, deltas = handle.result(), list(handle)
    assert [output] == llm.generate("Hello", params)
    assert [delta.token_ids for delta in deltas] == [[token] for token in output.token_ids]
    assert "".join(delta.text for delta in deltas) == output.text
    assert [d.finish_reason for d in deltas] == [None] * (len(deltas) - 1) + [output.finish_reason]
    assert output.arrival_time < output.first_token_time < output.finish_time <= time.monotonic()


def test_cancelling_ends_one_request_and_no_other(llm, gate, prompts, expected):
    gate.clear()
    endless, other = llm.submit("Go on", ENDLESS), llm.submit(prompts[1], PARAMS)
    with pytest.raises(TimeoutError):
        endless.result(timeout=0.01)
    endless.cancel()
    gate.set()
    assert endless.result().finish_reason == "abort" and len(endless.result().token_ids) < 2
    assert other.result().token_ids == expected[1]
    assert llm.submit("").result().error == "the prompt is empty"


def test_threads_get_their_own_answers_from_shared_batches(llm, gate, prompts, expected):
    gate.clear()
    with ThreadPoolExecutor(10) as pool:
        calls = [pool.submit(llm.generate, [prompt], PARAMS) for prompt in prompts]
        while len(llm.core._listeners) < 10:
            time.sleep(0.001)
        gate.set()
    assert [call.result()[0].token_ids for call in calls] == expected
    assert llm.core._core.work.steps <= 57


def test_a_slow_source_holds_up_no_answer(llm):
    def items():
        yield 0, "Hello", PARAMS
        while llm.core._listeners:
            time.sleep(0.01)
        fed.append(time.monotonic())
        yield 1, "Again", PARAMS

    fed = []
    first, second = llm.stream(items())
    assert first.finish_time < fed[0] < second.arrival_time


def test_a_stream_that_is_dropped_frees_its_kv(llm):
    stream = llm.stream([(0, "Hi", SamplingParams(max_tokens=1)), (1, "Go on", ENDLESS)])
    next(stream)
    stream.close()
    llm.generate("Hi", SamplingParams(max_tokens=1))
    core = llm.core._core
    assert core.pool.free == core.pool.capacity and core.work.steps < 900


@pytest.mark.parametrize("fault", [KeyboardInterrupt, ZeroDivisionError])
def test_the_engine_is_sound_after_a_fault_in_a_step(llm, prompts, expected, fault, monkeypatch):
    def broken(*_, **__):
        raise fault

    with monkeypatch.context() as patch:
        patch.setattr(llm.engine.runner.path, "forward", broken)
        with pytest.raises(fault):
            llm.generate(prompts, PARAMS)
        if fault is ZeroDivisionError:
            with pytest.raises(fault):
                llm.submit("Hi").result()
    assert [output.token_ids for output in llm.generate(prompts, PARAMS)] == expected


def test_closing_ends_what_is_unanswered(llm):
    handle = llm.submit("Go on", ENDLESS)
    llm.close()
    for call in (handle.result, lambda: llm.generate("Hi")):
        with pytest.raises(UserError, match="closed"):
            call()


@pytest.mark.parametrize("failing", [14, 27])
def test_a_recording_that_fails_is_made_again(tiny_llama, prompts, expected, failing, monkeypatch):
    llm, calls = LLM(tiny_llama, dtype="float32", kv_tokens=4096, device="cpu"), count()
    add = Program.add

    def short_of_memory(*arguments, **options):
        if next(calls) == failing:  # in a layer, or in the head
            raise MemoryError
        add(*arguments, **options)

    monkeypatch.setattr(Program, "add", short_of_memory)
    assert [output.token_ids for output in llm.generate(prompts, PARAMS)] == expected
