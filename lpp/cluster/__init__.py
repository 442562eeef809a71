"""Many replicas of the engine: routers, the cluster simulation, and real replicas on Ray."""

from lpp.cluster.baselines import CacheAware, LeastOutstanding, LMetric, RoundRobin
from lpp.cluster.marginal import MarginalCost
from lpp.cluster.preble import Preble, PrebleLength
from lpp.cluster.profile import MistralA6000
from lpp.cluster.queues import HitRatioGroups, ShortestFirst
from lpp.cluster.router import Report, Router
from lpp.cluster.simulation import Cluster

__all__ = [
    "CacheAware",
    "Cluster",
    "HitRatioGroups",
    "LMetric",
    "LeastOutstanding",
    "MarginalCost",
    "MistralA6000",
    "Preble",
    "PrebleLength",
    "Report",
    "RoundRobin",
    "Router",
    "ShortestFirst",
]
