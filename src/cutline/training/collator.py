"""Packing of tokenized captions into prefix-tree rows, and of rows into padded batches."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.training.loop import Batch
from cutline.utils.device_batches import round_up_to_power_of_two
from cutline.utils.torch_devices import copy_to_device

_MAX_ROW_TOKENS = 256
_LENGTH_MULTIPLE, _COARSE_LENGTH_MULTIPLE = 4, 16
_MIN_BUCKET_BATCHES, _MIN_BUCKET_ROWS = 8, 64

type _WeightedCaption = tuple[Sequence[int], float]


@dataclass(frozen=True)
class TokenBatch:
    """Padded rows of packed captions. Padding is never a target, so it needs no token id."""

    token_ids: Tensor
    """[rows, length]"""
    positions: Tensor
    """[rows, length]: each token's position within its caption."""
    visible_until: Tensor
    """[rows, length]: later tokens attend to a token up to this index, exclusive."""
    target_indices: Tensor
    """[targets]: the index into the flattened rows at which each label is predicted."""
    labels: Tensor
    """[targets]"""
    weights: Tensor
    """[targets]: the loss weight of each label."""
    is_target: Tensor | None = None
    """[targets]: False for padding, whose weight is 0. None if there is none."""


@dataclass(frozen=True)
class PackedCaptions:
    """One image's captions as a prefix tree in depth-first order, so prefixes are computed once."""

    tokens: NDArray[np.int32]
    """[3, length]: token ids, positions and `visible_until`."""
    targets: NDArray[np.int32]
    """[2, targets]: indices into the row, and labels."""
    weights: NDArray[np.float32]

    @classmethod
    def from_captions(cls, captions: Sequence[_WeightedCaption], bos_token_id: int) -> Self:
        token_ids: list[int] = []
        positions: list[int] = []
        visible_until: list[int] = []
        target_indices: list[int] = []
        path: list[int] = []  # the row index of each input token of the current caption
        captions, previous_ids = sorted(captions), list[int]()
        for caption, _ in captions:
            input_ids = [bos_token_id, *caption[:-1]]
            prefix_length = sum(
                itertools.takewhile(bool, map(operator.eq, previous_ids, input_ids))
            )
            suffix = input_ids[prefix_length:]
            path[prefix_length:] = range(len(token_ids), len(token_ids) + len(suffix))
            token_ids += suffix
            positions += range(prefix_length, len(input_ids))
            visible_until += [len(token_ids)] * len(suffix)
            for index in path[:prefix_length]:
                visible_until[index] = len(token_ids)
            target_indices += path
            previous_ids = input_ids
        labels = [token_id for caption, _ in captions for token_id in caption]
        return cls(
            np.array([token_ids, positions, visible_until], np.int32),
            np.array([target_indices, labels], np.int32),
            np.array([weight for caption, weight in captions for _ in caption], np.float32),
        )


class CaptionCollator:
    """Each row holds captions of one image, so that they share one pass over its visual tokens."""

    def __init__(
        self,
        inputs: CaptionerInputs,
        captions: Sequence[Sequence[Sequence[int]]],
        bos_token_id: int,
        weights: Iterable[float] | None = None,
        packs_captions: bool = True,
    ) -> None:
        """`captions` has token ids by image and caption, with EOS but without BOS.

        `weights` has one loss weight for each caption, in the same order. Without `packs_captions`,
        each caption has its own row.
        """
        weight_iterator = itertools.repeat(1.0) if weights is None else iter(weights)
        self.inputs = inputs
        self.rows: list[PackedCaptions] = []
        image_indices = []
        for image_index, image_captions in enumerate(captions):
            for row_captions in _split_into_rows(
                [(caption, next(weight_iterator)) for caption in image_captions],
                _MAX_ROW_TOKENS if packs_captions else 0,
            ):
                self.rows.append(PackedCaptions.from_captions(row_captions, bos_token_id))
                image_indices.append(image_index)
        self.image_indices = np.array(image_indices)
        self.lengths = np.array([row.tokens.shape[1] for row in self.rows])

    @property
    def max_length(self) -> int:
        """The token count of the longest caption, without EOS."""
        return max(int(row.tokens[1].max()) for row in self.rows)

    def count_tokens(self, vocab_size: int) -> NDArray[np.int64]:
        """Return each token's frequency as a label. Copied OCR tokens are not counted."""
        labels = np.concatenate([row.targets[1] for row in self.rows])
        return np.bincount(labels, minlength=vocab_size)[:vocab_size]

    def count_targets(self, batch: Batch) -> int:
        return sum(len(self.rows[index].weights) for index in batch)

    def exclude_tokens(self, is_excluded: NDArray[np.bool_]) -> None:
        """Remove the targets whose label is set in `is_excluded`, a mask over the vocabulary."""
        is_excluded = np.append(is_excluded, False)  # for ids beyond the vocabulary
        for index, row in enumerate(self.rows):
            mask = ~is_excluded.take(row.targets[1], mode="clip")
            self.rows[index] = PackedCaptions(row.tokens, row.targets[:, mask], row.weights[mask])

    def create_batches(self, batch_size: int, seed: Sequence[int]) -> list[Batch]:
        """Shuffle all rows into batches, bucketed by length to reduce padding."""
        rng = np.random.default_rng(seed)
        order = rng.permutation(len(self.rows))
        bucket_size = batch_size * max(_MIN_BUCKET_BATCHES, _MIN_BUCKET_ROWS // batch_size)
        buckets = np.split(order, range(bucket_size, len(order), bucket_size))
        order = np.concatenate(
            [bucket[np.argsort(self.lengths[bucket], kind="stable")] for bucket in buckets]
        )
        batches = np.split(order, range(batch_size, len(order), batch_size))
        return [batches[index] for index in rng.permutation(len(batches))]

    def collate(self, batch: Batch, device: torch.device, is_coarse: bool = False) -> TokenBatch:
        """With `is_coarse`, pad more, so that batches share a few shapes and thus CUDA graphs."""
        # Fewer distinct lengths mean fewer matmul kernels to compile and cache.
        multiple = _COARSE_LENGTH_MULTIPLE if is_coarse else _LENGTH_MULTIPLE
        length = -(-self.lengths[batch].max() // multiple) * multiple
        tokens = np.zeros((3, len(batch), length), np.int64)
        tokens[2] = np.arange(1, length + 1)
        rows = [self.rows[index] for index in batch]
        for index, row in enumerate(rows):
            tokens[:, index, : row.tokens.shape[1]] = row.tokens
        targets = np.hstack(
            [row.targets + np.array([[index * length], [0]]) for index, row in enumerate(rows)]
        )
        arrays = [*targets, np.concatenate([row.weights for row in rows])]
        if is_coarse:
            count = targets.shape[1]
            padding = round_up_to_power_of_two(max(count, 3 * tokens[0].size // 2)) - count
            arrays = [np.pad(array, (0, padding)) for array in (*arrays, np.ones(count, bool))]
        return TokenBatch(*copy_to_device([*tokens, *arrays], device))


def _split_into_rows(
    captions: Sequence[_WeightedCaption], max_row_length: int
) -> list[list[_WeightedCaption]]:
    """Attention is quadratic in the row length, so many or long captions take several rows."""
    rows: list[list[_WeightedCaption]] = []
    row_length = max_row_length
    for token_ids, weight in captions:
        if row_length + len(token_ids) > max_row_length:
            rows.append([])
            row_length = 0
        rows[-1].append((token_ids, weight))
        row_length += len(token_ids)
    return rows
