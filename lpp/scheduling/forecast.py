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
    `longest_cdf` is the same for the longest of four responses.
    """

    length: int
    edges: NDArray[np.float64] | None = None
    cdf: NDArray[np.float64] | None = None
    longest_cdf: NDArray[np.float64] | None = None
    usable: bool = True

    @classmethod
    def point(cls, length: float | None, limit: int) -> "Forecast":
        """A raw estimate made safe: nonsense is marked unusable and stands for the limit."""
        # Rounding up to a cell may honestly overshoot the limit, but never double it.
        if length is None or not 0 < length <= max(2 * limit, limit + 100):
            return cls(limit, usable=False)
        return cls(min(limit, max(1, round(length))))

    @classmethod
    def exact(cls, length: int) -> "Forecast":
        """An oracle's."""
        return cls(length, np.array([length - 1.0, length]), np.array([0.0, 1.0]))

    def quantile(self, q: float) -> float:
        """The length that one response stays within with probability `q`."""
        return self.remaining(0, q)

    def longest_quantile(self, q: float) -> float:
        """The length that four responses all stay within with probability `q`."""
        if self.edges is None or self.longest_cdf is None:
            return self.length
        return float(np.interp(q, self.longest_cdf, self.edges))

    def remaining(self, generated: int, q: float = 0.5) -> float:
        """The `q` quantile of the tokens still to come, after `generated` tokens with no end."""
        if self.edges is None or self.cdf is None:
            return max(1, self.length - generated)
        passed = np.interp(generated, self.edges, self.cdf)
        return max(
            1.0, float(np.interp(passed + q * (1 - passed), self.cdf, self.edges)) - generated
        )

    def survival(self, lengths: NDArray[np.float64]) -> NDArray[np.float64]:
        """The chance that the response is longer than each of `lengths`."""
        if self.edges is None or self.cdf is None:
            return 1 / (1 + (lengths / self.length) ** 4)  # within half or double, 9 times in 10
        # Past the limit that the predictor knew, a heavy tail.
        tail = self.edges[-1] / np.maximum(lengths, self.edges[-1])
        return (1 - np.interp(lengths, self.edges, self.cdf)) * tail
