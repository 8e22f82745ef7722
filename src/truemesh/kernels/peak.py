"""What a device's matmuls can do at best."""

import time

import torch

from truemesh.devices import gpu_name, is_gpu
from truemesh.kernels.blas import fastest_matmul

# The side of the square matrices that are timed.
_GPU_SIZE, _CPU_SIZE = 4096, 768


def matmul_peak(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s, the denominator of MFU: the maker's figure for a known GPU in bfloat16, else a measured one."""
    if is_gpu(device) and dtype == torch.bfloat16:
        name = gpu_name(device)
        for model, teraflops in _DENSE_BFLOAT16_TERAFLOPS.items():
            if model in name:
                return teraflops * 1e12
    return measured_matmul_rate(device, dtype)


def measured_matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    size = _GPU_SIZE if is_gpu(device) else _CPU_SIZE
    square = torch.ones(size, size, dtype=dtype, device=device)
    best = float("inf")
    with fastest_matmul(device, dtype):
        for _ in range(5):
            started = time.perf_counter()
            (square @ square)[0, 0].item()
            best = min(best, time.perf_counter() - started)
    return 2 * size**3 / best


# The first match wins.
_DENSE_BFLOAT16_TERAFLOPS = {
    "A100": 312,
    "GB200": 2500,
    "B200": 2250,
    "H100 PCIe": 756,
    "H100 NVL": 835,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "MI300X": 1307,
}
