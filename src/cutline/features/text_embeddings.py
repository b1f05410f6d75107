"""Cached SigLIP text embeddings, in the same space as the pooled image embeddings."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cutline.features.cache import get_or_compute_rows
from cutline.features.encoder_checkpoint import EncoderCheckpoint
from cutline.features.extractor import FeatureExtractor
from cutline.features.store import FeatureStore


@dataclass(frozen=True)
class TextEmbedder:
    """Maps texts to [texts, hidden_size] unit vectors, ignoring case."""

    extractor: FeatureExtractor
    device: str

    @property
    def is_available(self) -> bool:
        """Whether the checkpoint is a SigLIP model with a tokenizer."""
        return EncoderCheckpoint.resolve(self.extractor.source).has_text_tower

    def embed_captions(self, captions: Sequence[str]) -> NDArray[np.float32]:
        return self._get_embeddings(captions, are_words=False)

    def embed_words(self, words: Sequence[str]) -> NDArray[np.float32]:
        return self._get_embeddings(words, are_words=True)

    def _get_embeddings(self, texts: Sequence[str], are_words: bool) -> NDArray[np.float32]:
        unique_texts = list(dict.fromkeys(map(str.lower, texts)))
        # The fast path for words uses means over the whole list. The list is therefore part of
        # each word's key, and is recomputed in full if any word is missing.
        prefix = _hash_text(json.dumps(unique_texts)) if are_words else ""
        keys = {text: _hash_text(prefix + text) for text in unique_texts}
        config = self.extractor.config
        store = FeatureStore(f"text{config.revision}", (config.vision.hidden_size,))
        cached_rows = store.find_rows(keys.values())
        rows = get_or_compute_rows(
            store,
            {key: text for text, key in keys.items()},
            lambda missing_texts: self._compute_embeddings(missing_texts, are_words),
            "Embedding words" if are_words else "Embedding captions",
            cached_rows={} if are_words and len(cached_rows) < len(keys) else cached_rows,
            unit="text",
        )
        return np.array([rows[keys[text.lower()]] for text in texts], np.float32)

    def _compute_embeddings(
        self, texts: Sequence[str], are_words: bool
    ) -> Iterator[NDArray[np.float16]]:
        import torch

        from cutline.models.text_encoder import TextEncoder
        from cutline.utils.torch_devices import has_fast_bfloat16

        dtype = torch.bfloat16 if has_fast_bfloat16(torch.device(self.device)) else torch.float32
        checkpoint = EncoderCheckpoint.resolve(self.extractor.source).fetch_text_tower()
        text_encoder = TextEncoder(checkpoint).to(self.device, dtype)
        for batch in (text_encoder.embed_words if are_words else text_encoder.embed)(texts):
            yield from batch.half().numpy()


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:32]
