"""The simulated cluster, against cases worked by hand and against queueing theory."""

from dataclasses import replace

import numpy as np
import pytest

from lpp.cluster import (
    CacheAware,
    Cluster,
    HitRatioGroups,
    LeastOutstanding,
    LMetric,
    MarginalCost,
    MistralA6000,
    Preble,
    PrebleLength,
    RoundRobin,
    ShortestFirst,
)
from lpp.cluster.errors import SHIPPED, ErrorTable
from lpp.cluster.metrics import highest_rate, measure
from lpp.cluster.workloads import Arrival, behind_prefixes
from lpp.engine import CostModel, Work
from lpp.engine.cost import Shape
from lpp.reporting.replicates import interval
from lpp.scheduling import Continuous, Forecast
from lpp.settings import settings

# A second for each step, and a hundredth for each token.
ROUND = CostModel(origin="test", step_s=1, token_s=0.01, kv_tokens=4096)
PAIRS = [
    (RoundRobin(), Continuous()),
    (LeastOutstanding(), Continuous()),
    (CacheAware(), Continuous()),
    (LMetric(), Continuous()),
    (Preble(window_s=20), HitRatioGroups()),
    (PrebleLength(), HitRatioGroups()),
    (MarginalCost(), ShortestFirst()),
]
every_router = pytest.mark.parametrize("router, queue", PAIRS, ids=lambda x: type(x).__name__)


def one(**changes):
    return Cluster(**{"cost": ROUND, "replicas": 1, "route_s": 0} | changes)


def crowd(seed, count=150, rate=6.0):
    """Shared and repeated prompts, with forecasts that are mere noise."""
    rng = np.random.default_rng(seed)
    suffixes = [[(int(rng.integers(5)), int(rng.integers(1, 60)))] for _ in range(count)]
    arrivals = behind_prefixes(suffixes, rng.integers(1, 80, count).tolist(), 80, 4, 100, rate, rng)
    return [replace(a, forecast=Forecast(int(rng.integers(1, 81)))) for a in arrivals]


def times(outcomes):
    return np.array([(o.replica, o.first_token, o.finished) for o in outcomes])


def test_a_case_worked_by_hand():
    first = Arrival(0.0, [(1, 100)], length=4, limit=9)
    second = Arrival(2.5, [(1, 80), (2, 20)], length=3, limit=9)
    # To 2.00: the first's 100 tokens. To 3.01: it decodes, and the second arrives meanwhile.
    # To 4.22: it decodes beside the second's 20 new tokens. To 5.24: both decode, and it ends.
    # To 6.25: the second decodes alone.
    outcomes = one().run([first, second], RoundRobin(), Continuous())
    assert times(outcomes) == pytest.approx(np.array([(0, 2.0, 5.24), (0, 4.22, 6.25)]))
    figures = measure(outcomes, 1)
    assert figures["mean_latency_s"] == pytest.approx((5.24 + 3.75) / 2)
    assert figures["mean_ttft_s"] == pytest.approx((2.0 + 1.72) / 2)
    assert figures["mean_latency_per_token_s"] == pytest.approx((5.24 / 4 + 3.75 / 3) / 2)
    assert figures["cache_hit_ratio"] == pytest.approx(80 / 200)


def test_routing_prediction_and_each_chunk_of_a_prefill_take_time():
    arrival = Arrival(1.0, [(1, 250)], length=1, limit=9, predict_s=0.25)
    (outcome,) = one(route_s=0.5, max_step_tokens=100).run([arrival], RoundRobin(), Continuous())
    assert outcome.finished == pytest.approx(1.0 + 0.5 + 0.25 + 3 + 2.5)


@pytest.mark.parametrize("kv_tokens, prefilled", [(400, 1), (200, 160 - 32)])
def test_a_small_cache_evicts_a_prefix_from_its_end(kv_tokens, prefilled):
    arrivals = [Arrival(10.0 * i, [(token, 160)], 1, 1) for i, token in enumerate((1, 2, 1))]
    outcomes = one(kv_tokens=kv_tokens).run(arrivals, RoundRobin(), Continuous())
    assert 160 - outcomes[2].cached == prefilled


@pytest.mark.parametrize("lengths", [(4,), (1, 7)], ids=["M/D/1", "M/G/1"])
def test_one_request_at_a_time_waits_as_pollaczek_and_khinchine_say(lengths):
    rng, count, rate = np.random.default_rng(0), 12_000, 0.15
    starts, service = rng.exponential(1 / rate, count).cumsum(), rng.choice(lengths, count)
    arrivals = [Arrival(t, [(1, 1)], n, 9) for t, n in zip(starts, service.tolist(), strict=True)]
    outcomes = one(cost=replace(ROUND, token_s=0), max_rows=1).run(
        arrivals, RoundRobin(), Continuous()
    )
    mean, square = np.mean(lengths), np.mean(np.square(lengths))
    wait = rate * square / (2 * (1 - rate * mean))
    assert measure(outcomes, 1)["mean_latency_s"] - mean == pytest.approx(wait, rel=0.08)


