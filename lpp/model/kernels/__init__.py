"""The operations of a decoder layer: plain torch, and a faster version for each device."""

import torch

from lpp.model.kernels.plain import Kernels


def fast_kernels(device: torch.device) -> Kernels:
    if device.type == "cuda":
        from lpp.model.kernels.cuda import CudaKernels

        return CudaKernels()
    from lpp.model.kernels.cpu import CpuKernels

    return CpuKernels()
