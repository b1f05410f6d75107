"""A Llama with a LoRA adapter that is active only on the caption's tokens.

The image and the prompt go through the unchanged model, so training can cache their keys and
values, and all adapters of one model share its prefill graph.
"""

import copy
from collections.abc import Mapping
from typing import Self

from torch import Tensor, nn

from cutline.models.decoder_state import DecoderCache, DecoderContext, DecoderInputs
from cutline.models.llama import Llama

LORA_TARGETS = ("qkv", "out", "mlp.up", "mlp.down")


class AdaptedLlama(nn.Module):
    """A `StepwiseDecoder`. `adapted` starts as a copy of `base` that shares its weights."""

    def __init__(self, base: Llama) -> None:
        super().__init__()
        self.base = base
        self.adapted = copy.deepcopy(base, {id(weight): weight for weight in base.parameters()})

    @classmethod
    def from_lora_weights(cls, base: Llama, weights: Mapping[str, Tensor], scale: float) -> Self:
        """Merge `weights`, a PEFT state dict, for inference."""
        model = cls(base)
        for name, (down, up) in pair_lora_weights(weights).items():
            linear = model.adapted.get_submodule(name)
            assert isinstance(linear, nn.Linear)
            linear.weight = nn.Parameter(linear.weight.addmm(up, down, alpha=scale), False)
        return model

    def prefill_cache(self, inputs: DecoderInputs[Tensor]) -> DecoderContext[Tensor]:
        return self.base.prefill_cache(inputs)

    def decode_step(
        self,
        token_ids: Tensor,
        position: Tensor,
        context: DecoderContext[Tensor],
        cache: DecoderCache[Tensor],
    ) -> tuple[Tensor, DecoderCache[Tensor]]:
        return self.adapted.decode_step(token_ids, position, context, cache)


def pair_lora_weights(weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return the matrices A [rank, inputs] and B [outputs, rank] of a PEFT state dict by module."""
    names = [key.removesuffix(".lora_A.weight") for key in weights if "lora_A" in key]
    return {
        name: (weights[f"{name}.lora_A.weight"], weights[f"{name}.lora_B.weight"]) for name in names
    }
