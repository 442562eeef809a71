"""Policies and KV accounting, with no model."""

import random

import numpy as np
import pytest
from reference import EVERY_POLICY

from lpp.engine import Capacity, Core, CostModel, Work, answers
from lpp.engine.backends import Replay, Simulate
from lpp.model.batch import index_lists
from lpp.scheduling import (
    BlockPool,
    Continuous,
    Forecast,
    LengthAware,
    Limits,
    Request,
    SequenceScheduling,
    Vanilla,
)

COST = CostModel(origin="test", step_s=1, token_s=0.01, key_s=1e-4, pair_s=1e-6, kv_tokens=10**6)


def simulated(policy, rows=256, kv=10**6):
    return Core(policy, Simulate(COST), Capacity(kv, Limits(rows)))


def simulate(policy, lengths, predicted=None, limit=512, rows=256, kv=10**6, prompt=5):
    requests = [Request(i, [i] * prompt, limit) for i in range(len(lengths))]
    for request, length in zip(requests, predicted or (), strict=False):
        request.forecast = Forecast(length)
    core = simulated(policy, rows, kv)
    return core, requests, list(answers(core, requests, lengths.__getitem__))


def test_a_static_batch_pays_for_its_finished_rows():
    core, requests, _ = simulate(Vanilla(batch_size=2), [3, 10, 4, 5])
    assert [r.generated for r in requests] == [10, 10, 5, 5]
    assert [r.length for r in requests] == [3, 10, 4, 5]
    # Two prefills of 10 tokens, then 9 and 4 steps of two rows whose contexts start at 6.
    keys = 20 + 2 * sum(range(6, 15)) + 2 * sum(range(6, 10))
    assert core.work == Work(steps=15, tokens=46, samples=30, keys=keys, pairs=40, overlapped=46)
    assert core.now() == pytest.approx(15 + 0.46 + keys * 1e-4 + 40e-6)


def test_continuous_batching_refills_at_once():
    core, requests, _ = simulate(Continuous(), [3, 10, 4, 5], rows=2)
    assert core.work.steps == 3 + 4 + 5
    assert [r.generated for r in requests] == [3, 10, 4, 5]


def test_fcr_recomputes_the_very_queries_that_failed_after_their_group():
    policy = SequenceScheduling(batch_size=2, group_size=4, vbs=False)
    core, requests, order = simulate(policy, [90, 120, 95, 20, 7], predicted=[100, 30, 60, 10, 5])
    assert [r.recomputed for r in requests] == [False, True, False, False, False]
    assert [r.id for r in order] == [3, 0, 2, 1, 4]
    assert core.work.steps == 50 + 95 + 120 + 7


def test_without_fcr_a_batch_waits_for_its_longest():
    policy = SequenceScheduling(batch_size=2, fcr=False, vbs=False)
    core, _, _ = simulate(policy, [90, 120, 95, 20], predicted=[100, 30, 60, 10])
    assert core.work.steps == 120 + 95


def test_vbs_keeps_tokens_per_batch_about_constant():
    policy = SequenceScheduling(batch_size=4)
    policy.start(BlockPool(10**6), lambda: 0)
    for i, length in enumerate([41] * 50 + [99] * 2 + [140] * 3 + [500] * 5):
        policy.add(Request(i, [1], 500, forecast=Forecast(length)))
    # 4 * 500 / 50 is 40 rows. The two of up to 100 are too few, and join the next cell.
    expected = [(40, 50), (10, 50), (5, 150), (4, 500), (1, 500)]
    assert [(len(batch.requests), batch.cap) for batch in policy.plan()] == expected


def test_a_shared_prefix_is_computed_once_to_the_token():
    prefix = list(range(100, 121))
    requests = [Request(i, [*prefix, i, i], 1) for i in range(3)] + [Request(3, [*prefix, 0, 0], 1)]
    list(answers(core := simulated(Continuous()), requests))
    assert core.work.tokens == 23 + 2 + 2 + 1  # a repeated prompt computes only its last token


def test_lpp_starts_the_long_response_first():
    lengths = [30] * 12 + [400]
    assert simulate(Continuous(), lengths, rows=3)[0].work.steps == 120 + 400
    assert simulate(LengthAware(), lengths, lengths, rows=3)[0].work.steps < 440


def test_lpp_finds_the_long_response_with_no_predictor_even_behind_long_prompts():
    core, requests, _ = simulate(LengthAware(), [64] * 12 + [400], rows=3, prompt=100)
    assert requests[12].first_token_time < requests[0].finish_time
    assert core.work.steps <= 4 * 64 + 400 and not any(r.recomputed for r in requests)


def test_lpp_keeps_the_kv_of_a_request_that_outruns_its_forecast():
    core, requests, _ = simulate(LengthAware(), [200] + [30] * 9, [5] + [30] * 9, rows=2)
    assert not any(r.recomputed for r in requests)
    assert core.work.tokens == 10 * 4 + 200 + 9 * 30


def test_lpp_starves_no_one_in_an_endless_stream_of_longer_requests():
    stream = (Request(i, [5, i], 8, forecast=Forecast(8 if i != 6 else 1)) for i in range(4000))
    done = answers(simulated(LengthAware(), rows=4), stream, window=64)
    assert 100 < next(n for n, request in enumerate(done) if request.id == 6) < 2048


