"""What a predictor tells a policy about one response's length."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, slots=True, eq=False)
class Forecast:
    """A point estimate and, where the predictor has one, a distribution.

    `length` is the median estimate of the target that the predictor was trained on.
    `cdf[i]` is the chance that one response has at most `edges[i]` tokens. The last edge is the
    limit that the predictor was trained for, and `1 - cdf[-1]` the chance of being cut there.
    """

    length: int
    edges: NDArray[np.float64] | None = None
    cdf: NDArray[np.float64] | None = None
    usable: bool = True

    @classmethod
    def point(cls, length: float | None, limit: int) -> "Forecast":
        """A raw estimate made safe: nonsense is marked unusable and stands for the limit."""
        # Rounding up to a cell may honestly overshoot the limit, but never double it.
        if length is None or not 0 < length <= max(2 * limit, limit + 100):
            return cls(limit, usable=False)
        return cls(min(limit, max(1, round(length))))

    def quantile(self, q: float) -> float:
        """The length that one response stays within with probability `q`."""
        return self.remaining(0, q)

    def remaining(self, generated: int, q: float = 0.5) -> float:
        """The `q` quantile of the tokens still to come, after `generated` tokens with no end."""
        if self.edges is None or self.cdf is None:
            return max(1, self.length - generated)
        passed = np.interp(generated, self.edges, self.cdf)
        return max(
            1.0, float(np.interp(passed + q * (1 - passed), self.cdf, self.edges)) - generated
        )
