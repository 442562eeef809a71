"""The figures of one run."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lpp.cluster.router import Router
from lpp.cluster.simulation import Cluster, Outcome
from lpp.cluster.workloads import Arrival
from lpp.errors import UserError
from lpp.scheduling import Policy

Floats = NDArray[np.float64]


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
    tokens = np.bincount([outcome.replica for outcome in done], length, replicas)
    decisions = [outcome.decision_s for outcome in done]
    figures = {
        "requests": len(outcomes),
        "completed": len(done),
        **latencies(sent, first, end, length),
        "cache_hit_ratio": sum(outcome.cached for outcome in done) / size.sum(),
        "imbalance": tokens.max() / tokens.mean(),
        "preempted_ratio": fmean(outcome.preempted for outcome in done),
        "predict_s": fmean(outcome.predict_s for outcome in done),
        "host_decision_s": fmean(decisions),
    }
    return {key: float(value) for key, value in figures.items()}


def latencies(sent: Floats, first: Floats, end: Floats, length: Floats) -> dict[str, float]:
    """From when each request was sent, got its first token and ended, and its response's length."""
    latency, ttft = end - sent, first - sent
    # The middle of the run, which is free of the cold start and of the last stragglers.
    early, late = np.quantile(end, [0.2, 0.8])
    throughput = 0.6 * len(end) / (late - early) if late > early else len(end) / latency.max()
    return {
        "mean_latency_s": float(latency.mean()),
        "p50_latency_s": float(np.median(latency)),
        "p99_latency_s": float(np.quantile(latency, 0.99)),
        "mean_ttft_s": float(ttft.mean()),
        "p99_ttft_s": float(np.quantile(ttft, 0.99)),
        "mean_latency_per_token_s": float((latency / length).mean()),
        "throughput": float(throughput),
    }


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
