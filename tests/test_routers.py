"""Each router's and queue's rule, on cases small enough to work out."""

import random

import pytest

from lpp.cluster import (
    CacheAware,
    HitRatioGroups,
    LeastOutstanding,
    LMetric,
    MarginalCost,
    MistralA6000,
    Preble,
    PrebleLength,
    Report,
    RoundRobin,
)
from lpp.cluster.tree import PrefixTree
from lpp.engine import Capacity, Core, answers
from lpp.engine.backends import Simulate
from lpp.scheduling import Forecast, Limits, Request


class Desk:
    """Drives a router as a cluster would."""

    def __init__(self, router, replicas=2, kv_tokens=100_000):
        self.router, self.kv_tokens, self.now, self.count = router, kv_tokens, 0.0, 0
        router.start(replicas, kv_tokens, MistralA6000())

    def send(self, prefix, size=1000, length=100, to=None):
        """A prompt of `size` shared tokens and 10 of its own; `to` overrules the router."""
        self.count += 1
        tokens = [prefix] * size + [-self.count] * 10
        if to is not None:
            self.router.choose = lambda *_: to
        chosen = self.router.route(
            Request(self.count, tokens, 500, forecast=Forecast(length)), self.now
        )
        vars(self.router).pop("choose", None)
        return chosen

    def report(self, finish=False, steps=0, free=None):
        """Every request has its first token, or has finished."""
        for replica in self.router.up:
            own = {id: f for id, f in self.router.flights.items() if f.replica == replica}
            started = [id for id, flight in own.items() if flight.first_token is None]
            finished = [(id, 100) for id in own] if finish else []
            room = self.kv_tokens if free is None else free
            self.router.observe(Report(replica, self.now, steps, room, started, finished))


@pytest.mark.parametrize("seed", range(20))
def test_the_tree_agrees_with_comparing_every_pair_of_prompts(seed):
    rng, tree, flying, seen = random.Random(seed), PrefixTree(3), [], [[], [], []]
    for _ in range(60):
        tokens, replica = rng.choices([0, 1], k=rng.randint(1, 9)), rng.randrange(3)
        leaf = tree.insert(tokens)
        matches = [
            [max(n for n in range(len(t) + 1) if t[:n] == tokens[:n]) for t in own] for own in seen
        ]
        assert tree.cached(leaf) == [max(own, default=0) for own in matches]
        tree.hold(leaf, replica)
        seen[replica].append(tokens)
        flying.append((leaf, replica, tokens))
        if rng.random() < 0.7:
            tree.release(*flying.pop(rng.randrange(len(flying)))[:2])
        prefixes = {tuple(t[: n + 1]) for _, r, t in flying if r == 0 for n in range(len(t))}
        assert tree.pinned[0] == len(prefixes)
    for leaf, replica, _ in flying:
        tree.release(leaf, replica)
        tree.trim(replica, rng.randrange(12))
    for replica in range(3):
        tree.trim(replica, 0)
    assert (tree.root.children, tree.pinned, tree.idle) == ({}, [0] * 3, [0] * 3)


def test_a_router_forgets_the_least_recently_used_prefix_when_a_replica_fills():
    desk = Desk(CacheAware())
    for prefix in (1, 2, 1):
        desk.send(prefix, to=0)
        desk.report(finish=True)
    desk.report(free=1300)
    tree = desk.router.tree
    assert [tree.cached(tree.insert([prefix] * 1000))[0] for prefix in (1, 2)] == [1000, 0]


def test_round_robin_and_least_outstanding():
    desk = Desk(RoundRobin(), 3)
    chosen = [desk.send(1) for _ in range(6)]
    assert sorted(chosen[:3]) == [0, 1, 2] and chosen[:3] == chosen[3:]
    desk = Desk(LeastOutstanding(), 3)
    for replica in (0, 0, 2):
        desk.send(1, to=replica)
    assert desk.send(1) == 1


def test_sglang_follows_a_long_match_until_the_loads_are_far_apart():
    desk = Desk(CacheAware(balance_abs=4))
    desk.send(1, to=0)
    assert [desk.send(1) for _ in range(5)] == [0, 0, 0, 0, 1]
    desk = Desk(CacheAware())
    desk.send(1, size=2, to=0)
    assert desk.send(1, size=2) == 1  # 2 tokens of 12 are under the threshold


@pytest.mark.parametrize("running, chosen", [(9, 0), (11, 1)])
def test_lmetric_multiplies_new_tokens_by_batch_size(running, chosen):
    desk = Desk(LMetric())
    for _ in range(running):
        desk.send(1, size=100, to=0)
    desk.report()
    assert desk.send(1, size=100) == chosen  # 10 * (running + 1) against 110 * 1


def test_preble_exploits_a_long_match_and_explores_on_a_short_one():
    desk = Desk(Preble(decode_heavy=None))
    for _ in range(5):
        desk.send(1, to=0)
    assert desk.send(1) == 0
    assert desk.send(1, size=5) == 1


