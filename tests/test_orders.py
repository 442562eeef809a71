"""Each order's rule, on cases small enough to work out."""

from math import log2

import numpy as np
import pytest

from lpp.engine import Capacity, Core, CostModel, answers
from lpp.engine.backends import Simulate
from lpp.scheduling import (
    ArrivalOrder,
    Continuous,
    Forecast,
    Gittins,
    LeastServed,
    LengthAware,
    Limits,
    Request,
    ShortestPredicted,
    ShortestPrompt,
)

SECOND_A_STEP = CostModel(origin="test", step_s=1, token_s=0, kv_tokens=4096)
BY_LENGTH = {"prefill_cost": 0, "context_cost": 0}


def one_at_a_time(order, kv=1 << 16):
    return Core(Continuous(order=order), Simulate(SECOND_A_STEP), Capacity(kv, Limits(rows=1)))


def known(id, length, prompt=4):
    exact = Forecast(length, np.array([length - 1.0, length]), np.array([0.0, 1]))
    return Request(id, [id + 1] * prompt, 4000, forecast=exact)


def finishing(order, requests, lengths):
    return [r.id for r in answers(one_at_a_time(order), requests, lengths.__getitem__)]


@pytest.mark.parametrize(
    ("order", "expected"),
    [
        (ArrivalOrder(), [0, 1, 2, 3]),
        (ShortestPrompt(), [2, 0, 3, 1]),
        (LeastServed(quantum=16), [1, 3, 2, 0]),
        (ShortestPredicted(patience_s=1e6), [1, 3, 2, 0]),
        (Gittins(), [1, 3, 2, 0]),
        (Gittins(patience=0), [0, 1, 2, 3]),
    ],
    ids=str,
)
def test_who_finishes_first(order, expected):
    lengths, prompts = [400, 10, 100, 40], [3, 5, 2, 4]
    assert finishing(order, list(map(known, range(4), lengths, prompts)), lengths) == expected


def test_a_likely_short_answer_is_tried_first_only_if_it_can_be_given_up():
    """The first is 10 tokens long, or 1 time in 5 it is 3,000. The second is surely 200."""
    gamble = Forecast(10, np.array([9.0, 10, 2999, 3000]), np.array([0, 0.8, 0.8, 1]))
    for preemptive, length, ends in (
        (True, 10, [10, 210]),
        (True, 3000, [3200, 216]),
        (False, 10, [210, 200]),
    ):
        requests = [Request(0, [1], 4000, forecast=gamble), known(1, 200)]
        finishing(Gittins(preemptive=preemptive, **BY_LENGTH), requests, [length, 200])
        assert [request.finish_time for request in requests] == ends


@pytest.mark.parametrize("stream", [300, 600])
def test_lpp_lets_only_so_many_overtake(stream):
    lengths = [400] + [2] * stream
    order = Gittins(patience=20, **BY_LENGTH)
    place = finishing(order, list(map(known, range(len(lengths)), lengths)), lengths).index(0)
    assert 20 < place <= 20 * log2(4000)


def test_the_starvation_guard_gives_a_long_request_its_turn():
    lengths = [30] + [10] * 40
    requests = list(map(known, range(41), lengths))
    finishing(ShortestPredicted(patience_s=100, quantum=64), requests, lengths)
    assert 100 < requests[0].first_token_time < requests[0].finish_time
    finishing(
        ShortestPredicted(patience_s=1e6), requests := list(map(known, range(41), lengths)), lengths
    )
    assert requests[0].first_token_time == 401


def test_a_preempted_request_resumes_from_its_own_kv():
    core, long = one_at_a_time(Gittins()), known(0, 500, prompt=100)
    core.add(long, 500)
    while long.generated < 50:
        core.step(until=core.now() + 1)
    short = known(1, 5)
    core.add(short, 5)
    while len(core):
        core.step()
    assert short.finish_time == 55 and long.finish_time == 505 and not long.recomputed
    assert core.work.tokens == 100 + 499 + 4 + 4


def test_a_stream_goes_ahead_of_a_batch_job():
    core = Core(LengthAware(), Simulate(SECOND_A_STEP), Capacity(4096, Limits(rows=2)))
    for i in range(20):
        core.add(Request(i, [i], 100))
    core.step()
    core.add(stream := Request(99, [99], 5, streamed=True))
    while not stream.finish_reason:
        core.step()
    assert stream.finish_time == 6
