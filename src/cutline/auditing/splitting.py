"""The split options of an audit, and the splits of the cleaned dataset."""

from collections.abc import Iterable, Sequence

from cutline.data.dataset import SPLITS, Dataset, StrPath
from cutline.data.image_hashing import hash_images
from cutline.data.loading import read_dataset
from cutline.data.splits import Ratios, assign_splits, link_by_value, parse_ratios
from cutline.errors import CutlineError
from cutline.features.encoded_dataset import EncodedDataset
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger


def check_split_options(
    dataset: Dataset,
    ratios: str | Sequence[float] | None,
    columns: Iterable[str | None],
    requires_resplit: bool,
) -> None:
    """Fail before encoding. `requires_resplit` means that splits were customized, not replaced."""
    parse_ratios(ratios)
    for column in filter(None, columns):
        dataset.get_column(column)
    if requires_resplit and all(sample.split for sample in dataset.items):
        raise CutlineError(
            f"{dataset.source} already has splits, which are kept by default. "
            f"Pass {format_parameter('resplit', True)} to replace them."
        )


def compute_splits(
    dataset: Dataset,
    encoded: EncodedDataset,
    kept_indices: Sequence[int],
    *,
    ratios: Ratios,
    stratify: str | None,
    hold_out: str | None,
    resplit: bool,
    keep_splits: StrPath | None,
    seed: int,
) -> list[str]:
    """Return a split for each of the `kept_indices` of `encoded`. The options are `audit`'s."""
    kept = encoded.select(kept_indices)
    previous = hash_images(read_dataset(keep_splits).items, False)[0] if keep_splits else []
    hold_out_values = dataset.get_column(hold_out, kept.samples) if hold_out else []
    splits = assign_splits(
        kept.hashes,
        encoded.compute_leakage_groups(link_by_value(hold_out_values), kept_indices),
        ratios,
        seed,
        strata=dataset.get_column(stratify, kept.samples) if stratify else None,
        fixed_splits=None if resplit else [sample.split for sample in kept.samples],
        previous_splits={content_hash: sample.split for sample, content_hash in previous},
    )
    for name, ratio in zip(SPLITS, ratios, strict=True):
        if ratio and name not in splits:
            logger.warning("The %s split is empty: there are too few leakage groups.", name)
    return splits
