"""Detection of blanks: solid colors, placeholders, and matches of example images."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cutline.auditing.placeholders import find_placeholder_groups
from cutline.data.dataset import StrPath
from cutline.data.images import load_picture, load_square_pixels
from cutline.errors import CutlineError
from cutline.features.duplicates.alignment import align_thumbnails
from cutline.features.duplicates.detection import COMPARISON_SIZE, ImageComparer
from cutline.features.encoded_dataset import EncodedDataset, encode_samples
from cutline.features.extractor import FeatureExtractor, load_feature_extractor
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.utils.devices import DeviceConfig
from cutline.utils.input_guard import record_inputs
from cutline.utils.parameter_names import format_parameter

_DEFAULT_FIXED_COSINE = 0.95  # the published rule, for ViT's class token
_MIN_COSINE = 0.85
_MIN_CENTERED_COSINE = 0.5
_MAX_SOLID_CONTRAST = 6
_MAX_VARIANT_DIFFERENCE = 2.5
_MAX_VARIANT_ERROR = 2.5


def check_blank_options(
    examples: Sequence[StrPath], encoder_name: str | None, min_cosine: float | None
) -> None:
    """Validate the `blank`, `blank_encoder` and `blank_cosine` arguments of `audit`."""
    if (encoder_name or min_cosine is not None) and not examples:
        raise CutlineError(
            f"{format_parameter('blank_encoder')} and {format_parameter('blank_cosine')} "
            f"require an example image in {format_parameter('blank')}."
        )
    if min_cosine is not None and not 0 < min_cosine <= 1:
        raise CutlineError(
            f"{format_parameter('blank_cosine', min_cosine)} must be above 0 and at most 1."
        )
    record_inputs(map(Path, examples))
    for example in examples:
        load_picture(example, at_least=1)


def find_blanks(
    encoded: EncodedDataset,
    extractor: FeatureExtractor,
    device_config: DeviceConfig,
    examples: Sequence[StrPath],
    encoder_name: str | None,
    min_cosine: float | None,
) -> dict[int, str]:
    """Return the reason for each blank, by index in `encoded`, which `extractor` encoded."""
    features = encoded.features
    if encoder_name:
        extractor = load_feature_extractor(encoder_name, size=0, grid=1, merges=())
        features = encode_samples(encoded.hashed_samples, extractor, device_config)[0].features
    embeddings = normalize_vectors(features.stack_pooled_tokens())
    example_embeddings = (
        _embed_examples(examples, extractor, device_config) if examples else embeddings[:0]
    )
    if encoder_name or min_cosine:
        reasons = {
            index: f"its cosine to an example is {cosine:.3f}"
            for index, cosine in enumerate((embeddings @ example_embeddings.T).max(1))
            if cosine >= (min_cosine or _DEFAULT_FIXED_COSINE)
        }
    else:
        reasons = _apply_adaptive_rules(encoded, embeddings, examples, example_embeddings)
    is_solid = encoded.image_statistics.contrast <= _MAX_SOLID_CONTRAST
    if is_solid.mean() <= 0.5:  # otherwise solid colors are the content, as paint swatches are
        reasons |= dict.fromkeys(np.flatnonzero(is_solid).tolist(), "it is one solid color")
    for group in encoded.matches.copy_groups:
        if names := [encoded.samples[index].name for index in group if index in reasons]:
            reasons = dict.fromkeys(group, f"it is a copy of {names[0]}") | reasons
    return reasons


def _apply_adaptive_rules(
    encoded: EncodedDataset,
    embeddings: Vectors,
    examples: Sequence[StrPath],
    example_embeddings: Vectors,
) -> dict[int, str]:
    """Find the matches of `examples`, and the placeholders with their variants."""
    reasons: dict[int, str] = {}
    paths = [sample.path for sample in encoded.samples]
    for example, embedding in zip(examples, example_embeddings, strict=True):
        for index in _match_example(example, embedding, paths, embeddings):
            reasons.setdefault(index, f"it matches the example {Path(example).name}")
    comparer = ImageComparer(paths, encoded.image_statistics.sizes)
    captions = [sample.captions for sample in encoded.samples]
    for group in find_placeholder_groups(encoded.matches.copy_groups, captions):
        reason = "the same image appears under many unrelated captions"
        reasons = dict.fromkeys(group, reason) | reasons
        original = max(group, key=lambda index: comparer.areas[index])
        for index in np.flatnonzero(embeddings @ embeddings[original] >= _MIN_COSINE).tolist():
            if index not in reasons and _is_variant(comparer, (original, index)):
                reasons[index] = reason
    return reasons


def _embed_examples(
    examples: Sequence[StrPath], extractor: FeatureExtractor, device_config: DeviceConfig
) -> Vectors:
    size, resize = extractor.config.vision.image_size, extractor.config.resize
    pixels = [load_square_pixels(path, size, resize) for path in examples]
    tokens = extractor.load_backend(device_config).encode(np.stack(pixels), 1)
    return normalize_vectors(tokens[:, 0].astype(np.float32))


def _match_example(
    example: StrPath, example_embedding: Vectors, paths: Sequence[Path], embeddings: Vectors
) -> list[int]:
    """Return the indices of the copies of `example`. The embeddings are unit vectors.

    No fixed cosine suits every dataset: two distinct cards can reach 0.98. The threshold is
    therefore the widest gap in the sorted, centered cosines. A candidate below the gap must
    also align with the example.
    """
    is_near = embeddings @ example_embedding >= _MIN_COSINE
    center = (~is_near).astype(np.float32) @ embeddings / max(1, int(np.count_nonzero(~is_near)))
    centered_norms = np.sqrt((center @ center + 1 - 2 * (embeddings @ center)).clip(1e-12))
    direction = normalize_vectors(example_embedding - center)
    cosines = (embeddings @ direction - direction @ center) / centered_norms
    candidates = np.flatnonzero(is_near & (cosines >= _MIN_CENTERED_COSINE))
    candidates = candidates[np.argsort(-cosines[candidates])]
    next_cosine = np.delete(cosines, candidates).max() if len(candidates) < len(cosines) else 1
    gap_position = np.argmax(-np.diff([1, *cosines[candidates], next_cosine]))
    example_pixels = load_square_pixels(example, COMPARISON_SIZE)
    return [
        index
        for position, index in enumerate(candidates.tolist())
        if position < gap_position
        or align_thumbnails(
            example_pixels, load_square_pixels(paths[index], COMPARISON_SIZE)
        ).difference
        < _MAX_VARIANT_DIFFERENCE
    ]


def _is_variant(comparer: ImageComparer, pair: tuple[int, int]) -> bool:
    """Return whether `pair` is one image in another scan or brightness, with the same content."""
    return (
        comparer.align_pair(pair).difference < _MAX_VARIANT_DIFFERENCE
        and comparer.measure_errors(pair, _MAX_VARIANT_ERROR).detail < _MAX_VARIANT_ERROR
    )
