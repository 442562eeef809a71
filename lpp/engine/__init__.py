"""The core that answers requests, with its backends: a model, or a cost model.

Importing this package does not import torch, so simulation starts at once.
"""

from lpp.engine.capacity import Capacity
from lpp.engine.core import Core, Delta
from lpp.engine.cost import CostModel, Work
from lpp.engine.engine import Engine
from lpp.engine.job import answers, encoded_request, make_request
from lpp.engine.spec import EngineSpec
from lpp.model.spec import ModelSpec

__all__ = [
    "Capacity",
    "Core",
    "CostModel",
    "Delta",
    "Engine",
    "EngineSpec",
    "ModelSpec",
    "Work",
    "answers",
    "encoded_request",
    "make_request",
]
