"""Fine-tuning the caption model, and evaluating it for shortcuts."""

import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from cutline.complexity.config import CaptionModelConfig
from cutline.complexity.embedding_probe import EmbeddingProbe
from cutline.complexity.results import CaptionModelResult, ShortcutCheck
from cutline.complexity.shortcuts import CaptionTable, create_content_masker
from cutline.complexity.text_regressor import (
    WINDOW_TOKENS,
    TextRegressor,
    count_tokens,
    save_caption_model,
)
from cutline.complexity.training_data import (
    MIN_IMAGES_PER_SPLIT,
    CountDataset,
    Examples,
    TargetScale,
)
from cutline.data.dataset import SPLITS, TEST, TRAIN, VALIDATION
from cutline.errors import CutlineError
from cutline.features.encoder_checkpoint import is_siglip
from cutline.training.distributed import ProcessGroup
from cutline.training.loop import (
    Batch,
    LoopConfig,
    MetricAccumulator,
    Metrics,
    compute_warmup_cosine,
    fit_module,
)
from cutline.utils.devices import DeviceConfig
from cutline.utils.hub import TOKENIZER_FILES, WEIGHT_FILES, resolve_checkpoint_directory
from cutline.utils.parameter_names import format_parameter

_TARGET_CAPTIONS_SEEN, _MAX_DEFAULT_EPOCHS = 16_000, 8
_TARGET_TRAIN_CAPTIONS, _MAX_VALIDATION_CAPTIONS = 24_000, 1500
_BATCH_SIZE, _BATCHES_PER_BUCKET = 32, 50
_MAX_BATCH_TOKENS = _BATCH_SIZE * WINDOW_TOKENS
_LEARNING_RATE, _HEAD_LR_MULTIPLIER, _WARMUP_FRACTION = 1e-4, 10.0, 0.08
_REPORTED_EXAMPLE_COUNT = 15


def train_caption_model(
    data: CountDataset, config: CaptionModelConfig, device: str, output: Path, directory: Path
) -> CaptionModelResult:
    """Train and evaluate the model, and save it in `directory`, which becomes `output`."""
    subject_column = config.by or data.find_subject_column()
    if config.only is not None:
        if subject_column is None:
            raise CutlineError(
                f"{format_parameter('only', config.only)} needs a subject column. "
                f"Name it with {format_parameter('by')}."
            )
        subjects = data.get_subjects(subject_column)
        data = data.select_rows(np.array([config.only.casefold() in names for names in subjects]))
    if config.without_grey:
        data = data.select_rows(~data.is_greyscale)
    scale = data.fit_target_scale(config)
    has_no_class = np.isnan(scale.encode_counts(data.counts))
    intermediate = data.select_rows(has_no_class & data.get_split_mask(TRAIN))
    data = data.select_rows(~has_no_class)
    table = _build_caption_table(data, scale)
    subjects = data.get_subjects(subject_column) if subject_column else []

    model = _create_model(config, device)
    mask_content = create_content_masker(table.texts, model.mask_token)
    preprocess: Callable[[str], str] = mask_content if config.mask_content else str
    table = replace(table, texts=list(map(preprocess, table.texts)))
    train, validation = (
        [
            (table.texts[row], table.targets[row], table.image_indices[row])
            for row in np.flatnonzero(mask)
        ]
        for mask in (table.is_train, data.get_split_mask(VALIDATION)[table.image_indices])
    )
    extra = _sample_intermediate_examples(intermediate, scale, len(train), config.seed)
    train += [(preprocess(text), target, -1 - image) for text, target, image in extra]
    if isinstance(model, EmbeddingProbe):
        start_time = time.perf_counter()
        model.fit(train, validation, table.is_classification)
        throughput = len(train) / (time.perf_counter() - start_time)
        model.save(scale, directory)
    else:
        throughput = _fit_model(model, train, validation, table.is_classification, config, device)
        save_caption_model(model, scale, config.encoder, directory)

    def predict_test_rows(transform: Callable[[str], str]) -> np.ndarray:
        logits, rows = np.zeros(len(table.texts)), np.flatnonzero(table.is_test)
        logits[rows] = model.predict_logits([transform(table.texts[row]) for row in rows])
        return logits

    logits, all_rows = predict_test_rows(str), np.ones(len(table.texts), bool)
    checks = [
        overall := table.check_subset("All captions", logits, all_rows),
        table.check_subset(
            "Without grey pictures", logits, ~data.is_greyscale[table.image_indices]
        ),
    ]
    if not config.mask_content:
        masked = table.estimate_metric(predict_test_rows(mask_content), all_rows)
        baseline = table.evaluate_bag_of_words(all_rows, all_rows, masked=True)
        checks.append(ShortcutCheck("Content words masked", masked, baseline))
    predictions, test_rows = scale.decode_logits(logits), np.flatnonzero(table.is_test)
    ranked = [
        (table.texts[row], float(predictions[row]), float(table.counts[row]))
        for row in test_rows[predictions[test_rows].argsort()]
    ]
    assert overall.model
    return CaptionModelResult(
        output,
        "accuracy" if table.is_classification else "pearson",
        overall.model,
        overall.words,
        scale.thresholds,
        {split: int(data.get_split_mask(split).sum()) for split in SPLITS},
        throughput,
        checks,
        subject_column,
        table.check_subjects(logits, subjects) if subjects else [],
        *table.find_influential_words(logits, _REPORTED_EXAMPLE_COUNT),
        ranked[::-1][:_REPORTED_EXAMPLE_COUNT],
        ranked[:_REPORTED_EXAMPLE_COUNT],
        [sample.name for sample in data.samples if sample.split == TEST],
    )


