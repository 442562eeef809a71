"""Chooses the device and the type, and says what to install when a GPU cannot be used in full."""

import logging
import os
import platform
import re
import shutil
import subprocess
import sysconfig
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, cast

import torch

from lpp.errors import UserError
from lpp.model.spec import DType
from lpp.model.threads import fit_threads
from lpp.model.torch_private import cpu_has_bfloat16

log = logging.getLogger(__name__)

# PyPI's torch is built for CUDA 13, which needs driver 580 and has no kernels for a V100 or older.
_FOR_OLDER = (
    f"pip install --force-reinstall torch=={torch.__version__.partition('+')[0]} "
    "--index-url https://download.pytorch.org/whl/cu126"
)
_CUDA_13_DRIVER = 580
# Relative error of the logits. Half precision differs this much between two right answers.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


class Gpu(NamedTuple):
    name: str
    driver: str


def pick_device(name: str = "auto") -> torch.device:
    """`auto` is the CPU only where no GPU was meant to be used."""
    fit_threads()
    kind, _, index = name.partition(":")
    if kind in ("auto", "cuda") and (fault := gpu_fault(int(index) if index.isdecimal() else 0)):
        if kind == "cuda" or torch.version.cuda:
            raise UserError(f"{fault}; to run on the CPU instead, set the device to cpu")
        _warn_once(f"Running on the CPU, because {fault}")
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    count = {"cpu": 1, "cuda": torch.cuda.device_count()}.get(kind, 0)
    if (index or "0") not in map(str, range(count)):
        raise UserError(f"this machine has no device {name!r}; use auto, cpu, cuda or cuda:N")
    return torch.device(name)


def pick_dtype(name: DType, device: torch.device) -> torch.dtype:
    if name != "auto":
        return getattr(torch, name)
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
        return torch.bfloat16 if native else torch.float16
    # torch's emulated bfloat16 is slower than float32; `precision.for_generating` knows better.
    return torch.bfloat16 if cpu_has_bfloat16() else torch.float32


def dtype_name(dtype: torch.dtype) -> DType:
    return cast(DType, str(dtype).removeprefix("torch."))


def current(device: torch.device) -> AbstractContextManager[Any]:
    """Triton and CUDA graphs work on the current device, whichever the tensors are on."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def describe(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    threads = torch.get_num_threads()
    return f"{threads} core{'s' * (threads > 1)} of {cpu_name()}"


def cpu_name() -> str:
    capabilities: dict[str, Any] = getattr(torch.cpu, "get_capabilities", dict)()
    return capabilities.get("cpu_name", platform.machine())


@cache
def installed_gpu() -> Gpu | None:
    """The first GPU that NVIDIA's driver lists, whether or not torch can use it."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
    try:
        listed = subprocess.run(query, capture_output=True, text=True, timeout=20).stdout
    except (OSError, subprocess.TimeoutExpired):
        return None
    found = re.match(r"(.+), (\d[\d.]*)$", listed, re.MULTILINE)
    return Gpu(*found.groups()) if found else None


def gpu_fault(index: int = 0) -> str | None:
    """Why this torch cannot run on a GPU that the machine has, and what would."""
    if torch.cuda.is_available():
        if not torch.version.cuda or index >= torch.cuda.device_count():
            return None
        major, minor = torch.cuda.get_device_capability(index)
        return _kernel_fault(torch.cuda.get_device_name(index), 10 * major + minor)
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if hidden or not (gpu := installed_gpu()):
        return None
    cause = f"torch {torch.__version__} cannot use this machine's {gpu.name} (driver {gpu.driver})"
    if int(gpu.driver.partition(".")[0]) < _CUDA_13_DRIVER:
        return f"{cause}; install driver {_CUDA_13_DRIVER} or later, or run: {_FOR_OLDER}"
    if not torch.version.cuda:
        return f"{cause}; it is a CPU build, so install a CUDA build from pytorch.org"
    return f"{cause}; check CUDA_VISIBLE_DEVICES, and that this job was given the GPU"


def _kernel_fault(name: str, capability: int) -> str | None:
    built = re.findall(r"(sm|compute)_(\d+)", " ".join(torch.cuda.get_arch_list()))
    # A binary runs on later minor versions, and PTX on anything later.
    older = [(kind, int(number)) for kind, number in built if int(number) <= capability]
    if not built or any(kind == "compute" or n // 10 == capability // 10 for kind, n in older):
        return None
    cure = "install a build for a later CUDA from pytorch.org" if older else f"run: {_FOR_OLDER}"
    return f"torch {torch.__version__} has no kernels for the {name}; {cure}"


def c_compiler() -> str | None:
    """The one that Triton would call."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def triton_fault() -> str | None:
    """What Triton lacks to build the launchers of the GPU kernels."""
    if not find_spec("triton"):
        return "Triton is missing; run: pip install triton"
    if not c_compiler():
        return "Triton needs a C compiler; install gcc (apt install gcc), or set CC"
    if not (Path(sysconfig.get_config_var("INCLUDEPY")) / "Python.h").is_file():
        version = sysconfig.get_python_version()
        return f"Triton needs Python.h; install Python's headers (apt install python{version}-dev)"
    return None


@cache
def _warn_once(message: str) -> None:
    log.warning(message)
