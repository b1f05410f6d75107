"""Reference-free scoring by SigLIP's image-text similarity."""

from collections.abc import Sequence

import numpy as np

from cutline.data.dataset import Reading, Sample
from cutline.data.image_hashing import hash_images
from cutline.errors import CutlineError
from cutline.evaluation.metrics.hash_index import Floats
from cutline.features.encoded_dataset import encode_samples
from cutline.features.extractor import load_default_extractor
from cutline.features.similarity import normalize_vectors
from cutline.features.text_embeddings import TextEmbedder
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.parameter_names import format_parameter


def compute_similarities(
    samples: Sequence[Sample], captions: Sequence[str], device: str, reading: Reading
) -> Floats:
    """The cosine similarity of each image's embedding and its caption's."""
    hashed_samples, skipped = hash_images(samples, reading.allow_private)
    device_config = DeviceConfig.resolve(device)
    if not skipped:
        with trim_cache_on_exit():
            extractor = load_default_extractor()
            encoded, skipped = encode_samples(hashed_samples, extractor, device_config)
            image_embeddings = normalize_vectors(encoded.features.stack_pooled_tokens())
    if skipped:
        raise CutlineError(
            f"{format_parameter('similarity', True)} requires every image, but {len(skipped):,} "
            f"cannot be read. The first is {skipped[0]}."
        )
    text_embeddings = TextEmbedder(extractor, device_config.device).embed_captions(captions)
    return np.asarray((image_embeddings * text_embeddings).sum(1), np.float64)
