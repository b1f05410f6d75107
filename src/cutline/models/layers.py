"""The base module and the layers that the encoders and decoders share."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.nn import functional


class ModuleWithStoredNames(nn.Module):
    """A module whose state dict uses `stored_names[attribute]` in place of an attribute's name.

    Tensor names in stored weights thus stay fixed when an attribute is renamed.
    """

    stored_names: ClassVar[Mapping[str, str]] = {}

    def __init__(self) -> None:
        super().__init__()
        self.register_state_dict_post_hook(_write_stored_names)  # type: ignore[no-untyped-call]
        self.register_load_state_dict_pre_hook(_read_stored_names)  # type: ignore[no-untyped-call]


def _write_stored_names(
    module: ModuleWithStoredNames, state: dict[str, Any], prefix: str, *_: object
) -> None:
    _rename_keys(state, prefix, module.stored_names)


def _read_stored_names(
    module: ModuleWithStoredNames, state: dict[str, Any], prefix: str, *_: object
) -> None:
    _rename_keys(state, prefix, {stored: name for name, stored in module.stored_names.items()})


def _rename_keys(state: dict[str, Any], prefix: str, new_names: Mapping[str, str]) -> None:
    tensors = {key: state.pop(key) for key in list(state) if key.startswith(prefix)}
    for key, tensor in tensors.items():
        name, dot, rest = key.removeprefix(prefix).partition(".")
        state[prefix + new_names.get(name, name) + dot + rest] = tensor


class ByteDropout(nn.Dropout):
    """Dropout that draws one random byte per element on a CPU, where `nn.Dropout` is slow."""

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or not self.p or input.device.type != "cpu":
            return super().forward(input)
        bits = torch.empty(-(-input.numel() // 8), dtype=torch.int64).random_(-(2**63), None)
        threshold = round(self.p * 256)
        keep_mask = bits.view(torch.uint8)[: input.numel()].view(input.shape) >= threshold
        return input * keep_mask.to(input.dtype).mul_(256 / (256 - threshold))


class FeedForward(nn.Module):
    """A transformer MLP. `activation` is `gelu`, `gelu_tanh` or `swiglu`."""

    def __init__(
        self, hidden_size: int, intermediate_size: int, activation: str, bias: bool = True
    ) -> None:
        super().__init__()
        self.activation = activation
        up_size = 2 * intermediate_size if activation == "swiglu" else intermediate_size
        self.up = nn.Linear(hidden_size, up_size, bias)
        self.down = nn.Linear(intermediate_size, hidden_size, bias)

    def forward(self, hidden_states: Tensor) -> Tensor:
        intermediate = self.up(hidden_states)
        if self.activation == "swiglu":
            gate, intermediate = intermediate.chunk(2, dim=-1)
            intermediate = functional.silu(gate) * intermediate
        else:
            approximate = "tanh" if self.activation == "gelu_tanh" else "none"
            intermediate = functional.gelu(intermediate, approximate=approximate)
        return cast(Tensor, self.down(intermediate))


class _SharedGradientLookup(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, table: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        context.token_ids = token_ids
        return functional.embedding(token_ids, table), table.view_as(table)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        row_gradients, table_gradient = gradients
        indices = context.token_ids.flatten()
        return table_gradient.index_add_(0, indices, row_gradients.flatten(0, -2)), None


def lookup_embeddings(table: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Return the rows `token_ids`, and a view of `table` to compute tied logits with.

    Both accumulate into one gradient tensor, where autograd would allocate and add a second. For a
    small decoder with a 50,000-token vocabulary, that is 10% to 20% of a training step on a CPU.
    """
    return _SharedGradientLookup.apply(table, token_ids)  # type: ignore[no-any-return]


def create_packed_mask(visible_until: Tensor) -> Tensor:
    """Return [rows, length, length]: whether each token of packed captions attends to another."""
    indices = torch.arange(visible_until.shape[1], device=visible_until.device)
    return (indices[:, None] >= indices) & (indices[:, None] < visible_until[:, None])


def create_module_list[Module: nn.Module](modules: Iterable[Module]) -> Sequence[Module]:
    """Return an `nn.ModuleList` whose members keep their static type."""
    return cast(Sequence[Module], nn.ModuleList(modules))
