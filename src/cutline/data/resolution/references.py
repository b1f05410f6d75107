"""The distinct image references of a table, grouped by split, and what each has matched."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cutline.data.dataset import normalize_split_name
from cutline.data.directories import is_image_name, list_image_names
from cutline.data.downloads import is_url
from cutline.data.formats.record import Annotations
from cutline.data.split_rule import find_split_word


@dataclass(eq=False)
class ReferenceGroup:
    """The references of one split of one file, and the images that they match.

    A name here is relative to the image directory, or absolute if it is outside.
    """

    table: Annotations
    split: str | None
    directory: str
    """The annotation file's directory, where its references are tried first."""
    exact: list[str] = field(default_factory=list)
    """The references that are the name of a file as they stand."""
    files: dict[str, str] = field(default_factory=dict)
    """The name of the file for any other reference that stays the sample's name."""
    images: dict[str, Sequence[str]] = field(default_factory=dict)
    """For the remaining references, their samples' names. Empty if its match was another row's."""
    pending: list[str] = field(default_factory=list)
    """The file names that match nothing so far."""
    pending_keys: list[str] = field(default_factory=list)
    """The same for the references with no image extension, such as SKUs."""
    urls: list[str] = field(default_factory=list)

    def list_names(self) -> list[str]:
        return [
            *self.exact,
            *self.files.values(),
            *(name for names in self.images.values() for name in names),
        ]

    def locate_reference(self, reference: str) -> str:
        return self._source_locations[reference]

    @cached_property
    def _source_locations(self) -> dict[object, str]:
        return {record.image: record.source_location for record in reversed(self.table.records)}


def group_references(table: Annotations, directory: str) -> dict[str | None, ReferenceGroup]:
    """Group the distinct references of `table` by the split column's value."""
    references: dict[str | None, list[object]] = defaultdict(list)
    for record in table.records:
        references[record.split].append(record.image)
    groups = {}
    file_split = table.split or find_split_word("" if table.path.is_dir() else table.path.name)
    for split, images in references.items():
        group = ReferenceGroup(
            table, normalize_split_name(split) if split else file_split, directory
        )
        names = [image for image in dict.fromkeys(images) if image and isinstance(image, str)]
        if "://" in "".join(names):
            are_all_urls = all(
                map(str.startswith, names, itertools.repeat(("https://", "http://")))
            )
            group.urls = names if are_all_urls else list(filter(is_url, names))
            names = [] if len(group.urls) == len(names) else exclude_names(names, set(group.urls))
        group.pending = list_image_names(names)
        if len(group.pending) < len(names):
            group.pending_keys = list(itertools.filterfalse(is_image_name, names))
        groups[split] = group
    return groups


def exclude_names(names: list[str], excluded: Collection[str]) -> list[str]:
    return list(itertools.filterfalse(excluded.__contains__, names)) if excluded else names
