"""Rough prices of a replica's work, in units of one prefilled token.

Placing depends only on these ratios, which are used on every machine. They are round figures for a
7B model on a GPU, and close to those of `MistralA6000`, so its simulations flatter them.
"""

import numpy as np
from numpy.typing import NDArray

STEP = 200.0  # reading the weights once
KEY = 1 / 1000  # reading one token's KV, for one decoded token
PAIR = 1 / 40_000  # the same, for one prefilled token


def prefill[Tokens: (float, NDArray[np.float64])](start: Tokens, end: float) -> Tokens:
    """Computing a prompt from position `start` up to `end`."""
    return (end - start) * (1 + PAIR * end)