def test_the_a6000_profile_gives_the_values_of_its_published_formulas():
    cost = MistralA6000()
    assert cost.prefill_seconds(2000, 2000) == pytest.approx(0.26235, rel=1e-3)
    assert cost.prefill_seconds(80, 2000) == pytest.approx(0.02474, rel=1e-3)
    decode = cost.step_seconds(Work(1, 32, 32, 64_000), Shape(32, 4000, []))
    assert decode == pytest.approx(0.03115, rel=1e-3)
    # The released fit falls below zero at 361 tokens.
    assert np.all(np.diff([cost.prefill_seconds(n, n) for n in range(1, 1000)]) >= 0)


@settings
class StepByStep(Continuous):
    def schedule(self, limits):
        return replace(super().schedule(limits), horizon=1)


@pytest.mark.parametrize("seed", range(8))
def test_taking_many_steps_at_once_changes_nothing(seed):
    cost = CostModel(origin="test", step_s=0.02, token_s=1e-4, key_s=1e-5, kv_tokens=600)
    cluster = Cluster(cost=cost, replicas=2)
    # Prompts share whole blocks only: a tie between partial matches goes by the blocks' numbers.
    arrivals = [
        replace(a, runs=[(a.runs[1][0], 96), (i, a.runs[2][1])]) for i, a in enumerate(crowd(seed))
    ]
    router = LeastOutstanding()
    fast, slow = (cluster.run(arrivals, router, q) for q in (Continuous(), StepByStep()))
    assert times(fast) == pytest.approx(times(slow))


@every_router
def test_everything_finishes_under_memory_pressure_and_repeats_exactly(router, queue):
    cluster, arrivals = Cluster(cost=MistralA6000(), replicas=3, kv_tokens=480), crowd(1, 250, 9)
    outcomes = cluster.run(arrivals, router, queue)
    assert any(outcome.preempted for outcome in outcomes)
    for outcome, arrival in zip(outcomes, arrivals, strict=True):
        assert outcome.first_token >= arrival.time + 0.0244  # no step is faster
        assert outcome.finished >= outcome.first_token + 0.0244 * (arrival.length - 1)
    assert np.array_equal(times(outcomes), times(cluster.run(arrivals, router, queue)))


@every_router
def test_nothing_depends_on_a_true_length_before_that_response_ends(router, queue):
    cluster, arrivals = Cluster(cost=MistralA6000(), replicas=3), crowd(2, 60, 40)
    short = cluster.run([replace(a, length=40) for a in arrivals], router, queue)
    mixed = cluster.run([replace(a, length=40 + a.length // 2) for a in arrivals], router, queue)
    early = [o.arrival.time + cluster.route_s < min(o.finished for o in short) for o in short]
    assert sum(early) > 30
    assert np.array_equal(times(short)[early, 0], times(mixed)[early, 0])


def test_a_request_that_no_replica_can_hold_is_counted_and_left_out():
    arrivals = [Arrival(0, [(1, 5000)], 1, 1), Arrival(1, [(1, 50)], 1, 1)]
    figures = measure(one().run(arrivals, RoundRobin(), Continuous()), 1)
    assert (figures["requests"], figures["completed"]) == (2, 1)


def test_intervals_and_highest_rates():
    assert interval([1, 2, 3]) == pytest.approx((2 - 2.484, 2 + 2.484), abs=1e-3)  # t = 4.303
    assert interval([1]) is None
    curve = [(30, 9.0), (10, 1.0), (20, 3.0)]
    assert [highest_rate(curve, target) for target in (0.5, 6, 10)] == [None, 25, 30]


def test_resampled_errors_are_those_of_the_predictor(tmp_path):
    rng = np.random.default_rng(0)
    actual = rng.integers(1, 500, 5000)
    predicted = (0.5 * actual + 100) * rng.lognormal(0, 0.3, len(actual))
    ErrorTable.fit("test", predicted.tolist(), actual.tolist()).write(tmp_path / "errors.json")
    again = np.array(ErrorTable.read(tmp_path / "errors.json").predict(actual.tolist(), rng))
    assert np.abs(again - actual).mean() == pytest.approx(np.abs(predicted - actual).mean(), 0.15)
    assert np.median((again - actual)[actual < 100]) > 0 > np.median((again - actual)[actual > 400])
    assert ErrorTable.read(SHIPPED).prompts == 10_000
