"""Device selection, transfers and mixed precision for torch.

Importing this module limits torch's threads to the CPU quota, which torch itself ignores.
"""

import functools
import os
import sys
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.errors import CutlineError
from cutline.utils.parallel import count_cpu_cores
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger

# Metal, cuBLAS and CUDA outside of torch's allocator raise a plain RuntimeError.
_OUT_OF_MEMORY_MESSAGES = ("out of memory", "CUBLAS_STATUS_ALLOC_FAILED")

if "OMP_NUM_THREADS" not in os.environ and torch.get_num_threads() > count_cpu_cores():
    torch.set_num_threads(count_cpu_cores())


def resolve_torch_device(name: str) -> torch.device:
    """Return the device `name`. "auto" selects a CUDA or Apple GPU if torch can use one."""
    if name == "auto":
        return _select_device()
    if name != "cpu" and (problem := _find_device_problem(name)):
        raise CutlineError(f"{problem} Pass {format_parameter('device', 'cpu')}.")
    return torch.device(name)


@functools.cache
def _select_device() -> torch.device:
    name = "mps" if sys.platform == "darwin" else "cuda"
    if problem := _find_device_problem(name):
        logger.warning("Running on the CPU. %s", problem)
        return torch.device("cpu")
    return torch.device(name)


def _find_device_problem(name: str) -> str | None:
    """torch also reports a card as available if it has no kernels for it, so one is run."""
    device_type, _, index = name.partition(":")
    backend = torch.get_device_module(device_type)
    if not backend.is_available() or int(index or 0) >= backend.device_count():
        return f"torch {torch.__version__} finds no '{name}' device."
    try:
        # Under torchrun, each process must create a context only on its own card.
        index = index or str(int(os.getenv("LOCAL_RANK", "0")) % backend.device_count())
        matrix = torch.ones(2, 2, device=f"{device_type}:{index}")
        (matrix @ matrix).sum().item()
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        return f"torch {torch.__version__} cannot use the '{name}' device: {cause}."
    return None


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or any(
        message in str(error) for message in _OUT_OF_MEMORY_MESSAGES
    )


def copy_array_to_device(array: NDArray[Any], device: torch.device | str) -> Tensor:
    """On CUDA, the copy is from pinned memory, so the host does not wait for queued kernels."""
    tensor = torch.from_numpy(array)
    if torch.device(device).type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def copy_to_device(arrays: Iterable[NDArray[Any]], device: torch.device | str) -> list[Tensor]:
    return [copy_array_to_device(array, device) for array in arrays]


def stage_array(array: NDArray[Any], device: torch.device, row_count: int) -> Tensor:
    """Copy `array` to host memory that is pinned for CUDA. Its last row pads it to `row_count`."""
    dtype = torch.from_numpy(np.empty(0, array.dtype)).dtype
    staged = torch.empty(row_count, *array.shape[1:], dtype=dtype, pin_memory=device.type == "cuda")
    rows = staged.numpy()
    rows[: len(array)], rows[len(array) :] = array, array[-1]
    return staged


def copy_to_host(tensor: Tensor) -> Tensor:
    """Wait for `tensor`, and return a copy that later kernels cannot overwrite."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=tensor.is_cuda).copy_(tensor)


def has_fast_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def get_matmul_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if has_fast_bfloat16(device) else torch.float32


def create_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=has_fast_bfloat16(device))
