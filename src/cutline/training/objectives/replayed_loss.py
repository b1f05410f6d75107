"""A loss whose forward and backward passes are one CUDA graph for each shape of batch.

A small model's step is hundreds of short kernels, and launching them takes longer than they run.
"""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, nn

from cutline.models.decoder_state import copy_arrays, list_arrays, map_arrays
from cutline.utils.cuda_graphs import ReplayedCall

_MAX_SHAPES = 32
_MAX_MEMORY_FRACTION = 0.3  # the graphs hold a second copy of the activations


class ReplayedLoss:
    def __init__(self, module: nn.Module) -> None:
        self._parameters = [weight for weight in module.parameters() if weight.requires_grad]
        self._device = self._parameters[0].device
        self._calls: dict[Hashable, tuple[Any, ReplayedCall[Tensor]]] = {}
        # Every graph writes here, so all else can be in one memory pool that they share.
        self._gradients: dict[int, Tensor] = {}

    def compute[Inputs](self, function: Callable[[Inputs], Tensor], inputs: Inputs) -> Tensor:
        """Return `function(inputs)`: a vector of the loss and then any metrics.

        `inputs` is a dataclass or a list of tensors. `function` must be equivalent in every call,
        and the result must be backpropagated before the next one.
        """
        key = tuple(tensor.shape for tensor in list_arrays(inputs))
        if key not in self._calls:
            if len(self._calls) >= _MAX_SHAPES or not self._has_spare_memory():
                return function(inputs)
            other_calls = [call for _, call in self._calls.values()]
            call = ReplayedCall[Tensor](self._device, other_calls[0].pool if other_calls else None)
            self._calls[key] = map_arrays(Tensor.clone, inputs), call
        buffers, call = self._calls[key]
        copy_arrays(buffers, inputs)
        values = call.run(lambda: self._run_both_passes(function(buffers)))
        parameters = [self._parameters[index] for index in self._gradients]
        gradients = list(self._gradients.values())
        return _StoredGradients.apply(values, gradients, *parameters)  # type: ignore[no-any-return]

    def _run_both_passes(self, values: Tensor) -> Tensor:
        gradients = torch.autograd.grad(values[0], self._parameters, allow_unused=True)
        used = {index: gradient for index, gradient in enumerate(gradients) if gradient is not None}
        if not self._gradients:
            self._gradients = {index: torch.empty_like(self._parameters[index]) for index in used}
        torch._foreach_copy_(list(self._gradients.values()), list(used.values()))
        return values.detach()

    def _has_spare_memory(self) -> bool:
        if self._device.type != "cuda":
            return True
        free_bytes = torch.cuda.mem_get_info(self._device)[0]
        available_bytes = free_bytes + torch.cuda.memory_reserved(self._device)
        return torch.cuda.max_memory_allocated(self._device) < (
            _MAX_MEMORY_FRACTION * available_bytes
        )


class _StoredGradients(torch.autograd.Function):
    """Attaches the known gradients of `values[0]` to the parameters."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        ctx.gradients = gradients
        return values.clone()

    @staticmethod
    def backward(ctx: Any, *output_gradients: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *torch._foreach_mul(ctx.gradients, output_gradients[0][0])
