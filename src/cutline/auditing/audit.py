"""`cutline.audit`: find a dataset's defects and write a cleaned copy."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path

from cutline.auditing.blanks import check_blank_options, find_blanks
from cutline.auditing.caption_checks import (
    find_class_imbalances,
    find_outlying_captions,
    find_repeated_captions,
)
from cutline.auditing.caption_fit import check_caption_fit
from cutline.auditing.findings import FINDING_KINDS, AuditResult, Finding
from cutline.auditing.image_checks import (
    find_duplicates,
    find_low_quality_images,
    find_split_look_alikes,
)
from cutline.auditing.report import write_reports
from cutline.auditing.splitting import check_split_options, compute_splits
from cutline.data.dataset import Reading, Sample, StrPath
from cutline.data.image_hashing import hash_images
from cutline.data.in_memory import DataSource
from cutline.data.loading import read_dataset
from cutline.data.splits import parse_ratios
from cutline.data.writers import write_dataset
from cutline.errors import CutlineError
from cutline.features.encoded_dataset import encode_samples
from cutline.features.extractor import load_default_extractor
from cutline.features.text_embeddings import TextEmbedder
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.devices import DeviceConfig
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter

_DEFAULT_DROPPED_KINDS = ("blank", "duplicate", "leak")
_DROPPABLE_KINDS = (
    *_DEFAULT_DROPPED_KINDS,
    *("tiny", "greyscale", "caption_mismatch", "outlying_caption"),
)


@guard_inputs()
def audit(
    data: DataSource,
    output: StrPath,
    *,
    blank: StrPath | Sequence[StrPath] = (),
    blank_encoder: str | None = None,
    blank_cosine: float | None = None,
    fit: bool = True,
    drop: Sequence[str] = (),
    keep: Sequence[str] = (),
    link: bool = False,
    ratios: str | Sequence[float] | None = None,
    stratify: str | None = None,
    hold_out: str | None = None,
    resplit: bool = False,
    keep_splits: StrPath | None = None,
    seed: int = 0,
    overwrite: bool = False,
    device: str = "auto",
    reading: Reading | None = None,
) -> AuditResult:
    """Find blanks, duplicates, leaks and bad captions, and write a cleaned, split dataset.

    Args:
        data: A path or hub name, a `Dataset`, a pandas or Polars DataFrame, a `datasets.Dataset`,
            or (image, caption) pairs.
        output: The directory to create. It holds the cleaned dataset and the reports.
        blank: One or more example images of a blank, such as a card back.
        blank_encoder: A checkpoint in which to compare images with `blank` by a fixed threshold.
        blank_cosine: A fixed minimum cosine similarity to `blank`. With only `blank_encoder`,
            it is 0.95. With neither, the threshold adapts to the dataset.
        fit: Whether to score how well each caption matches its image.
        drop: Kinds of finding to exclude from the cleaned dataset, besides "blank", "duplicate"
            and "leak": "tiny", "greyscale", "caption_mismatch" or "outlying_caption".
        keep: Kinds of finding to keep in the cleaned dataset. This overrides `drop`.
        link: Whether to symlink images instead of copying them. Cached images are always copied.
        ratios: The sizes of the train, validation and test splits. The default is "80/10/10".
        stratify: A column within each value of which `ratios` hold.
        hold_out: A column each value of which stays in one split.
        resplit: Whether to replace the dataset's own splits.
        keep_splits: The output of an earlier audit, whose images keep their splits.
        seed: The seed of the split assignment.
        overwrite: Whether to replace an existing `output`.
        device: The device that runs the encoders: "auto", "cpu", "cuda" or "mps".
        reading: Options for reading `data`.

    Returns:
        The findings, and the size of each split of the cleaned dataset.

    Raises:
        CutlineError: An argument is invalid, `output` exists or is an input, or no image of
            `data` can be read.
    """
    output, reading = Path(output), reading or Reading()
    has_split_options = any((ratios, stratify, hold_out, keep_splits))
    examples = [blank] if isinstance(blank, str | PathLike) else blank
    dropped_kinds = _resolve_dropped_kinds(drop, keep)
    check_blank_options(examples, blank_encoder, blank_cosine)
    check_output_directory(output, overwrite)
    dataset = read_dataset(data, reading)
    check_split_options(dataset, ratios, (stratify, hold_out), has_split_options and not resplit)
    device_config = DeviceConfig.resolve(device)
    hashed_samples, skipped = hash_images(dataset.items, reading.allow_private)
    with trim_cache_on_exit():
        if hashed_samples:
            extractor = load_default_extractor()
            encoded, undecodable = encode_samples(hashed_samples, extractor, device_config)
            skipped += undecodable
        if len(skipped) == len(dataset):
            raise CutlineError(
                f"No image of {dataset.source} can be read. The first error: {skipped[0]}."
            )
        samples = encoded.samples

        # Check the images. These findings are paired with their sample's index.
        blanks = find_blanks(
            encoded, extractor, device_config, examples, blank_encoder, blank_cosine
        )
        duplicates, originals = find_duplicates(encoded, blanks, resplit)
        image_findings = [
            *((i, Finding("blank", samples[i].name, blanks[i])) for i in sorted(blanks)),
            *duplicates,
            *find_low_quality_images(encoded, blanks),
        ]

        # Check the captions and columns.
        non_blank = [index for index in range(len(samples)) if index not in blanks]
        distinct_samples = [samples[index] for index in non_blank if index not in originals]
        embedder = TextEmbedder(extractor, device_config.device)
        fits, mismatches = check_caption_fit(encoded.select(non_blank if fit else []), embedder)
        findings = [
            *(Finding(s.kind, s.file_name, s.detail) for s in (*skipped, *dataset.problems)),
            *(finding for _, finding in image_findings),
            *mismatches,
            *find_outlying_captions(samples),
            *find_repeated_captions(distinct_samples),
            *find_class_imbalances(dataset.with_items(distinct_samples)),
        ]

        # Clean and split.
        dropped = {index for index, finding in image_findings if finding.kind in dropped_kinds}
        kept = [index for index in range(len(samples)) if index not in dropped]
        captions = _clean_captions(
            samples, originals, dropped, [f for f in findings if f.kind in dropped_kinds]
        )
        splits: Sequence[str | None] = [samples[index].split for index in kept]
        if resplit or has_split_options or not dataset.splits:
            splits = compute_splits(
                dataset,
                encoded,
                kept,
                ratios=parse_ratios(ratios),
                stratify=stratify,
                hold_out=hold_out,
                resplit=resplit,
                keep_splits=keep_splits,
                seed=seed,
            )
        findings += find_split_look_alikes(encoded, kept, splits)
        findings.sort(key=lambda finding: list(FINDING_KINDS).index(finding.kind))
        cleaned = dataset.with_items(
            replace(samples[index], captions=tuple(captions[index]), split=split)
            for index, split in zip(kept, splits, strict=True)
        )

        result = AuditResult(
            folder=output,
            pictures=len(dataset),
            kept=len(kept),
            splits=dict(Counter(filter(None, splits))),
            counts=dict(Counter(finding.kind for finding in findings)),
            findings=findings,
            fits=fits,
        )
        with atomic_write_directory(output, overwrite) as directory:
            write_dataset(cleaned, [encoded.hashes[index] for index in kept], directory, link)
            write_reports(result, dataset, dropped_kinds, directory)
    return result


def _resolve_dropped_kinds(drop: Sequence[str], keep: Sequence[str]) -> set[str]:
    for parameter, kinds in (("drop", drop), ("keep", keep)):
        if unknown := set(kinds) - set(_DROPPABLE_KINDS):
            raise CutlineError(
                f"{format_parameter(parameter, min(unknown))} is not one of: "
                f"{', '.join(_DROPPABLE_KINDS)}."
            )
    return {*_DEFAULT_DROPPED_KINDS, *drop} - set(keep)


def _clean_captions(
    samples: Sequence[Sample],
    originals: Mapping[int, int],
    dropped_indices: Collection[int],
    dropped_findings: Sequence[Finding],
) -> list[list[str]]:
    """Return each sample's captions, less those of `dropped_findings`.

    A dropped duplicate's captions move to its original, if both are in the same split.
    """
    excluded = {(finding.file_name, finding.caption) for finding in dropped_findings}
    captions = [
        [caption for caption in sample.captions if (sample.name, caption) not in excluded]
        for sample in samples
    ]
    for index, original in originals.items():
        if index in dropped_indices and samples[index].split == samples[original].split:
            captions[original] += [
                caption for caption in captions[index] if caption not in captions[original]
            ]
    return captions
