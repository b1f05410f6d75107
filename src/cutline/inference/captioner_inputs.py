"""The per-image features and OCR tokens of a set of images, before collation."""

import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.features.store import FeatureRows
from cutline.models.decoder_state import DecoderInputs, PromptInputs, repeat_prompt
from cutline.ocr.result import OcrResult
from cutline.ocr.tokens import OcrTokens, collate_ocr_tokens
from cutline.tokenization.column_inputs import hash_rows, tokenize_rows
from cutline.tokenization.copy_vocabulary import CopyVocabulary
from cutline.tokenization.placeholders import RowPlaceholders
from cutline.tokenization.tokenizer import CaptionTokenizer


@dataclass(frozen=True)
class CaptionerInputs:
    features: FeatureRows
    """The encoder's outputs, or its inputs if it is being trained."""
    ocr_tokens: Sequence[OcrTokens] | None = None
    """None for a model without OCR."""
    rows: Sequence[Mapping[str, str]] | None = None
    """The values of each image's columns."""
    input_columns: Sequence[str] = ()
    """The columns of `rows` that the model is conditioned on."""

    @classmethod
    def from_rows(
        cls,
        features: Sequence[NDArray[Any]],
        ocr_results: Sequence[OcrResult | None],
        rows: Sequence[Mapping[str, str]] | None = None,
    ) -> "CaptionerInputs":
        ocr_tokens = [OcrTokens.from_result(result) for result in ocr_results if result]
        return cls(FeatureRows(features), ocr_tokens or None, rows)

    def __len__(self) -> int:
        return len(self.features)

    def select(self, indices: Iterable[int]) -> "CaptionerInputs":
        indices = list(indices)
        return CaptionerInputs(
            self.features.select(indices),
            None if self.ocr_tokens is None else [self.ocr_tokens[index] for index in indices],
            None if self.rows is None else [self.rows[index] for index in indices],
            self.input_columns,
        )

    def with_copy_targets(self, targets: "CaptionerInputs") -> "CaptionerInputs":
        """Keep these features, but copy from the rows and the OCR words of `targets`."""
        if self.ocr_tokens is None or targets.ocr_tokens is None:
            return replace(self, rows=targets.rows)
        ocr_tokens = [
            replace(
                target,
                layout_features=np.resize(source.layout_features, target.layout_features.shape),
                hashed_ids=np.resize(source.hashed_ids, target.hashed_ids.shape),
                thumbnail=source.thumbnail,
            )
            for source, target in zip(self.ocr_tokens, targets.ocr_tokens, strict=True)
        ]
        return replace(self, ocr_tokens=ocr_tokens, rows=targets.rows)

    def collate(
        self,
        tokenizer: CaptionTokenizer,
        prompt: PromptInputs[Sequence[int]] | None = None,
        column_token_count: int = 0,
    ) -> DecoderInputs[NDArray[Any]]:
        """Stack all the images into one padded batch. Only a language model has a `prompt`."""
        features, columns, rows = (
            self.features.stack(range(len(self))),
            self.input_columns,
            self.list_rows(),
        )
        if prompt:
            prompts = repeat_prompt(prompt, len(self))
            if column_token_count:  # after the token that closes the image
                token_ids = tokenize_rows(columns, rows, tokenizer, column_token_count)
                head, tail = np.hsplit(prompts.suffix_ids, [1])
                prompts = replace(prompts, suffix_ids=np.hstack([head, token_ids, tail]))
            return DecoderInputs(features, prompt=prompts)
        ocr = collate_ocr_tokens(self.ocr_tokens, tokenizer) if self.ocr_tokens else None
        hashes = hash_rows(columns, rows) if columns else None
        return DecoderInputs(features, ocr, column_hashes=hashes)

    def list_rows(self) -> Sequence[Mapping[str, str]]:
        return [{}] * len(self) if self.rows is None else self.rows

    def list_placeholders(self) -> list[RowPlaceholders]:
        return [RowPlaceholders(self.input_columns, row) for row in self.list_rows()]

    def get_copy_vocabularies(self, tokenizer: CaptionTokenizer) -> list[CopyVocabulary]:
        vocabularies = (
            [CopyVocabulary(tokenizer)] * len(self)
            if self.ocr_tokens is None
            else [tokens.get_copy_vocabulary(tokenizer) for tokens in self.ocr_tokens]
        )
        if not self.input_columns:
            return vocabularies
        return list(map(CopyVocabulary.with_placeholders, vocabularies, self.list_placeholders()))


def compute_seeds(inputs: CaptionerInputs) -> list[int]:
    """Return a sampling seed for each image that depends on nothing but the image."""
    return [zlib.crc32(features.tobytes()) for features in inputs.features.rows]