def _create_model(config: CaptionModelConfig, device: str) -> TextRegressor | EmbeddingProbe:
    if is_siglip(resolve_checkpoint_directory(config.encoder, ["config.json"])):
        for name in ("layers", "epochs"):
            if (value := getattr(config, name)) not in (0, getattr(CaptionModelConfig, name)):
                raise CutlineError(
                    f"{format_parameter(name, value)} does not apply to SigLIP, which stays frozen."
                )
        return EmbeddingProbe.from_pretrained(config.encoder, device)
    files = (*WEIGHT_FILES, *TOKENIZER_FILES, "tokenizer_config.json")
    model = TextRegressor.from_pretrained(resolve_checkpoint_directory(config.encoder, files))
    model.unfreeze_top_layers(config.layers)
    return model


def _build_caption_table(data: CountDataset, scale: TargetScale) -> CaptionTable:
    for split in SPLITS:
        if (count := data.get_split_mask(split).sum()) < MIN_IMAGES_PER_SPLIT:
            raise CutlineError(
                f"The {split} split has {count} usable images, but each split needs "
                f"{MIN_IMAGES_PER_SPLIT}. Add images, widen the classes with "
                f"{format_parameter('low')} and {format_parameter('high')}, "
                f"or pass {format_parameter('regress', True)}."
            )
    targets, is_train = scale.encode_counts(data.counts), data.get_split_mask(TRAIN)
    if len(set(targets[is_train])) < 2:
        raise CutlineError("Every training image has the same class or count.")
    caption_counts = [len(sample.captions) for sample in data.samples]
    image_indices = np.repeat(np.arange(len(data.samples)), caption_counts)
    return CaptionTable(
        [caption for sample in data.samples for caption in sample.captions],
        image_indices,
        data.counts[image_indices],
        targets[image_indices],
        bool(scale.thresholds),
        is_train[image_indices],
        data.get_split_mask(TEST)[image_indices],
    )


