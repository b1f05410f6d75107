"""Invariance training: erase one column from the visual tokens, and cluster them by others."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from cutline.data.dataset import Dataset
from cutline.errors import CutlineError
from cutline.models.concept_erasure import MAX_CONCEPT_CLASSES
from cutline.training.compact.module import CompactModule
from cutline.training.config import InvarianceSettings
from cutline.training.loop import Batch
from cutline.training.training_module import DatasetSplit

_IGNORE_INDEX = -1
_MAX_KEPT_CLASSES = 1000
_MIN_IMAGES_PER_ERASED_CLASS = 5
_MAX_ERASER_IMAGES, _MAX_ERASER_ELEMENTS = 4096, 100_000_000
_LOGIT_SCALE, _COSINE_LOSS_WEIGHT = 5.0, 2.0


class InvarianceObjective:
    """Pulls each image's tokens toward a learned direction for its class in each kept column.

    The nuisance is erased in closed form (LEACE), refitted after every epoch.
    """

    def __init__(
        self,
        settings: InvarianceSettings,
        dataset: Dataset,
        train_split: DatasetSplit,
        module: CompactModule,
    ) -> None:
        self._module, self._inputs, self._weight = module, train_split.inputs, settings.weight
        values = {name: dataset.get_column(name, train_split.samples) for name in settings.columns}
        self._nuisance_labels = _encode_labels(
            settings.nuisance,
            values[settings.nuisance],
            MAX_CONCEPT_CLASSES - 1,
            _MIN_IMAGES_PER_ERASED_CLASS,
        )
        self._kept_labels = [
            _encode_labels(column, values[column], _MAX_KEPT_CLASSES, 1) for column in settings.keep
        ]
        hidden_size, rng = module.captioner.config.hidden_size, torch.Generator().manual_seed(0)
        module.directions.extend(
            nn.Parameter(0.03 * torch.randn(int(labels.max()) + 1, hidden_size, generator=rng))
            for labels in self._kept_labels
        ).to(module.device)

    def compute_loss(self, visual_tokens: Tensor, image_indices: Batch) -> Tensor:
        """Return the loss summed over the images. An empty cell contributes nothing."""
        tokens = functional.normalize(visual_tokens.float(), dim=-1)  # [images, tokens, hidden]
        means = functional.normalize(visual_tokens.float().mean(1), dim=-1)  # [images, hidden]
        loss = means.new_zeros(())
        for all_labels, directions in zip(self._kept_labels, self._module.directions, strict=True):
            labels = all_labels[image_indices].to(means.device)
            unit_directions = functional.normalize(directions, dim=-1)  # [classes, hidden]
            loss += functional.cross_entropy(
                _LOGIT_SCALE * means @ unit_directions.T,
                labels,
                ignore_index=_IGNORE_INDEX,
                reduction="sum",
            )
            distances = 1 - (tokens * unit_directions[labels][:, None]).sum(-1).mean(1)
            loss += _COSINE_LOSS_WEIGHT * (distances * (labels != _IGNORE_INDEX)).sum()
        return self._weight * loss

    @torch.no_grad()
    def fit_eraser(self) -> None:
        eraser = self._module.captioner.concept_eraser
        assert eraser is not None
        indices = np.flatnonzero(self._nuisance_labels != _IGNORE_INDEX)
        max_count = min(_MAX_ERASER_IMAGES, _MAX_ERASER_ELEMENTS // eraser.mean.numel())
        indices = indices[:: len(indices) // max_count + 1]
        eraser.clear()
        eraser.fit(
            torch.cat(list(self._module.compute_visual_tokens(self._inputs.select(indices)))),
            self._nuisance_labels[indices],
        )


def _encode_labels(
    column: str, values: Sequence[str], max_class_count: int, min_image_count: int
) -> Tensor:
    """Give each frequent value a class index. All rarer values share one more class."""
    counts = Counter(filter(None, values)).most_common(max_class_count)
    classes = {
        value: index for index, (value, count) in enumerate(counts) if count >= min_image_count
    }
    if len(classes) < 2:
        raise CutlineError(
            f"Invariance needs two or more values of '{column}' among the training images"
            + (f", each with {min_image_count} images." if min_image_count > 1 else ".")
        )
    return torch.tensor(
        [classes.get(value, len(classes)) if value else _IGNORE_INDEX for value in values]
    )
