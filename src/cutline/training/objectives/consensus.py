"""Loss weights that favor the captions which agree with their image's other captions."""

import itertools
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from cutline.evaluation.metrics.hash_index import Floats
from cutline.evaluation.metrics.ptb_tokenizer import tokenize
from cutline.evaluation.metrics.references import References
from cutline.tokenization.scripts import LazyTranslationTable, is_unspaced

_CHUNK_IMAGE_COUNT = 10_000
_MIN_AGREEMENT = 0.01
_MIN_CAPTIONS = 3
_MAX_WORDS = 1000
_MIN_EIGENVALUE = 0.7


def compute_consensus_weights(captions: Sequence[Sequence[str]], strength: float) -> Floats:
    """Return a weight for each caption, in order. An image's captions in a language have mean 1."""
    chunks = itertools.batched(captions, _CHUNK_IMAGE_COUNT)
    return np.hstack(
        [1 + strength * (_compute_agreement_by_language(chunk) - 1) for chunk in chunks]
    )


def _compute_agreement_by_language(captions: Sequence[Sequence[str]]) -> Floats:
    """Captions in different languages share no n-grams, so they are never compared."""
    pairs = [(image_index, text) for image_index, texts in enumerate(captions) for text in texts]
    agreement = np.ones(len(pairs))
    if max(map(len, captions)) < _MIN_CAPTIONS:
        return agreement
    groups = defaultdict(list)
    for index, language in enumerate(assign_languages(captions)):
        groups[pairs[index][0], language].append(index)
    agreement[np.concatenate(list(groups.values()))] = _compute_agreement(
        [[pairs[index][1] for index in group] for group in groups.values()]
    )
    return agreement


def _compute_agreement(groups: Sequence[Sequence[str]]) -> Floats:
    """Return each caption's CIDEr against the rest of its group, divided by the group's mean."""
    sizes = np.array(list(map(len, groups)))
    captions = [caption for group in groups for caption in group]
    if sizes.max() < _MIN_CAPTIONS or not (references := References(groups)).has_cider:
        return np.ones(len(captions))
    group_indices = np.repeat(np.arange(len(groups)), sizes)
    mean_scores = references.score(captions, group_indices.tolist(), ["cider"])["cider"]
    self_references = References([[caption] for caption in captions], references.frequencies)
    self_scores = self_references.score(captions, None, ["cider"])["cider"]
    agreement = (mean_scores * sizes[group_indices] - self_scores).clip(0) + _MIN_AGREEMENT
    return np.asarray(agreement / (np.bincount(group_indices, agreement) / sizes)[group_indices])


def assign_languages(captions: Sequence[Sequence[str]]) -> list[tuple[str, int]]:
    """Return a (script, vocabulary cluster) key for each caption of each image, in order."""
    flat = [caption for image_captions in captions for caption in image_captions]
    image_indices = np.repeat(np.arange(len(captions)), list(map(len, captions)))
    clusters = _cluster_by_vocabulary(flat, image_indices)
    return list(zip(map(_get_main_script, flat), clusters.tolist(), strict=True))


def _get_script_code(character: str) -> str:
    """Return the first word of a letter's Unicode name and a space, or "" for a non-letter."""
    if not character.isalpha():
        return ""
    name = "CJK" if is_unspaced(character) else unicodedata.name(character, "UNKNOWN")
    return name.partition(" ")[0] + " "


_SCRIPT_CODES = LazyTranslationTable(_get_script_code)


def _get_main_script(caption: str) -> str:
    counts = Counter(caption.translate(_SCRIPT_CODES).split())
    return max(counts, key=counts.__getitem__, default="")


def _cluster_by_vocabulary(
    captions: Sequence[str], image_indices: NDArray[np.int_]
) -> NDArray[np.int_]:
    """Spectral clustering of the caption-word graph.

    Languages share few words, so each adds an eigenvalue near 1. Topics within one language
    share its function words, which keeps their eigenvalues below `_MIN_EIGENVALUE`.
    """
    from scipy import linalg, sparse

    caption_words = [dict.fromkeys(tokenize(caption).split()) for caption in captions]
    occurrences = dict.fromkeys(
        (image, word)
        for image, words in zip(image_indices.tolist(), caption_words, strict=True)
        for word in words
    )
    frequent = Counter(word for _, word in occurrences).most_common(_MAX_WORDS)
    columns = {word: index for index, (word, count) in enumerate(frequent) if count > 1}
    if not columns:
        return np.zeros(len(captions), int)
    entries = [
        (row, columns[word])
        for row, words in enumerate(caption_words)
        for word in words
        if word in columns
    ]
    graph = sparse.csr_array(
        (np.ones(len(entries)), np.transpose(entries)), (len(captions), len(columns))
    )
    lengths = graph.sum(1)
    normalized = graph / np.sqrt(lengths.clip(1))[:, None] / np.sqrt(graph.sum(0))
    _, eigenvectors = linalg.eigh(
        (normalized.T @ normalized).toarray(), subset_by_value=(_MIN_EIGENVALUE, np.inf)
    )
    embeddings = normalized @ eigenvectors / np.sqrt(lengths.clip(1))[:, None]
    # Column-pivoted QR picks one caption of each cluster (Damle, Minden and Ying, 2019).
    pivots = linalg.qr(embeddings.T, mode="r", pivoting=True)[1][: embeddings.shape[1]]
    rotation = linalg.polar(embeddings[pivots].T)[0]
    clusters = np.abs(embeddings @ rotation).argmax(1)
    return np.where(lengths > 0, clusters, np.bincount(clusters[lengths > 0]).argmax())
