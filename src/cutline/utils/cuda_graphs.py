"""CUDA graphs, which launch a function's kernels in one call and without the GIL."""

import functools
import os
from collections.abc import Callable
from typing import Any

import torch

from cutline.utils.progress import logger
from cutline.utils.torch_devices import is_out_of_memory


class ReplayedCall[Result]:
    """Runs a function once, captures it in the second call, and replays the graph from then on.

    The function must read and write the same tensors in each call, and must not synchronize with
    the host. A call overwrites the previous result. Other devices always run the function.
    """

    has_capture_failed = False

    def __init__(self, device: torch.device, pool: Any = None) -> None:
        """`pool` is that of another call, whose result this one may then overwrite."""
        self._device, self._is_warm = device, False
        self.pool = pool or (torch.cuda.graph_pool_handle() if device.type == "cuda" else None)
        self._captured: tuple[Any, Result] | None = None

    def run(self, function: Callable[[], Result]) -> Result:
        if self._is_warm and not self._captured and can_capture(self._device):
            try:
                self._captured = capture_graph(function, self._device, self.pool)
            except RuntimeError as error:
                if is_out_of_memory(error):
                    raise
                ReplayedCall.has_capture_failed = True
                logger.warning("Continuing without CUDA graphs, whose capture failed: %s", error)
        self._is_warm = True
        if not self._captured:
            return function()
        graph, result = self._captured
        graph.replay()
        return result


def can_capture(device: torch.device) -> bool:
    is_disabled = ReplayedCall.has_capture_failed or os.getenv("CUTLINE_CUDA_GRAPHS") == "0"
    return not is_disabled and has_graph_support(device)


def has_graph_support(device: torch.device) -> bool:
    return device.type == "cuda"


def capture_graph[Result](
    function: Callable[[], Result], device: torch.device, pool: Any
) -> tuple[Any, Result]:
    """Record the kernels of `function` without running them."""
    graph = torch.cuda.CUDAGraph()
    with (
        torch.cuda.stream(torch.cuda.current_stream()),  # a failed capture does not restore it
        # Other threads allocate pinned memory meanwhile, which the default mode forbids.
        torch.cuda.graph(
            graph, pool, stream=_get_capture_stream(device), capture_error_mode="thread_local"
        ),
    ):
        return graph, function()


@functools.cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
