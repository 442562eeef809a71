"""The operations of a decoder layer: plain torch, and a faster version for each device."""

import torch

from lpp.model.kernels.plain import Kernels


def fast_kernels(device: torch.device, dtype: torch.dtype, w8a8: bool = False) -> Kernels:
    if device.type == "cuda":
        from lpp.model.kernels.cuda import CudaKernels

        return CudaKernels()
    from lpp.model.kernels.cpu.kernels import CpuKernels

    return CpuKernels(dtype, w8a8)
