"""Writes the reviewed dataset, with the source of each caption."""

import contextlib
import json
import os
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cutline.data.caption_source import (
    CAPTION_SOURCE_COLUMN,
    CAPTION_SOURCES,
    MACHINE,
    list_source_columns,
)
from cutline.data.dataset import Sample
from cutline.data.writers import write_dataset
from cutline.errors import format_truncated_list
from cutline.reviewing.answers import Answer
from cutline.reviewing.corrections import CorrectionSet
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.hashing import hash_files, hash_value
from cutline.utils.input_guard import guard_inputs, record_inputs
from cutline.utils.parsing import parse_json
from cutline.utils.progress import logger
from cutline.utils.serialization import deserialize, serialize

_STAMP_FILE, _TABLE_FILE = ".cutline-review", "metadata.jsonl"
_SOURCE_LIST_COLUMN = "source_of_each"


@dataclass(frozen=True)
class ExportResult:
    counts: dict[str, int]
    """The number of captions from each source. Empty if there was nothing to write."""
    missing_names: list[str]
    """The captioned images that were left out because their files are gone."""


@dataclass(frozen=True)
class _Stamp:
    """Stored in the output, so that the review that wrote it may replace it without `overwrite`."""

    dataset_key: str
    last_answer_key: str | None
    table_hash: str
    include_drafts: bool


class DatasetExporter:
    def __init__(
        self,
        corrections: CorrectionSet,
        directory: Path,
        *,
        dataset_key: str,
        stored_answers: Sequence[Answer],
        input_paths: Sequence[Path],
        overwrite: bool,
        include_drafts: bool,
    ) -> None:
        """`directory` may hold none of `input_paths`."""
        self._corrections, self.directory, self._dataset_key = corrections, directory, dataset_key
        self._input_paths, self._overwrite, self._lock = input_paths, overwrite, threading.Lock()
        self._stamp = self._read_stamp()
        if self._stamp and not self._is_same_review(self._stamp, stored_answers):
            self._stamp = None
        self.include_drafts = include_drafts or bool(self._stamp and self._stamp.include_drafts)
        """The last choice, which the export at the end of the review repeats."""
        self.has_written = False

    @guard_inputs()
    def check_directory(self) -> None:
        record_inputs(self._input_paths)
        check_output_directory(self.directory, self._is_replaceable())

    def export_dataset(self, include_drafts: bool) -> ExportResult:
        with self._lock:
            self.check_directory()
            last_answer, images = self._corrections.last_answer, self._corrections.images
            captioned = {
                image: captions
                for image in images
                if (
                    captions := _select_captions(
                        self._corrections.list_captions(image), include_drafts
                    )
                )
            }
            images.read_images(captioned)
            missing = [
                image
                for image in captioned
                if image.is_unreadable or not os.path.isfile(image.sample.path)
            ]
            for image in missing:
                del captioned[image]
            if captioned:
                self._write_directory(
                    [
                        _label_sample(image.sample, captions)
                        for image, captions in captioned.items()
                    ],
                    [image.get_content_hash() for image in captioned],
                    last_answer,
                    include_drafts,
                )
            if missing_names := [image.sample.name for image in missing]:
                logger.warning(
                    "Left out of %s, as their files are gone: %s. Their answers are kept.",
                    self.directory,
                    format_truncated_list(missing_names),
                )
            sources = (source for captions in captioned.values() for source in captions.values())
            return ExportResult(dict(Counter(sources)), missing_names)

    def _write_directory(
        self,
        samples: Sequence[Sample],
        content_hashes: Sequence[str],
        last_answer: Answer | None,
        include_drafts: bool,
    ) -> None:
        dataset = self._corrections.images.dataset.with_items(samples)
        with atomic_write_directory(self.directory, self._is_replaceable()) as directory:
            write_dataset(dataset, content_hashes, directory, link=False)
            stamp = _Stamp(
                self._dataset_key,
                _compute_answer_key(last_answer) if last_answer else None,
                hash_files([directory / _TABLE_FILE]),
                include_drafts,
            )
            (directory / _STAMP_FILE).write_text(json.dumps(serialize(stamp)))
        self._stamp, self.include_drafts, self.has_written = stamp, include_drafts, True

    def _is_replaceable(self) -> bool:
        return self._overwrite or (self._stamp is not None and self._read_stamp() == self._stamp)

    def _read_stamp(self) -> _Stamp | None:
        """Return None unless a review wrote the directory, and its table was not edited since."""
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            stamp = deserialize(_Stamp, parse_json((self.directory / _STAMP_FILE).read_bytes()))
            if stamp.table_hash == hash_files([self.directory / _TABLE_FILE]):
                return stamp
        return None

    def _is_same_review(self, stamp: _Stamp, answers: Sequence[Answer]) -> bool:
        return stamp.dataset_key == self._dataset_key and (
            stamp.last_answer_key is None
            or stamp.last_answer_key in map(_compute_answer_key, reversed(answers))
        )


def _compute_answer_key(answer: Answer) -> str:
    return hash_value([answer.question_id, answer.rater, answer.value, answer.time])


def _select_captions(captions: Sequence[tuple[str, str]], include_drafts: bool) -> dict[str, str]:
    """Map each distinct text to its source. A draft is never listed beside a checked caption."""
    selected: dict[str, str] = {}
    for text, source in captions:
        if source != MACHINE or (include_drafts and len(captions) == 1):
            selected.setdefault(text, source)
    return selected


def _label_sample(sample: Sample, captions: dict[str, str]) -> Sample:
    excluded = {*list_source_columns(sample.columns), _SOURCE_LIST_COLUMN}
    columns = {CAPTION_SOURCE_COLUMN: min(captions.values(), key=CAPTION_SOURCES.index)}
    if len(set(captions.values())) > 1:
        columns[_SOURCE_LIST_COLUMN] = " ".join(captions.values())
    columns |= {name: value for name, value in sample.columns.items() if name not in excluded}
    return replace(sample, captions=tuple(captions), columns=columns)
