"""What a measurement depends on besides its config."""

import inspect
import os
import platform
import sys
from abc import ABC
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil

from lpp.settings import digest

_OUTSIDE = (
    "reporting",
    "commands",
    "cli.py",
    "llm.py",
    "outputs.py",
)  # no measurement runs through these


@cache
def environment(with_torch: bool) -> dict[str, Any]:
    """Simulation has no need of torch, so it is asked about the device only `with_torch`."""
    facts: dict[str, Any] = {
        "platform": platform.platform(),
        "python": platform.python_version(),
        "cores": os.cpu_count(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        **{name: metadata.version(name) for name in ("torch", "transformers", "peft", "numba")},
    }
    if with_torch:
        import torch

        from lpp.model.device import cpu_name

        facts["cpu"] = cpu_name()
        facts["threads"] = torch.get_num_threads()
        facts["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None
    return facts


def hardware(device: str) -> str:
    """What `device` stands for on this machine, in words."""
    if "torch" not in sys.modules:  # then no device was used
        return f"{os.cpu_count()} cores of {platform.machine()}"
    import torch

    from lpp.model.device import describe

    return describe(
        torch.device(device.replace("auto", "cuda") if torch.cuda.is_available() else "cpu")
    )


def code_version(*objects: object) -> str:
    """Changes with any edit to lpp's measuring code, or to the user's classes among `objects`."""
    theirs = (item for item in objects if item and not type(item).__module__.startswith("lpp."))
    return digest(_package_version(), list(map(source_version, theirs)))


def source_version(item: object) -> str:
    """Changes with any edit to the files that define the class of `item` and its bases."""
    files = [inspect.getfile(kind) for kind in type(item).__mro__ if kind not in (ABC, object)]
    return digest([Path(file).read_text("utf-8") for file in files])


@cache
def _package_version() -> str:
    root = Path(__file__).parents[1]
    files = (file for file in root.rglob("*.py") if file.relative_to(root).parts[0] not in _OUTSIDE)
    return digest([file.read_text("utf-8") for file in sorted(files)])
