"""The dataset types: `Dataset`, its samples, and the `Reading` options."""

import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from cutline.data.formats.record import Record
from cutline.data.names import match_column, normalize_name
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.tabular_result import TabularResult

StrPath = str | os.PathLike[str]

TRAIN, VALIDATION, TEST = SPLITS = ("train", "validation", "test")

_SPLIT_ALIASES = {
    **dict.fromkeys(("training", "restval", TRAIN), TRAIN),
    **dict.fromkeys(("val", "valid", "dev", "eval", VALIDATION), VALIDATION),
    **dict.fromkeys(("testing", TEST), TEST),
}


def normalize_split_name(name: str) -> str:
    """Map an alias such as 'dev' to its standard split name. Case-fold any other name."""
    return _SPLIT_ALIASES.get(normalize_name(name), name.strip().casefold())


@dataclass(frozen=True)
class Reading:
    """Options for reading a dataset. Each field is optional, and has a command-line option."""

    images: StrPath | None = None
    """The directory or archive to search for images. By default, the dataset's directory."""
    picture_column: str | None = None
    """The column that holds or identifies each image. By default, it is detected."""
    caption_column: str | None = None
    """The column that holds the captions. By default, it is detected by its name."""
    sheet: str | None = None
    """The worksheet of an xlsx workbook. Required only if several look like the dataset."""
    join: Sequence[StrPath] = ()
    """Tables or COCO instances files whose columns are added, matched by image name or id."""
    pattern: Sequence[str] = ()
    """Regular expressions to search the captions with. Each named group becomes a column."""
    allow_outside: bool = False
    """Whether a file name may point outside the image directory."""
    allow_private: bool = False
    """Whether an image URL may resolve to a private or loopback address."""
    encoding: str | None = None
    """The encoding of the dataset's text files, such as `cp1251`. By default, it is detected."""
    dataset_config: str | None = None
    """The config to read, of those that a dataset card declares. By default, its default."""
    data_files: Sequence[str] = ()
    """Glob patterns that select the annotation files in a directory, an archive or a repository."""

    @property
    def named_columns(self) -> list[str]:
        """The values of `picture_column` and `caption_column` that are set."""
        return [name for name in (self.picture_column, self.caption_column) if name]


@dataclass(frozen=True, slots=True)
class RemoteFile:
    """A file in object storage."""

    uri: str = field(repr=False)
    """The URI that the file was listed under, with any query parameters and credentials."""
    key: str
    size_and_mtime: tuple[int, int] | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    """One image with its captions, other columns and split."""

    name: str
    """The image's name in the dataset, which outputs report as `file_name`."""
    path: Path
    """The local file. For a URL or an embedded image, it is in the cache."""
    captions: tuple[str, ...] = ()
    """The reference captions."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """The values of the other columns, as text."""
    split: str | None = None
    """The normalized split name, if the dataset assigns one."""
    id: str | None = None
    """An alternative key that predictions may use: a COCO image id, or a SKU."""
    source_locations: tuple[str, ...] = ()
    """The file and row of each record that names the image. One row's images share a location."""
    remote_file: RemoteFile | None = None
    """Set for an image in object storage. `path` then does not exist."""
    url: str | None = field(default=None, repr=False)
    """The download URL, with any credentials. `name` is its redacted form."""
    merged_records: tuple[Record, ...] = field(default=(), repr=False, compare=False)
    """The records that name the image, if there are several. `columns` are those of the first."""
    input_values: Mapping[str, str] = field(default_factory=dict, repr=False)
    """The values that a model takes from the row, under its names for the columns."""

    @property
    def source_location(self) -> str:
        """The first of `source_locations`, or an empty string."""
        return self.source_locations[0] if self.source_locations else ""


type HashedSamples = list[tuple[Sample, str]]
"""Samples, each with the content hash of its image."""


@dataclass(frozen=True, slots=True)
class SkippedSample:
    """An image, row or caption that was skipped, and the reason."""

    kind: str
    """The category of the problem, such as `missing`, `unreadable` or `empty_caption`."""
    file_name: str
    """The image's name in the dataset."""
    detail: str
    """The reason, with the source file and row if they are known."""

    def __str__(self) -> str:
        return f"{self.file_name}: {self.detail}"


@dataclass(frozen=True)
class Dataset(TabularResult):
    """Images with their captions, other columns and splits. `read_dataset` creates one."""

    source: Path
    """The file or directory that was read."""
    items: tuple[Sample, ...]
    """The samples, in the order of the source."""
    problems: tuple[SkippedSample, ...] = ()
    """Rows that match no image, images that match no row, and empty captions."""
    files: tuple[Path, ...] = ()
    """The tables, sidecar files and image directory that the dataset was read from."""
    caption_column: str | None = None
    """The column that the captions were read from. None if there is none, or several."""
    image_column: str | None = None
    """The column that names the images. None if there is none, or several."""

    _rows_field = "items"

    def __len__(self) -> int:
        return len(self.items)

    @property
    def splits(self) -> list[str]:
        """The sorted names of the splits."""
        return sorted({sample.split for sample in self.items if sample.split})

    @property
    def columns(self) -> list[str]:
        """The names of the columns other than the image, the captions and the split."""
        return list(dict.fromkeys(name for sample in self.items for name in sample.columns))

    def with_items(self, items: Iterable[Sample]) -> Self:
        """Copy the dataset with other samples.

        Args:
            items: The samples of the copy.

        Returns:
            A dataset with the same `source`, `problems` and `files`.
        """
        return replace(self, items=tuple(items))

    def select_split(self, name: str) -> Self:
        """Select the samples of one split.

        Args:
            name: The split's name, or an alias such as `val` or `dev`.

        Returns:
            A dataset that holds only that split.

        Raises:
            CutlineError: The dataset has no such split.
        """
        split = normalize_split_name(name)
        if split not in self.splits:
            hint = f"It has: {', '.join(self.splits)}." if self.splits else "It has no splits."
            raise CutlineError(f"{self.source} has no '{name}' split. {hint}")
        return self.with_items(sample for sample in self.items if sample.split == split)

    def get_column(self, name: str, items: Iterable[Sample] | None = None) -> list[str]:
        """Get a column's value for each sample.

        Args:
            name: One of `columns`, or `split`. Letter case, spaces and punctuation are ignored
                unless a column matches exactly.
            items: The samples to get values for. By default, all of them.

        Returns:
            One string for each sample, which is empty if the sample has no value.

        Raises:
            CutlineError: No column matches `name`, or several do.
        """
        columns, samples = self.columns, self.items if items is None else items
        if (column := match_column(self.source, columns, name)) is not None:
            return [sample.columns.get(column, "") for sample in samples]
        if normalize_name(name) == "split" and self.splits:
            return [sample.split or "" for sample in samples]
        available = format_truncated_list(columns, 20) or "none"
        raise CutlineError(f"{self.source} has no column '{name}'. Its other columns: {available}.")

    def _iterate_rows(self) -> Iterator[dict[str, Any]]:
        for sample in self.items:
            image = sample.url or str(sample.path.absolute())
            for caption in sample.captions or (None,):
                row = {"image": image, "caption": caption, "split": sample.split}
                yield row | {
                    f"original_{name}" if name in row else name: value
                    for name, value in sample.columns.items()
                }

    def _summarize_fields(self) -> dict[str, Any]:
        return {
            "source": self.source,
            "images": len(self),
            "splits": dict(Counter(sample.split for sample in self.items if sample.split)),
            "problems": len(self.problems),
        }
