"""Building a dataset's samples from its records and the images that they match."""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from cutline.data.dataset import Sample, SkippedSample
from cutline.data.directories import FileTree
from cutline.data.downloads import get_download_name
from cutline.data.formats.record import Annotations, EmbeddedImage, Record
from cutline.data.names import get_directory
from cutline.data.resolution.references import ReferenceGroup, exclude_names
from cutline.data.split_rule import SplitLists
from cutline.errors import CutlineError, redact_credentials
from cutline.utils.cache_directory import iterate_cache_paths

MAX_CAPTION_LENGTH = 10_000

type _Image = tuple[str, str]
"""A sample's name, and what identifies its image: its name in the tree, a URL or a hash."""


class SampleBuilder:
    """Merges the records that name the same image in the same split.

    Samples are collected as one list for each field, which takes a third of the time of objects.
    """

    def __init__(
        self,
        tree: FileTree,
        split_lists: SplitLists,
        directory_splits: Mapping[str, str | None],
        requires_images: bool,
    ) -> None:
        """Without `requires_images`, a key that matches no image is still a sample."""
        self._tree, self._split_lists, self._directory_splits = tree, split_lists, directory_splits
        self._requires_images = requires_images
        # These have an entry for each record and image.
        self._records: list[Record] = []
        self._names: list[str] = []
        self._identities: list[str] = []
        self._splits: list[str | None] = []
        self._urls: set[str] = set()
        self._embedded_paths: dict[str, Path] = {}
        self.problems: list[SkippedSample] = []

    def add_table(self, table: Annotations, groups: Mapping[str | None, ReferenceGroup]) -> None:
        records = table.records
        _clean_captions(records)
        for group in groups.values():
            self._urls.update(exclude_names(group.urls, group.images))
        references: list[Any] = [record.image for record in records]
        names = identities = references
        if not _are_references_names(references, groups.values()):
            records, names, identities = self._expand_records(records, groups)
        row_splits = {key: group.split if key else table.split for key, group in groups.items()}
        splits = [row_splits[record.split] for record in records]
        if self._split_lists or table.directory_splits or self._directory_splits:
            find_split = lru_cache(maxsize=1)(partial(self._find_split, table))
            splits = [
                split or find_split(name) for split, name in zip(splits, identities, strict=True)
            ]
        self.problems += [
            SkippedSample(
                "empty_caption",
                self._format_name(name),
                f"the caption is empty ({record.source_location})",
            )
            for record, name in zip(records, names, strict=True)
            if "" in record.captions
        ]
        self._records += records
        self._names += names
        self._identities += identities
        self._splits += splits

    def build_samples(self) -> tuple[Sample, ...]:
        has_repeats = len(set(self._identities)) < len(self._identities)
        later_records = self._merge_repeats() if has_repeats else {}
        records, names = self._records, self._names
        if any(map("".join(names).__contains__, "\\@=")):
            names = list(map(self._format_name, names))
        captions = [record.captions for record in records]
        locations: list[tuple[str, ...]] = [(record.source_location,) for record in records]
        merged_records: list[tuple[Record, ...]] = [()] * len(records)
        for index, others in later_records.items():
            merged_records[index] = (records[index], *others)
            captions[index] += tuple([text for record in others for text in record.captions])
            locations[index] += tuple([record.source_location for record in others])
        urls: list[str | None] = [None] * len(records)
        if len(self._urls) == len(records) and not has_repeats:
            urls[:] = self._identities
        elif self._urls:
            urls = [name if name in self._urls else None for name in self._identities]
        paths = self._list_paths(urls)
        return _create_samples(
            name=names if names == self._identities else _disambiguate_names(names, paths),
            path=paths,
            captions=[tuple(filter(None, texts)) if "" in texts else texts for texts in captions],
            columns=[record.columns for record in records],
            split=self._splits,
            id=[
                record.id or (None if record.image == name or url else _get_key(record, name))
                for record, name, url in zip(records, names, urls, strict=True)
            ],
            source_locations=locations,
            remote_file=[None] * len(records),
            url=urls,
            merged_records=merged_records,
            input_values=[{}] * len(records),
        )

    def _expand_records(
        self, records: Sequence[Record], groups: Mapping[str | None, ReferenceGroup]
    ) -> tuple[list[Record], list[str], list[str]]:
        """Return the record, the sample's name and the identity of each image of each record."""
        expanded, names, identities = [], [], []
        unmatched_keys = {key for group in groups.values() for key in group.pending_keys}
        for record in records:
            for name, identity in self._list_images(record, groups[record.split], unmatched_keys):
                expanded.append(record)
                names.append(name)
                identities.append(identity)
        return expanded, names, identities

    def _merge_repeats(self) -> dict[int, list[Record]]:
        """Keep the first entry of each image in each split. Return the others by its new index."""
        indices_by_split: dict[str | None, dict[str, int]] = defaultdict(dict)
        later_records, first_entries = defaultdict(list), list[int]()
        for entry, identity in enumerate(self._identities):
            index = indices_by_split[self._splits[entry]].setdefault(identity, len(first_entries))
            if index < len(first_entries):
                later_records[index].append(self._records[entry])
            else:
                first_entries.append(entry)
        self._records = [self._records[entry] for entry in first_entries]
        self._names = [self._names[entry] for entry in first_entries]
        self._identities = [self._identities[entry] for entry in first_entries]
        self._splits = [self._splits[entry] for entry in first_entries]
        return later_records

    def _list_images(
        self, record: Record, group: ReferenceGroup, unmatched_keys: set[str]
    ) -> Sequence[_Image]:
        reference = record.image
        if isinstance(reference, EmbeddedImage):
            identity = f"{reference.name}\0{reference.path.name}"
            self._embedded_paths[identity] = reference.path
            return ((reference.name, identity),)
        if name := group.files.get(reference):
            return ((reference, name),)
        if names := group.images.get(reference):
            return [(name, name) for name in names]
        if reference in self._urls:
            return ((reference, reference),)
        if (
            names is None
            and reference
            and not (self._requires_images and reference in unmatched_keys)
        ):
            return (
                (reference, reference.replace("\\", "/")),
            )  # if missing, reading it reports that
        if not reference:
            reason = "it names no image"
        elif names is None:
            reason = f"no image in {self._tree.root} has this name"
        else:
            reason = "the image of this name belongs to another file or row"
        self.problems.append(
            SkippedSample("unmatched_row", reference or "?", f"{reason} ({record.source_location})")
        )
        return ()

    def _format_name(self, name: str) -> str:
        if name not in self._urls:
            return name.replace("\\", "/")
        return redact_credentials(name) if "@" in name or "=" in name else name

    def _list_paths(self, urls: Sequence[str | None]) -> list[Path]:
        if not self._urls and not self._embedded_paths:
            return list(self._tree.iterate_paths(self._identities))
        downloads = iterate_cache_paths("pictures", map(get_download_name, filter(None, urls)))
        if all(urls):
            return list(downloads)
        return [
            next(downloads) if url else self._embedded_paths.get(name) or self._tree.get_path(name)
            for name, url in zip(self._identities, urls, strict=True)
        ]

    def _find_split(self, table: Annotations, identity: str) -> str | None:
        name = identity.partition("\0")[0]
        if self._split_lists and (split := self._split_lists.find_split(name)):
            return split
        splits = (
            self._directory_splits if table.directory_splits is None else table.directory_splits
        )
        return None if name in self._urls else splits.get(get_directory(name))


