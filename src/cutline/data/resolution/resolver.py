"""`resolve_samples`: from the annotations that were read to a dataset's samples."""

import itertools
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from cutline.data.dataset import Dataset, Reading, SkippedSample
from cutline.data.directories import FileTree, is_image_name
from cutline.data.downloads import is_url
from cutline.data.formats.record import Annotations, EmbeddedImage
from cutline.data.names import get_directory
from cutline.data.resolution.image_matching import ImageMatcher
from cutline.data.resolution.references import ReferenceGroup, group_references
from cutline.data.resolution.samples import SampleBuilder
from cutline.data.split_rule import SplitLists, find_image_splits


@dataclass(frozen=True)
class ResolutionOptions:
    requires_images: bool
    """Whether the caller will read the images, so that an ambiguous name is an error."""
    looks_up_files: bool = True
    searches_tree: bool = True
    """Whether the image directory may be walked."""


def resolve_samples(
    source: Path,
    tables: Sequence[Annotations],
    tree: FileTree,
    reading: Reading,
    split_lists: SplitLists,
    options: ResolutionOptions,
) -> Dataset:
    """Match the records of `tables` to the images in `tree`, and give each sample its split."""
    groups_by_table = {
        table: group_references(table, _get_table_directory(table, tree)) for table in tables
    }
    groups = [group for table_groups in groups_by_table.values() for group in table_groups.values()]
    if options.looks_up_files:
        matcher = ImageMatcher(tree, reading, options.requires_images)
        matcher.match_groups(groups, options.searches_tree)
    if options.requires_images:
        tree.fetch_files(itertools.chain.from_iterable(map(ReferenceGroup.list_names, groups)))
    if split_lists and options.looks_up_files:
        split_lists.remove_namesakes(filter(is_image_name, tree.list_shallow_names()))
    directory_splits = find_image_splits(_list_unsplit_directories(groups))
    builder = SampleBuilder(tree, split_lists, directory_splits, options.requires_images)
    for table, table_groups in groups_by_table.items():
        builder.add_table(table, table_groups)
    problems = builder.problems
    if options.requires_images and options.searches_tree and _are_mostly_keys(groups):
        matched = {name for group in groups for name in group.list_names()}
        problems += [
            SkippedSample("unmatched_picture", name, f"no row of {source.name} names this image")
            for name in tree.image_names
            if name not in matched
        ]
    return Dataset(source, builder.build_samples(), tuple(problems))


def _get_table_directory(table: Annotations, tree: FileTree) -> str:
    """Return the directory of `table` in `tree`, or an empty string if it is not in the tree."""
    if not table.name:
        return ""
    if tree.has_file(table.name):
        return get_directory(table.name)
    directory = Path(os.path.abspath(table.path)).parent
    is_inside = directory.parent.is_relative_to(tree.absolute_root)
    return directory.relative_to(tree.absolute_root).as_posix() if is_inside else ""


def _list_unsplit_directories(groups: Sequence[ReferenceGroup]) -> set[str]:
    """Return the image directories of the records that nothing else gives a split.

    A file named for a split, such as Karpathy's training set, may draw on any directory.
    """
    names = []
    for group in groups:
        if not group.split and group.table.directory_splits is None:
            names += group.list_names()
            names += [reference.replace("\\", "/") for reference in group.pending]
    for table in dict.fromkeys(group.table for group in groups if not group.split):
        if table.records and isinstance(table.records[0].image, EmbeddedImage):
            names += (str(record.image) for record in table.records)
    return {name.rpartition("/")[0] for name in names}


def _are_mostly_keys(groups: Sequence[ReferenceGroup]) -> bool:
    """With keys such as SKUs, an image that no row names is likely a mistake."""
    unmatched_count = sum(len(group.pending_keys) for group in groups)
    key_count = unmatched_count + sum(
        not is_image_name(reference) and not is_url(reference)
        for group in groups
        for reference in group.images
    )
    total_count = unmatched_count + sum(
        len(references)
        for group in groups
        for references in (group.exact, group.files, group.images, group.pending, group.urls)
    )
    return key_count * 2 > total_count + 1
