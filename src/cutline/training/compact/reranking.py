"""Fitting of a compact model's `Reranker`, which is kept only if it beats beam search."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cutline.evaluation.metrics.references import References
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.inference.reranking.captioner import RerankingCaptioner, draw_samples
from cutline.inference.reranking.ngram_sketcher import NgramSketcher
from cutline.inference.reranking.reranker import Reranker, compute_views, hash_values
from cutline.training.compact.module import CompactModule
from cutline.training.distributed import ProcessGroup
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit

MIN_VALIDATION_IMAGES = 50

_MAX_IMAGES, _MAX_WHITENING_IMAGES, _MAX_QUERIES = 10_000, 3000, 400
_MAX_COMPONENTS, _WHITENING_RIDGE = 256, 3.0
_VIEW_WEIGHTS, _COLUMN_WEIGHTS = (0, 2, 4, 6, 9, 13), (0, 0.5, 1, 2, 3)
_NEIGHBOR_WEIGHTS = (0.5, 0.8)
_MIN_SCORE_RATIO = 1.01
_SAMPLING_BATCH_SIZE = 32


def create_reranker(split: DatasetSplit, data: TrainingData) -> Reranker:
    split = split.select_first(_MAX_IMAGES)
    views = compute_views(split.inputs.features)
    means = views.mean(1, keepdims=True)
    projections = np.stack([_fit_whitening(view) for view in views - means])
    templates = list(map(data.list_templates, split.samples))
    sketcher = NgramSketcher.fit(templates)
    reranker = Reranker(
        means,
        projections,
        normalize_vectors((views - means) @ projections).transpose(0, 2, 1),
        hash_values(split.inputs),
        np.zeros(0, np.float32),
        np.array([sketcher.sketch_captions(texts).mean(0) for texts in templates], np.float16),
        sketcher.weights,
        np.array(_NEIGHBOR_WEIGHTS[:1], np.float32),
    )
    return replace(reranker, similarity_weights=_fit_similarity_weights(reranker, split))


def select_reranker(
    module: CompactModule,
    reranker: Reranker,
    validation: DatasetSplit,
    beam_captions: Sequence[Caption],
    processes: ProcessGroup,
) -> tuple[Reranker | None, Sequence[Caption]]:
    """Return the best of `reranker`'s variants and none, with its captions of `validation`."""
    references = References([sample.captions for sample in validation.samples])
    if not references.has_cider:
        return None, beam_captions
    captioner, inputs = module.create_captioner(), validation.inputs
    batches = processes.map(
        lambda indices: draw_samples(captioner, inputs.select(indices), 0, 1),
        list(itertools.batched(range(len(inputs)), _SAMPLING_BATCH_SIZE)),
    )
    groups = list(itertools.chain.from_iterable(batches))

    def compute_score(captions: Sequence[Caption]) -> float:
        return float(references.score(list(captions), metrics=["cider"])["cider"].mean())

    best: tuple[Reranker | None, Sequence[Caption]] = None, beam_captions
    best_score = _MIN_SCORE_RATIO * compute_score(beam_captions)
    for weight in _NEIGHBOR_WEIGHTS:
        variant = replace(reranker, neighbor_weight=np.array([weight], np.float32))
        selected = RerankingCaptioner(captioner, variant).select_samples(
            inputs, groups, GenerationConfig()
        )
        captions = [sample or beam for sample, beam in zip(selected, beam_captions, strict=True)]
        if (score := compute_score(captions)) > best_score:
            best, best_score = (variant, captions), score
    return best


def _fit_whitening(centered: Vectors) -> Vectors:
    """Return [channels, components]. Without it, a few large components decide the neighbors."""
    _, singular_values, axes = np.linalg.svd(centered[:_MAX_WHITENING_IMAGES], full_matrices=False)
    variances = singular_values**2
    ridge = _WHITENING_RIDGE * variances.sum() / centered.shape[1] + 1e-12
    return np.asarray(axes.T / np.sqrt(variances + ridge))[:, :_MAX_COMPONENTS]


def _fit_similarity_weights(reranker: Reranker, split: DatasetSplit) -> Vectors:
    """Coordinate ascent on how well the other images' sketches predict an image's own."""
    queries = np.arange(0, len(split.samples), math.ceil(len(split.samples) / _MAX_QUERIES))
    similarities = reranker.compute_similarities(split.inputs.select(queries.tolist()))
    view_count, targets = len(reranker.keys), reranker.sketches[queries].astype(np.float32)
    reranker = replace(reranker, sketches=reranker.sketches.astype(np.float32))

    def compute_overlap(weights: Sequence[float]) -> float:
        logits = np.tensordot(np.array(weights, np.float32), similarities, 1)
        logits[np.arange(len(queries)), queries] = -np.inf
        return float((normalize_vectors(reranker.average_sketches(logits)) * targets).sum())

    weights = [4.0] * view_count + [1.0] * (len(similarities) - view_count)
    for index in [*range(len(weights)), *range(view_count)]:
        choices = _VIEW_WEIGHTS if index < view_count else _COLUMN_WEIGHTS
        candidates = ([*weights[:index], choice, *weights[index + 1 :]] for choice in choices)
        weights = max(candidates, key=compute_overlap)
    return np.array(weights, np.float32)
