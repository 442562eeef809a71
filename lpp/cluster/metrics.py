"""The figures of one simulated run."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from lpp.cluster.router import Router
from lpp.cluster.simulation import Cluster, Outcome
from lpp.cluster.workloads import Arrival
from lpp.errors import UserError
from lpp.scheduling import Policy


def simulated(
    cluster: Cluster, arrivals: Sequence[Arrival], router: Router, queue: Policy
) -> dict[str, float]:
    """One run. It is here so that a worker process has little to import."""
    return measure(cluster.run(arrivals, router, queue), cluster.replicas)


def measure(outcomes: Sequence[Outcome], replicas: int) -> dict[str, float]:
    """Times run from when a request was sent, and so include routing and prediction."""
    if not (done := [outcome for outcome in outcomes if outcome.replica >= 0]):
        raise UserError("no request fits in a replica's KV cache; raise its kv_tokens")
    sent, first, end, length, size = np.array(
        [
            (o.arrival.time, o.first_token, o.finished, o.arrival.length, o.arrival.size)
            for o in done
        ]
    ).T
    latency, ttft = end - sent, first - sent
    tokens = np.bincount([outcome.replica for outcome in done], length, replicas)
    decisions = [outcome.decision_s for outcome in done]
    # The middle of the run, which is free of the cold start and of the last stragglers.
    early, late = np.quantile(end, [0.2, 0.8])
    figures = {
        "requests": len(outcomes),
        "completed": len(done),
        "mean_latency_s": latency.mean(),
        "p50_latency_s": np.median(latency),
        "p99_latency_s": np.quantile(latency, 0.99),
        "mean_ttft_s": ttft.mean(),
        "p99_ttft_s": np.quantile(ttft, 0.99),
        "mean_latency_per_token_s": (latency / length).mean(),
        "throughput": 0.6 * len(done) / (late - early) if late > early else len(done) / end.max(),
        "cache_hit_ratio": max(0, 1 - sum(outcome.prefilled for outcome in done) / size.sum()),
        "imbalance": tokens.max() / tokens.mean(),
        "preempted_ratio": fmean(outcome.preempted for outcome in done),
        "predict_s": fmean(outcome.predict_s for outcome in done),
        "host_decision_s": fmean(decisions),
    }
    return {key: float(value) for key, value in figures.items()}


def highest_rate(curve: Sequence[tuple[float, float]], target: float) -> float | None:
    """Where a latency first crosses `target`, between the (rate, latency) points around it.

    It is the last rate if the latency never crosses, and None if it is above from the first.
    """
    held = None
    for rate, latency in sorted(curve):
        if latency > target:
            return held and float(np.interp(target, [held[1], latency], [held[0], rate]))
        held = rate, latency
    return held and held[0]
