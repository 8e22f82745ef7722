"""What a device's matmuls can do at best."""

import timeit
from collections.abc import Callable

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
    # A CPU without instructions for bfloat16 is several times faster in a layer's forward than in other products.
    return measured_matmul_rate(device, dtype, as_in_forward=True)


def measured_matmul_rate(device: torch.device, dtype: torch.dtype, as_in_forward: bool = False) -> float:
    size = _GPU_SIZE if is_gpu(device) else _CPU_SIZE
    square = torch.ones(size, size, dtype=dtype, device=device)
    weight = square.T if as_in_forward else square
    with fastest_matmul(device, dtype):
        return 2 * size**3 / seconds_of(lambda: square @ weight)


def seconds_of(work: Callable[[], torch.Tensor], repeats: int = 1) -> float:
    """The best of a few tries."""

    def run() -> None:
        for _ in range(repeats):
            result = work()
        result.flatten()[0].item()  # waits for the device

    return min(timeit.repeat(run, number=1, repeat=5)) / repeats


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
