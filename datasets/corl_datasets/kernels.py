"""The environment variables that make a build process compute the same bits on every x86-64 processor with AVX2.

Numerical libraries select kernels for the processor when they are loaded. Kernels round differently, and a rollout
amplifies the last bit of one action into different episodes.
"""

import os

import numpy as np
from numpy._core._multiarray_umath import __cpu_features__  # type: ignore[import-not-found]

# A matrix product that is split among threads also rounds differently.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}
_KERNEL_VARIABLE_PREFIXES = (
    "ATEN_",
    "DNNL_",
    "GLIBC_TUNABLES",
    "MKL_DEBUG_",
    "MKL_DOMAIN_",
    "NPY_",
    "ONEDNN_",
    "OPENBLAS_",
    "TORCH_MKLDNN_",
)
_AVX2_KERNELS = {
    "OPENBLAS_CORETYPE": "Haswell",
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "MKL_CBWR": "AVX2",
}
_WIDE_DISPATCH_PREFIXES = ("X86_V4", "AVX512", "AVX10")


def has_avx2() -> bool:
    """Return whether the processor has AVX2 and FMA3, regardless of the dispatch targets disabled in NumPy."""
    return bool(__cpu_features__.get("AVX2") and __cpu_features__.get("FMA3"))


def make_build_environment() -> dict[str, str]:
    """Return a copy of `os.environ` that selects one thread and, if the processor has AVX2, the AVX2 kernels."""
    if not has_avx2():
        return {**os.environ, **_ONE_THREAD}
    extensions = np.show_config(mode="dicts")["SIMD Extensions"]
    dispatch_targets = [*extensions.get("found", ()), *extensions.get("not found", ())]
    wide_targets = [target for target in dispatch_targets if target.startswith(_WIDE_DISPATCH_PREFIXES)]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(_KERNEL_VARIABLE_PREFIXES)}
    return {**inherited, **_ONE_THREAD, **_AVX2_KERNELS, "NPY_DISABLE_CPU_FEATURES": " ".join(wide_targets)}