@pytest.mark.parametrize("decode_heavy, chosen", [(0.7, 0), (None, 1)])
def test_preble_explores_towards_a_decode_heavy_replica(decode_heavy, chosen):
    desk = Desk(Preble(decode_heavy=decode_heavy))
    for _ in range(5):
        desk.send(1, to=0)
    desk.report()
    assert desk.send(2) == chosen


@pytest.mark.parametrize("popular", [0, 1])
def test_preble_avoids_evicting_a_popular_prefix(popular):
    desk = Desk(Preble(decode_heavy=None))
    for _ in range(8):
        desk.send(1, size=4000, to=popular)
    for prefix in range(2, 11):  # a little more prefill in all, and nothing that is used twice
        desk.send(prefix, size=700, to=1 - popular)
    desk.report(finish=True)
    assert desk.router.load(popular) < desk.router.load(1 - popular)
    desk.router.unused = [0, 0]
    assert desk.send(99, size=1000) == 1 - popular


def test_preble_moves_one_of_two_prefixes_off_a_busy_replica():
    desk = Desk(Preble())
    for i in range(100):
        desk.send(1 if i % 3 else 2, to=0)
    assert (desk.send(1), desk.send(2)) == (0, 1)


@pytest.mark.parametrize("later_wait, chosen", [(1.5, 0), (2.5, 1)])
def test_preble_copies_a_prefix_once_its_wait_doubles(later_wait, chosen):
    desk = Desk(Preble())
    for wait in (1, later_wait):
        for _ in range(50):
            desk.send(1, to=0)
        desk.now += wait
        desk.report()
    desk.send(1)
    assert desk.send(1) == chosen


@pytest.mark.parametrize(
    "router, chosen", [(Preble(), 0), (PrebleLength(), 1), (MarginalCost(), 1)]
)
def test_one_long_response_outweighs_two_short_ones_for_a_router_that_knows(router, chosen):
    desk = Desk(router)
    for prefix, length, replica in ((1, 500, 0), (2, 5, 1), (3, 5, 1)):
        desk.send(prefix, size=3000, length=length, to=replica)
    desk.report()
    assert desk.send(4, size=10, length=400) == chosen


def test_lpp_counts_only_the_work_that_is_left():
    desk = Desk(MarginalCost())
    desk.send(1, length=400, to=0)
    desk.report(steps=0)
    desk.send(2, length=200, to=1)
    desk.report(steps=390)
    assert desk.send(3, length=300) == 0


def test_lpp_keeps_a_prefix_together_and_copies_it_only_when_it_is_hot():
    desk = Desk(MarginalCost())
    chosen = []
    for _ in range(100):
        chosen.append(desk.send(1))
        desk.report()
    assert chosen[0] == chosen[1]  # a second prefill would cost more than sharing steps does
    assert 40 <= sum(chosen) <= 60


def test_lpp_avoids_a_replica_whose_memory_will_fill():
    def chosen(kv_tokens):
        desk = Desk(MarginalCost(), kv_tokens=kv_tokens)
        for i in range(8):
            desk.send(1, size=500, length=100, to=0)  # one prefix: many keys, little memory
            if i < 6:
                desk.send(2 + i, size=500, length=100, to=1)
        desk.report()
        return desk.send(99, size=10)

    assert (chosen(100_000), chosen(3500)) == (1, 0)


def test_lpp_pays_for_a_dear_forecast_only_while_memory_is_short():
    desk = Desk(MarginalCost(), kv_tokens=3000)
    desk.send(0)
    assert desk.router.wants_forecast(0.0001) and not desk.router.wants_forecast(0.01)
    for prefix in range(1, 8):
        desk.send(prefix)
    assert desk.router.wants_forecast(0.01)


@pytest.mark.parametrize(
    "router", [RoundRobin(), CacheAware(), LMetric(), Preble(), MarginalCost()], ids=repr
)
def test_a_dead_replica_gives_back_its_requests_and_gets_no_more(router):
    desk = Desk(router, 3)
    for replica in (0, 1, 1):
        desk.send(replica, to=replica)
    assert [request.id for request in router.remove(1, 0.0)] == [2, 3]
    assert 1 not in {desk.send(1) for _ in range(200)}


def served(queue, requests, warm=()):
    """The order in which a replica finishes one-token requests, one at a time."""
    core = Core(queue, Simulate(MistralA6000()), Capacity(100_000, Limits(rows=1)))
    if warm:
        list(answers(core, [Request(-1, list(warm), 1)]))
    return [request.id for request in answers(core, requests, lambda _: 1)]


def test_prebles_queue_starts_with_the_best_cached_and_gives_each_group_a_turn():
    cached = [0, 0, 50, 95, 95]
    requests = [Request(i, [7] * n + [100 + i] * (100 - n), 1) for i, n in enumerate(cached)]
    # The request that warms the cache takes group 0's turn.
    assert served(HitRatioGroups(), requests, warm=[7] * 100) == [3, 2, 0, 4, 1]
