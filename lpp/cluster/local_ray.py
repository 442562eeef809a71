"""Starts Ray so that nothing leaves this machine, or joins the cluster that the user names."""

import logging
import os
from typing import Any
from unittest import mock

from lpp.errors import UserError


def connect() -> Any:
    """The `ray` module, connected. `RAY_ADDRESS`, or an earlier `ray.init`, names a cluster."""
    try:
        import ray
    except ImportError:
        raise UserError("replicas need Ray; install it with: pip install ray") from None
    if ray.is_initialized():
        return ray
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    if (address := os.environ.get("RAY_ADDRESS") or "local") != "local":
        try:
            ray.init(address, **quiet)
        except (ConnectionError, RuntimeError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise UserError(f"cannot join the Ray cluster at {address}: {cause}") from error
        return ray

    # Ray has no public switch for either. Without the first, it finds its address by a route to a
    # public one, and listens on every interface. Even with the dashboard and usage reporting off,
    # the second asks cloud metadata addresses. `pyproject.toml` bounds Ray's version for these.
    os.environ[ray._private.ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR] = "0"
    with (
        mock.patch.object(ray._private.ray_constants, "ENABLE_RAY_CLUSTER", False),
        mock.patch.object(ray._private.node.Node, "start_api_server"),
    ):
        ray.init(
            "local",
            include_dashboard=False,
            object_store_memory=256 << 20,
            _system_config={"worker_niceness": 0},  # by default any other process starves them
            **quiet,
        )
    return ray
