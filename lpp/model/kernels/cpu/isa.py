"""The instruction set that Numba compiles for: the host's, unless `NUMBA_CPU_FEATURES` caps it."""

from numba import config
from numba.core.codegen import get_host_cpu_features

_listed = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
_FEATURES = {name[1:] for name in _listed.split(",") if name.startswith("+")}

AVX2 = {"avx2", "fma"} <= _FEATURES
AVX512 = "avx512bw" in _FEATURES
BF16 = "avx512bf16" in _FEATURES
VNNI = ("avx512vnni" if AVX512 else "avxvnni") in _FEATURES
AMX = "amx-bf16" in _FEATURES

NAME = " ".join(
    ["AVX-512" if AVX512 else "AVX2" if AVX2 else "no AVX2"]
    + [name for name, has in (("BF16", BF16), ("VNNI", VNNI), ("AMX", AMX)) if has]
)
