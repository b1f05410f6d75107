"""The one thread that runs inference on a GPU, for every model and caller in the process."""

import contextlib
import threading
import traceback
import weakref
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import torch
from torch import nn

from cutline.utils.device_batches import DeviceMemoryError
from cutline.utils.torch_devices import is_out_of_memory

_MAX_WORKSPACES = 32


class DeviceThread:
    """Runs functions one at a time and without gradients. Metal requires a single thread."""

    _instances: ClassVar[dict[torch.device, "DeviceThread"]] = {}
    _instances_lock = threading.Lock()

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._executor = ThreadPoolExecutor(1, f"cutline-{device}")
        self._workspaces: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Any]]
        self._workspaces = weakref.WeakKeyDictionary()

    @classmethod
    def get_instance(cls, name: str) -> "DeviceThread":
        if (device := torch.device(name)) == torch.device("cuda"):
            device = torch.device("cuda", torch.cuda.current_device())
        with cls._instances_lock:
            return cls._instances.setdefault(device, cls(device))

    def run[Result](
        self, function: Callable[[], Result], dtype: torch.dtype = torch.float32
    ) -> Result:
        """Call `function` on the thread, with matrix products in `dtype`, and wait for it.

        Raises:
            DeviceMemoryError: The device ran out of memory. Every workspace has been freed.
        """
        return self._executor.submit(self._run_function, function, dtype).result()

    def load_module(self, module: nn.Module, dtype: torch.dtype) -> None:
        """Move `module` to the device. Only its linear layers are cast to `dtype`.

        Norms, embeddings and the residual stream keep the precision of float32.
        """
        for layer in module.modules():
            if isinstance(layer, nn.Linear):
                layer.to(dtype)
        self.run(lambda: module.to(self.device))

    def get_workspace[Workspace](
        self, module: nn.Module, key: Hashable, create: Callable[[], Workspace]
    ) -> Workspace:
        """Return the buffers and graphs of `module` for the input shapes in `key`.

        Call this on the thread. A workspace must not refer to `module`, with which it is freed.
        """
        workspaces = self._workspaces.setdefault(module, {})
        if key not in workspaces:
            if len(workspaces) >= _MAX_WORKSPACES:
                workspaces.clear()
            workspaces[key] = create()
        workspace: Workspace = workspaces[key]
        return workspace

    def _run_function[Result](self, function: Callable[[], Result], dtype: torch.dtype) -> Result:
        try:
            with contextlib.ExitStack() as stack:
                stack.enter_context(torch.no_grad())
                if self.device.type == "cuda":
                    stack.enter_context(torch.cuda.device(self.device))
                if dtype != torch.float32:
                    stack.enter_context(
                        torch.autocast(self.device.type, dtype, cache_enabled=False)
                    )
                return function()
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            traceback.clear_frames(error.__traceback__)  # their variables hold tensors
        self._workspaces.clear()
        torch.cuda.empty_cache()
        raise DeviceMemoryError(str(self.device))
