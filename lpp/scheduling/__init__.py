"""Who runs in the next step: policies, orders and KV accounting, with no torch."""

from lpp.scheduling.blocks import BlockPool
from lpp.scheduling.continuous import Continuous
from lpp.scheduling.forecast import Forecast
from lpp.scheduling.gittins import Gittins
from lpp.scheduling.length_aware import LengthAware, LongestFirst
from lpp.scheduling.orders import (
    ArrivalOrder,
    LeastServed,
    Order,
    ShortestPredicted,
    ShortestPrompt,
)
from lpp.scheduling.policy import Limits, Policy, Step
from lpp.scheduling.request import Request
from lpp.scheduling.sampling import SamplingParams
from lpp.scheduling.sequence import SequenceScheduling
from lpp.scheduling.static import Vanilla

__all__ = [
    "ArrivalOrder",
    "BlockPool",
    "Continuous",
    "Forecast",
    "Gittins",
    "LeastServed",
    "LengthAware",
    "Limits",
    "LongestFirst",
    "Order",
    "Policy",
    "Request",
    "SamplingParams",
    "SequenceScheduling",
    "ShortestPredicted",
    "ShortestPrompt",
    "Step",
    "Vanilla",
]
