"""How close forecasts come to the lengths of real responses."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lpp.scheduling import Forecast


def accuracy(predicted: Sequence[float], actual: Sequence[float]) -> dict[str, Any]:
    """The paper's metrics, with 95% bootstrap intervals."""
    errors = np.subtract(predicted, actual, dtype=float)
    each = {"error": abs(errors), "acc50": abs(errors) <= 50, "acc100": abs(errors) <= 100}
    return {
        "n": len(errors),
        **{name: float(values.mean()) for name, values in each.items()},
        **{f"{name}_interval": _interval(values) for name, values in each.items()},
        "kendall_tau": kendall_tau(predicted, actual),
        "underestimated": float((errors < 0).mean()),
    }


def kendall_tau(predicted: Sequence[float], actual: Sequence[float]) -> float:
    from scipy.stats import kendalltau

    tau = kendalltau(predicted, actual).statistic if len(actual) > 1 else np.nan
    return 0.0 if np.isnan(tau) else float(tau)  # a constant ranks nothing


def coverage(
    forecasts: Sequence[Forecast], lengths: Sequence[Sequence[float]], limit: int,
    levels: Sequence[float],
) -> list[float]:  # fmt: skip
    """The share of single responses within each quantile.

    A response cut at the limit might have ended anywhere past it. Where the quantile lies there
    too, it counts with the chance that the forecast gives it, as is usual for censored data.
    """
    within = np.zeros(len(levels))
    for forecast, responses in zip(forecasts, lengths, strict=True):
        assert forecast.cdf is not None
        ends = forecast.cdf[-1]
        for i, q in enumerate(levels):
            bound, cut = forecast.quantile(q), max(0.0, q - ends) / max(1e-9, 1 - ends)
            within[i] += np.mean([cut if n >= limit else n <= bound for n in responses])
    return (within / len(forecasts)).tolist()


def _interval(values: NDArray[Any]) -> list[float]:
    rng = np.random.default_rng(0)
    means = [rng.choice(values, len(values)).mean() for _ in range(1000)]
    return np.quantile(means, [0.025, 0.975]).tolist()
