"""A key-value cache of fixed size, which a CUDA graph can update in place."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from cutline.models.decoder_state import KeyValues

type AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
"""Stores one layer's new keys and values, each [images, heads, beams, head_size], and attends with
the queries [images, heads, beams * group, head_size]. The arguments are query, key and value."""

_SLOT_ALIGNMENT = 16  # fused attention would otherwise copy the bias to pad it


class StaticCache:
    """Takes the role of `DecoderCache.key_values` in a decoder's `decode_step`.

    An image has one sequence of slots: its prompt, and then one slot for each beam at each step. A
    beam attends to the slots of its ancestors, so reordering the beams copies no key or value.
    """

    def __init__(
        self, layers: Sequence[KeyValues[Tensor]], is_prompt: bool, beam_count: int, max_length: int
    ) -> None:
        """`layers` is the result of prefill. If `is_prompt`, self-attention includes it."""
        values = layers[0].values
        image_count, num_heads, length, head_size = values.shape
        self._prompt_length, self._beam_count = length * is_prompt, beam_count
        slot_count = self._prompt_length + (max_length + 1) * beam_count
        slot_count += -slot_count % _SLOT_ALIGNMENT
        self._key_values = values.new_empty(
            len(layers), 2, image_count, num_heads, slot_count, head_size
        )
        self._bias = values.new_empty(image_count, beam_count, slot_count)
        self._slots = values.new_empty(beam_count, dtype=torch.int64)
        self.position = values.new_empty(1, dtype=torch.int64)
        """The number of cached tokens in each beam."""

    def reset(self, layers: Sequence[KeyValues[Tensor]]) -> None:
        """Start a new batch, whose result of prefill is `layers`."""
        length = self._prompt_length
        self._key_values.zero_()  # the bias does not mask a NaN
        for cached, layer in zip(self._key_values, layers, strict=True) if length else ():
            cached[0, :, :, :length], cached[1, :, :, :length] = layer.keys, layer.values
        self._bias.fill_(-torch.inf)
        self._bias[..., :length].zero_()
        self.position.zero_()
        self._assign_slots()

    def advance(self, parents: Tensor) -> None:
        """End a step. `parents` [images, beams] has the beam that each new beam continues."""
        self._bias.copy_(self._bias.take_along_dim(parents[..., None], 1))
        self.position.add_(1)
        self._assign_slots()

    def list_attention_functions(
        self, group_size: int = 1, scale: float | None = None
    ) -> list[AttentionFunction]:
        """Return this step's function for each layer. `group_size` queries share each key head."""
        bias = self._bias[:, None, :, None].expand(-1, -1, -1, group_size, -1).flatten(2, 3)

        def create_function(keys: Tensor, values: Tensor) -> AttentionFunction:
            def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
                keys.index_copy_(2, self._slots, key.to(keys))
                values.index_copy_(2, self._slots, value.to(values))
                return functional.scaled_dot_product_attention(
                    query.to(keys), keys, values, bias, scale=scale
                )

            return attend

        return [create_function(*layer) for layer in self._key_values]

    def _assign_slots(self) -> None:
        beams = torch.arange(self._beam_count, device=self._slots.device)
        self._slots.copy_(self._prompt_length + self.position * self._beam_count + beams)
        self._bias.scatter_(2, self._slots[:, None].expand(len(self._bias), -1, -1), 0.0)
