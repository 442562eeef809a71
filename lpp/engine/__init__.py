"""Runs a step: a model with its KV cache, attention and sampling, or a cost model.

Importing this package does not import torch, so simulation starts at once.
"""

from lpp.engine.cost import CostModel, Work
from lpp.engine.engine import Engine, suited
from lpp.engine.job import Job, encoded_request, make_request
from lpp.engine.spec import EngineSpec, ModelSpec

__all__ = [
    "CostModel",
    "Engine",
    "EngineSpec",
    "Job",
    "ModelSpec",
    "Work",
    "encoded_request",
    "make_request",
    "suited",
]