def _are_references_names(references: list[Any], groups: Iterable[ReferenceGroup]) -> bool:
    """Whether each reference is both its sample's name and its identity, as in most tables."""
    if any(group.files or group.images or group.pending_keys for group in groups):
        return False
    return (
        set(map(type, references)) == {str} and all(references) and "\\" not in "".join(references)
    )


def _create_samples(**values: Sequence[Any]) -> tuple[Sample, ...]:
    """Set each field of all samples at once. A frozen dataclass's `__init__` is 3 times slower."""
    samples = tuple(map(object.__new__, itertools.repeat(Sample, len(values["name"]))))
    for field in fields(Sample):
        deque(map(getattr(Sample, field.name).__set__, samples, values[field.name]), maxlen=0)
    return samples


def _get_key(record: Record, name: str) -> str | None:
    """A reference that is not the sample's name, such as a SKU, still identifies the sample."""
    reference = record.image
    if not isinstance(reference, str) or name.endswith(reference):
        return None
    return redact_credentials(reference) if "://" in reference else reference


def _clean_captions(records: Sequence[Record]) -> None:
    """Check each caption's length, and normalize its line endings."""
    for batch in itertools.batched(records, 10_000):
        captions = list(itertools.chain.from_iterable([record.captions for record in batch]))
        text = "".join(captions)
        if (
            max(map(len, captions), default=0) <= MAX_CAPTION_LENGTH
            and "\r" not in text
            and (text.isascii() or _repair_text(text) == text)
        ):
            continue
        for record in batch:
            if any(len(caption) > MAX_CAPTION_LENGTH for caption in record.captions):
                raise CutlineError(
                    f"{record.source_location}: a caption has over {MAX_CAPTION_LENGTH:,} "
                    "characters, the limit."
                )
            record.captions = tuple(
                _repair_text(caption.replace("\r\n", "\n")) for caption in record.captions
            )


def _repair_text(text: str) -> str:
    """JSON can encode an unpaired surrogate, which is not valid Unicode text."""
    return text.encode("utf-8", "replace").decode()


def _disambiguate_names(names: list[str], paths: Sequence[Path]) -> list[str]:
    """Prefix a name that another image has, as shards often reuse names such as 0.jpg."""
    if len(set(names)) == len(names):
        return names
    first_paths: dict[str, Path] = {}
    return [
        name
        if first_paths.setdefault(name, path) == path
        else f"{path.name.removeprefix('url-')[:8]}/{name}"
        for name, path in zip(names, paths, strict=True)
    ]
