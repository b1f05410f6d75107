"""The `FeatureCaptioner` that generates tokens with a decoder backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from numpy.typing import NDArray

from cutline.inference.caption_search import generate_captions
from cutline.inference.captioner_inputs import CaptionerInputs, compute_seeds
from cutline.inference.generation import (
    DecoderState,
    DecodingConstraints,
    GenerationConfig,
)
from cutline.inference.model import Caption
from cutline.models.decoder_state import DecoderInputs, PromptInputs
from cutline.tokenization.tokenizer import CaptionTokenizer


class DecoderBackend(Protocol):
    def prefill(self, inputs: DecoderInputs[NDArray[Any]], thread_count: int) -> DecoderState:
        """Process `inputs`, and return the state from which generation starts."""


@dataclass(frozen=True)
class DecodingCaptioner:
    decoder: DecoderBackend
    tokenizer: CaptionTokenizer
    constraints: DecodingConstraints
    prompt: PromptInputs[Sequence[int]] | None = None
    column_token_count: int = 0

    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        decoder_inputs = inputs.collate(self.tokenizer, self.prompt, self.column_token_count)
        state = self.decoder.prefill(decoder_inputs, thread_count)
        vocabularies = inputs.get_copy_vocabularies(self.tokenizer)
        decoders = [vocabulary.decode for vocabulary in vocabularies]
        return generate_captions(state, compute_seeds(inputs), decoders, config, self.constraints)
