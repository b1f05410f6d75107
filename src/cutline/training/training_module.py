"""The interface between the training objectives and a model that generates tokens."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from cutline.data.dataset import Sample
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import (
    DecoderState,
    DecodingConstraints,
    GenerationConfig,
    Hypothesis,
    create_repetition_check,
    generate_tokens,
)
from cutline.models.config import ModelConfig
from cutline.models.decoder_state import DecoderInputs
from cutline.models.model_directory import TOKENIZER_FILE
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.tokenization.words import compute_repeating_fraction
from cutline.training.collator import TokenBatch
from cutline.training.distributed import ProcessGroup

MAX_REPEATING_FRACTION, MAX_CHECKED_CAPTIONS = 0.1, 2000

_LARGE_MODEL_PARAMETERS = 50_000_000


@dataclass(frozen=True)
class DatasetSplit:
    """The samples of one split, with their model inputs."""

    samples: Sequence[Sample]
    inputs: CaptionerInputs

    def select(self, indices: Sequence[int]) -> "DatasetSplit":
        return DatasetSplit([self.samples[index] for index in indices], self.inputs.select(indices))

    def select_first(self, count: int) -> "DatasetSplit":
        return self.select(range(min(count, len(self.samples))))


def can_block_repetition(split: DatasetSplit) -> bool:
    """Some datasets repeat phrases on purpose, and blocking would misquote text that OCR read."""
    captions = [sample.captions[0] for sample in split.samples[:MAX_CHECKED_CAPTIONS]]
    is_rare = compute_repeating_fraction(captions) <= MAX_REPEATING_FRACTION
    return is_rare and not split.inputs.ocr_tokens


class TrainingModule(nn.Module, ABC):
    """A model in training. Its `state_dict` is what checkpoints store.

    `encoded`, the result of `encode_images`, has a type of the subclass's choice. Its method
    `select(indices)` must return the encoding of those images, for a tensor of indices.
    """

    def __init__(self, tokenizer: CaptionTokenizer, constraints: DecodingConstraints) -> None:
        super().__init__()
        self.tokenizer, self.constraints = tokenizer, constraints

    @property
    @abstractmethod
    def inference_batch_size(self) -> int:
        """The number of images whose caches and activations fit in memory."""

    @abstractmethod
    def encode_images(self, inputs: CaptionerInputs) -> Any:
        """Compute everything that does not depend on the caption."""

    def collate_inputs(self, inputs: CaptionerInputs) -> DecoderInputs[Tensor] | None:
        """Return tensors on the device for `encode_tensors`, or None if no graph can replay it."""
        return None

    def encode_tensors(self, inputs: DecoderInputs[Tensor]) -> Any:
        """The part of `encode_images` that runs on the device."""
        raise NotImplementedError

    @abstractmethod
    def compute_logits(self, encoded: Any, tokens: TokenBatch) -> Tensor:
        """Return next-token logits with teacher forcing, [rows, length, vocab]."""

    @abstractmethod
    def create_decoder_state(self, encoded: Any) -> DecoderState:
        """Return the state from which generation starts, without gradients or dropout."""

    def compute_bag_of_words_logits(self, encoded: Any) -> Tensor | None:
        """Return [rows, vocab] for the auxiliary loss, if the model has such a head."""
        return None

    def prepare_self_critical(self) -> None:
        """Freeze the parameters that self-critical training must not change."""

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    @property
    def check_image_count(self) -> int:
        """The number of validation images to caption in a quick check. A large model is slow."""
        parameter_count = sum(parameter.numel() for parameter in self.parameters())
        return (
            100 if parameter_count > _LARGE_MODEL_PARAMETERS and self.device.type == "cpu" else 500
        )

    def set_repetition_limits(self, ngram_size: int, blocks_repetition: bool) -> None:
        check = create_repetition_check(self.tokenizer.decode) if blocks_repetition else None
        self.constraints = replace(
            self.constraints, no_repeat_ngram_size=ngram_size, is_repetitive=check
        )

    def write_decoding_settings(self, config: ModelConfig, directory: Path) -> ModelConfig:
        """Write the tokenizer, and return `config` with the decoding constraints."""
        (directory / TOKENIZER_FILE).write_text(
            self.tokenizer.to_json(), "utf-8", "backslashreplace"
        )
        return replace(
            config,
            no_repeat_ngram_size=self.constraints.no_repeat_ngram_size,
            blocks_repetition=self.constraints.is_repetitive is not None,
            max_length=self.constraints.max_length,
            boundary_token_ids=self.tokenizer.boundary_token_ids,
        )

    def split_into_batches(self, inputs: CaptionerInputs) -> Iterator[CaptionerInputs]:
        return map(inputs.select, itertools.batched(range(len(inputs)), self.inference_batch_size))

    @torch.no_grad()
    def generate_tokens(
        self,
        inputs: CaptionerInputs,
        config: GenerationConfig,
        processes: ProcessGroup,
        constraints: DecodingConstraints | None = None,
    ) -> list[Hypothesis]:
        """Caption each image in full precision, as the saved model would."""

        def generate_batch(indices: Sequence[int]) -> list[Hypothesis]:
            state = self.create_decoder_state(self.encode_images(inputs.select(indices)))
            return generate_tokens(state, indices, config, constraints or self.constraints)

        self.eval()
        batches = list(itertools.batched(range(len(inputs)), self.inference_batch_size))
        return list(itertools.chain.from_iterable(processes.map(generate_batch, batches)))

    def decode_texts(self, hypotheses: Sequence[Hypothesis], inputs: CaptionerInputs) -> list[str]:
        return [
            vocabulary.decode(hypothesis.token_ids)
            for vocabulary, hypothesis in zip(
                inputs.get_copy_vocabularies(self.tokenizer), hypotheses, strict=True
            )
        ]
