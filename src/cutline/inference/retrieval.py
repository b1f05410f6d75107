"""Captioning by retrieval: each image gets the training caption that suits it best."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save

from cutline.errors import create_corrupt_file_error
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.inference.caption_search import select_captions
from cutline.inference.captioner_inputs import CaptionerInputs, compute_seeds
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.models.model_directory import CAPTIONER_WEIGHTS, CAPTIONS_FILE, ModelDirectory
from cutline.utils.parsing import parse_json

_CANDIDATE_COUNT = 20
_EXCLUDED_LOGIT = np.float32(-1e9)


@dataclass(frozen=True)
class CaptionRetriever:
    """A `FeatureCaptioner` that does minimum Bayes risk decoding over the stored captions.

    A softmax over the image's similarities gives each caption a probability. Of the most probable
    captions, the one that shares the most n-grams with the others wins.
    """

    captions: Sequence[str]
    keys: Vectors
    """[captions, channels]: times the unit image embedding, plus `biases`, gives the logits."""
    biases: Vectors
    ngram_vectors: Vectors
    """[captions, buckets]: unit vectors whose products measure the captions' n-gram overlap."""

    @classmethod
    def load(cls, model: ModelDirectory) -> Self:
        path = model.get_file(CAPTIONS_FILE)
        try:
            captions = list(map(str, parse_json(path.read_bytes())))
            stored = load_file(path := model.get_file(CAPTIONER_WEIGHTS))
            arrays = [stored[name].astype(np.float32) for name in ("keys", "biases", "ngrams")]
            if any(len(array) != len(captions) for array in arrays):
                raise ValueError(f"it does not match the {len(captions):,} in {CAPTIONS_FILE}")
        except (ValueError, KeyError, TypeError, SafetensorError) as error:
            raise create_corrupt_file_error(path, error) from None
        return cls(captions, *arrays)

    def save(self, directory: Path) -> None:
        (directory / CAPTIONS_FILE).write_text(json.dumps(list(self.captions), indent=0) + "\n")
        arrays = {
            "keys": self.keys,
            "biases": self.biases,
            "ngrams": self.ngram_vectors.astype(np.float16),
        }
        (directory / CAPTIONER_WEIGHTS).write_bytes(
            save({name: np.ascontiguousarray(array) for name, array in arrays.items()})
        )

    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        embeddings, captions = normalize_vectors(inputs.features.stack_pooled_tokens()), []
        is_banned = (
            [config.has_banned_word(text) for text in self.captions]
            if config.banned_words
            else False
        )
        for embedding, seed, placeholders in zip(
            embeddings, compute_seeds(inputs), inputs.list_placeholders(), strict=True
        ):
            logits = np.where(is_banned, _EXCLUDED_LOGIT, self.compute_logits(embedding))
            if config.temperature:
                noise = np.random.default_rng([config.seed, seed]).gumbel(size=len(logits))
                logits = logits + config.temperature * noise.astype(np.float32)
            count = max(_CANDIDATE_COUNT, 2 * config.caption_count)
            ranked = rank_captions(logits, self.ngram_vectors, count)
            if inputs.input_columns:  # a caption that needs an empty cell is the last choice
                ranked.sort(key=lambda pair: not placeholders.can_fill(self.captions[pair[0]]))
            candidates = (
                Caption(placeholders.fill(self.captions[index]), agreement)
                for index, agreement in ranked
            )
            captions.append(select_captions(candidates, config))
        return captions

    def compute_logits(self, embeddings: Vectors) -> Vectors:
        """Map unit image embeddings [..., channels] to [..., captions]."""
        return np.asarray(embeddings @ self.keys.T + self.biases)


def rank_captions(
    logits: Vectors, ngram_vectors: Vectors, count: int = _CANDIDATE_COUNT
) -> list[tuple[int, float]]:
    """Return the `count` most probable captions' indices and expected n-gram overlaps, by that."""
    candidates = np.argsort(-logits, kind="stable")[:count]
    probabilities = np.exp(logits[candidates] - logits[candidates[0]])
    vectors = ngram_vectors[candidates]
    agreements = vectors @ (probabilities / probabilities.sum() @ vectors)
    order = np.argsort(-agreements, kind="stable")
    return list(zip(candidates[order].tolist(), agreements[order].clip(0, 1).tolist(), strict=True))