def test_lpp_runs_requests_that_share_a_prefix_together():
    requests = [Request(i, [i % 8] * 160 + [100 + i], 4) for i in range(160)]
    list(answers(core := simulated(LengthAware(), rows=4, kv=512), requests))
    # In arrival order nearly every prefix is evicted.
    assert core.work.tokens < 160 * 4 + 2 * 8 * 160


class HashModel:
    """Its next token is a hash of all that it finds in the cache, so any wrong slot shows."""

    def __init__(self, limits, capacity):
        self.limits, self.slots = limits, np.full(capacity * 16, -1)
        self.fails = False

    def __call__(self, step):
        assert 0 < len(step.requests) <= self.limits.rows
        tokens, positions, slots, _, copies, *_ = map(np.int64, index_lists(step, 16))
        assert len(set(slots)) == len(slots)
        if self.fails and (len(step.requests) > 1 or len(tokens) > 1):
            self.slots[slots] = -1
            raise MemoryError
        self.slots[slots] = tokens * 1000 + positions
        self.slots[copies[1::2]] = self.slots[copies[::2]]
        return [self.next_token(self.read(request)) for request in step.sampled()]

    def read(self, request):
        stored = self.slots.reshape(-1, 16)[request.blocks].ravel()[: len(request.tokens)]
        assert (stored % 1000 == np.arange(len(request.tokens))).all()
        return (stored // 1000).tolist()

    @staticmethod
    def next_token(tokens):
        return hash(tuple(tokens)) % 3


def random_job(seed):
    rng = random.Random(seed)
    stems = [rng.choices(range(3), k=50) for _ in range(3)]
    requests, lengths = [], {}
    for i in range(rng.randint(1, 30)):
        prompt = rng.choice(stems)[: rng.randint(1, 50)] + rng.choices(
            range(3), k=rng.randint(0, 9)
        )
        forecast = rng.choice([None, Forecast(rng.randint(1, 60))])
        observed = rng.randint(1, min(4, len(prompt)))
        requests.append(
            Request(i, prompt, rng.randint(1, 60), forecast=forecast, observed=observed)
        )
        lengths[i] = rng.randint(1, 70)
    limits = Limits(rng.choice([1, 3, 8, 64]), rng.choice([5, 64, 512]))
    return requests, lengths, Capacity(rng.choice([128, 208, 400, 4000]), limits, 16 * (seed % 7))


@pytest.mark.parametrize("name", EVERY_POLICY)
def test_each_answer_is_as_if_alone_through_arrivals_aborts_and_faults(name):
    aborted = 0
    for seed in range(60):
        requests, lengths, capacity = random_job(seed)
        expected, rng = {}, random.Random(seed)
        for request in requests:
            request.streamed, tokens = rng.random() < 0.5, list(request.tokens)
            for _ in range(min(request.limit, lengths[request.id])):
                tokens.append(HashModel.next_token(tokens))
            expected[request.id] = tokens[request.prompt_len :]
        model = HashModel(capacity.limits, capacity.kv_tokens // 16)
        core, coming = Core(EVERY_POLICY[name], Replay(model), capacity), requests[::-1]
        got, ends = {request.id: [] for request in requests}, {}
        while coming or len(core):
            while coming and rng.random() < 0.5:
                core.add(coming[-1], lengths[coming.pop().id])
            if rng.random() < 0.02:
                core.abort(victim := rng.randrange(len(requests)))
                assert not requests[victim].blocks
            model.fails = rng.random() < 0.01
            for delta in core.step():
                assert delta.id not in ends
                got[delta.id] += delta.token_ids
                if delta.finish_reason:
                    ends[delta.id] = delta.finish_reason
            assert core.work.steps < 20_000
        for id, tokens in expected.items():
            aborted += ends[id] == "abort"
            assert got[id] == (tokens[: len(got[id])] if ends[id] == "abort" else tokens), seed
        assert core.pool.free == core.pool.unclaimed == core.pool.capacity
    assert aborted > 10


@pytest.mark.parametrize("name", [name for name in EVERY_POLICY if name != "shortest_predicted"])
def test_simulating_many_steps_at_once_does_the_work_of_running_each(name):
    for seed in range(20):
        works = []
        for backend in (Simulate(COST), Replay(lambda step: [0] * len(step.sampled()))):
            requests, lengths, capacity = random_job(seed)
            core = Core(EVERY_POLICY[name], backend, Capacity(10**5, capacity.limits))
            list(answers(core, requests, lengths.get))
            works.append(core.work)
        assert works[0] == works[1], seed


def test_running_out_of_memory_costs_the_running_requests_nothing():
    model = HashModel(Limits(), 100)
    core = Core(Continuous(), Replay(model), Capacity(1600))
    for i in range(8):
        core.add(Request(i, [i] * 20, 30))
    while len(core):
        model.fails = core.work.steps == 10 and not model.fails
        core.step()
    assert core.work.steps > 30 and core.work.tokens == 8 * (20 + 29)


def test_the_cost_fit_recovers_known_prices():
    rng = random.Random(0)
    works = [Work(*(rng.randint(1, 10**i) for i in (1, 3, 2, 5, 6))) for _ in range(30)]
    fitted = CostModel.fit([(work, COST.seconds(work)) for work in works], "test", 10**6)
    assert [fitted.seconds(w) for w in works] == pytest.approx([COST.seconds(w) for w in works])


def test_the_remaining_length_of_a_uniform_forecast():
    forecast = Forecast(50, np.array([0.0, 100]), np.array([0.0, 1]))
    assert forecast.quantile(0.9) == pytest.approx(90)
    assert forecast.remaining(60) == pytest.approx(20)
