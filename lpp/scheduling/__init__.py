"""Who runs in the next step: policies and KV accounting, on integers alone."""

from lpp.scheduling.blocks import BlockPool
from lpp.scheduling.continuous import Continuous
from lpp.scheduling.forecast import Forecast
from lpp.scheduling.length_aware import LengthAware
from lpp.scheduling.policy import Limits, Policy, Step
from lpp.scheduling.request import Request, SamplingParams
from lpp.scheduling.sequence import SequenceScheduling
from lpp.scheduling.static import Vanilla

__all__ = [
    "BlockPool",
    "Continuous",
    "Forecast",
    "LengthAware",
    "Limits",
    "Policy",
    "Request",
    "SamplingParams",
    "SequenceScheduling",
    "Step",
    "Vanilla",
]