def _sample_intermediate_examples(
    intermediate: CountDataset, scale: TargetScale, train_count: int, seed: int
) -> Examples:
    """Sample captions of images between the classes, with targets interpolated between 0 and 1.

    They improve accuracy more than another epoch over the two classes does.
    """
    targets = np.interp(intermediate.counts, scale.thresholds or (0, 1), (0, 1))
    candidates = [
        (caption, targets[index], index)
        for index, sample in enumerate(intermediate.samples)
        for caption in sample.captions
    ]
    count = min(len(candidates), max(0, _TARGET_TRAIN_CAPTIONS - train_count))
    return random.Random(seed).sample(candidates, count)


def _fit_model(
    model: TextRegressor,
    train: Examples,
    validation: Examples,
    is_classification: bool,
    config: CaptionModelConfig,
    device: str,
) -> float:
    """Train `model` in place, and return the throughput in captions per second."""
    epochs = config.epochs or min(
        max(round(_TARGET_CAPTIONS_SEEN / len(train)), 1), _MAX_DEFAULT_EPOCHS
    )
    loop_config = LoopConfig(
        "complexity",
        epochs,
        lambda step, steps: _LEARNING_RATE * compute_warmup_cosine(step, steps, _WARMUP_FRACTION),
        weight_decay=0.01,
        patience=epochs + 1,
        seed=config.seed,
        lr_multipliers={"head": _HEAD_LR_MULTIPLIER},
    )
    start_time, device = time.monotonic(), DeviceConfig.resolve(device).device
    objective = _CaptionObjective(model, train, validation, is_classification, config.seed)
    fit_module(model.to(device), objective, loop_config, ProcessGroup(device))
    return epochs * len(train) / (time.monotonic() - start_time)


class _CaptionObjective:
    """Class-balanced binary cross-entropy, or for regression the squared error of the sigmoid."""

    def __init__(
        self,
        model: TextRegressor,
        train: Examples,
        validation: Examples,
        is_classification: bool,
        seed: int,
    ) -> None:
        self._model, self._is_classification, self._seed = model, is_classification, seed
        self._windows = model.tokenize_texts([text for text, _, _ in train])
        targets = np.array([target for _, target, _ in train], np.float32)
        self._targets, self._positive_fraction = torch.from_numpy(targets), float(targets.mean())
        self._validation = validation[:: math.ceil(len(validation) / _MAX_VALIDATION_CAPTIONS)]

    def create_batches(self, epoch: int) -> Sequence[Batch]:
        """Bucket the captions by length, to minimize padding."""
        rng = np.random.default_rng([self._seed, epoch])
        order = rng.permutation(len(self._windows))
        lengths = np.array(list(map(count_tokens, self._windows)))
        batches: list[Batch] = []
        for start in range(0, len(order), bucket_size := _BATCH_SIZE * _BATCHES_PER_BUCKET):
            rows = order[start : start + bucket_size]
            batch_count = math.ceil(len(rows) / _BATCH_SIZE)
            for batch in np.array_split(rows[lengths[rows].argsort()], batch_count):
                part_count = math.ceil(lengths[batch].sum() / _MAX_BATCH_TOKENS)
                batches += np.array_split(batch, min(part_count, len(batch)))
        return [batches[index] for index in rng.permutation(len(batches))]

    def compute_loss(self, micro_batch: Batch, batch: Batch) -> tuple[Tensor, MetricAccumulator]:
        logits = self._model([self._windows[row] for row in micro_batch])
        total = self._compute_losses(logits, self._targets[micro_batch].to(logits.device)).sum()
        return total / len(batch), MetricAccumulator({"loss": total.detach()}, len(micro_batch))

    def validate(self) -> Metrics:
        texts, targets, _ = zip(*self._validation, strict=True)
        logits = torch.from_numpy(self._model.predict_logits(texts))
        return {"loss": float(self._compute_losses(logits, torch.tensor(targets)).mean())}

    def _compute_losses(self, logits: Tensor, targets: Tensor) -> Tensor:
        if not self._is_classification:
            return (logits.sigmoid() - targets) ** 2
        positive = targets / self._positive_fraction * functional.softplus(-logits)
        negative = (1 - targets) / (1 - self._positive_fraction) * functional.softplus(logits)
        return (positive + negative) / 2
