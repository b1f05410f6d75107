"""Choosing among the images that a search finds under the same name."""

import filecmp
import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property

from cutline.data.directories import FileTree, is_derived_directory, is_image_name
from cutline.data.names import get_directory, get_stem, normalize_path
from cutline.data.resolution.image_search import ImageSearch, SearchResult
from cutline.data.resolution.references import ReferenceGroup, exclude_names
from cutline.data.split_rule import find_split_word
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter


class TreeMatcher:
    """Matches pending references anywhere in a tree. A file's directory and split break ties."""

    def __init__(self, tree: FileTree, is_strict: bool) -> None:
        """If not `is_strict`, an ambiguous reference is left pending."""
        self._tree, self._is_strict = tree, is_strict

    def match_groups(self, groups: Sequence[ReferenceGroup]) -> None:
        self._match_unique_basenames(groups)
        pending = [name for group in groups for name in (*group.pending, *group.pending_keys)]
        if not pending:
            return
        located = [
            reference
            for group in groups
            for reference in (*group.exact, *group.files, *group.images)
        ]
        search = ImageSearch(self._tree, pending, located)
        results = {group: self._search_group(search, group) for group in groups}
        claims = _Claims(groups, results)
        for group, group_results in results.items():
            is_confined = self._confine_results(group, group_results, claims)
            for reference, result in group_results.items():
                names = result.names
                if result.is_approximate:
                    names = self._exclude_claimed(group, reference, names, claims)
                if not is_image_name(reference):
                    group.images[reference] = names
                elif len(names := self._choose_copy(group, reference, names)) > 1:
                    continue
                elif is_confined or result.is_approximate or not names:
                    group.images[reference] = names
                else:
                    group.files[reference] = names[0]
            matched = group.files.keys() | group.images.keys() if group_results else set()
            group.pending = exclude_names(group.pending, matched)
            group.pending_keys = exclude_names(group.pending_keys, matched)

    def _match_unique_basenames(self, groups: Sequence[ReferenceGroup]) -> None:
        """Match bare file names by one lookup each, if nothing competes for any of the images."""
        if any(group.directory or group.exact or group.files or group.images for group in groups):
            return
        names = {name.rpartition("/")[2]: name for name in self._tree.image_names}
        pending = [reference for group in groups for reference in group.pending]
        if len(names) == len(self._tree.image_names) and (
            len(groups) == 1 or len(set(pending)) == len(pending)
        ):
            for group in groups:
                matched = list(filter(names.__contains__, group.pending))
                group.files.update(zip(matched, map(names.__getitem__, matched), strict=True))
                is_complete = len(matched) == len(group.pending)
                group.pending = [] if is_complete else exclude_names(group.pending, group.files)

    def _search_group(self, search: ImageSearch, group: ReferenceGroup) -> dict[str, SearchResult]:
        results = {}
        queries = itertools.chain(
            zip(itertools.repeat(search.find_file), filter(search.may_match, group.pending)),
            zip(itertools.repeat(search.find_key), group.pending_keys),
        )
        for find, reference in queries:
            try:
                result = find(reference, "")
            except CutlineError as error:
                if not self._is_strict:
                    continue
                raise CutlineError(f"{group.locate_reference(reference)}{error}") from None
            if len(result.names) > 1:
                names = [
                    name for name in result.names if not is_derived_directory(get_directory(name))
                ]
                result = SearchResult(names or result.names, result.is_approximate)
            if result.names:
                results[reference] = result
        return results

    def _confine_results(
        self, group: ReferenceGroup, results: dict[str, SearchResult], claims: "_Claims"
    ) -> bool:
        """Keep `train.csv` from matching `test/1.png`. Return whether the names repeat.

        A file among its own images matches only those. A file named for a directory matches others
        too, unless names repeat between directories or another split's file names the image.
        """
        if not results:
            return False
        prefix, stem = f"{group.directory}/", get_stem(group.table.path.name)
        matched = [
            *group.list_names(),
            *(name for result in results.values() for name in result.names),
        ]
        is_among_images = bool(group.directory) and any(name.startswith(prefix) for name in matched)
        own_directories = {
            directory
            for directory in set(map(get_directory, matched))
            if (
                f"{directory}/".startswith(prefix)
                if is_among_images
                else stem in directory.split("/")
                or (group.split and find_split_word(directory) == group.split)
            )
        }
        if not own_directories:
            return False
        own_names = {
            reference: [name for name in result.names if get_directory(name) in own_directories]
            for reference, result in results.items()
        }
        has_namesakes = any(0 < len(own_names[key]) < len(results[key].names) for key in results)
        for reference, result in results.items():
            if len(own_names[reference]) < len(result.names) and (
                is_among_images
                or has_namesakes
                or any(claims.is_in_other_split(name, group) for name in result.names)
            ):
                results[reference] = SearchResult(own_names[reference], result.is_approximate)
        return has_namesakes

    def _exclude_claimed(
        self, group: ReferenceGroup, reference: str, names: list[str], claims: "_Claims"
    ) -> list[str]:
        """An approximate match yields to an exact one. Two of them for one image are ambiguous."""
        names = [name for name in names if name not in claims.exact_names]
        for name in names if self._is_strict else ():
            other = claims.approximate_references.setdefault(name, reference)
            if normalize_path(other) != normalize_path(reference):
                raise CutlineError(
                    f"{group.locate_reference(reference)}: '{reference}' and '{other}' could both "
                    f"be {self._tree.root / name}. Set the image directory with "
                    f"{format_parameter('images')}, or correct the paths."
                )
        return names

    def _choose_copy(self, group: ReferenceGroup, reference: str, names: list[str]) -> list[str]:
        """Of identical files, return the shallowest. Different ones are ambiguous."""
        if len(names) <= 1 or not self._is_strict:
            return names
        self._tree.fetch_files(names)
        first_path, *paths = map(self._tree.get_path, names)
        if all(filecmp.cmp(first_path, path, shallow=False) for path in paths):
            return [min(names, key=lambda name: name.count("/"))]
        raise CutlineError(
            f"{group.locate_reference(reference)}: '{reference}' could be "
            f"{format_truncated_list(names)}. Include its directory in the table, "
            f"or set the image directory with {format_parameter('images')}."
        )


class _Claims:
    """The images that the references of all groups match."""

    def __init__(
        self,
        groups: Iterable[ReferenceGroup],
        results: dict[ReferenceGroup, dict[str, SearchResult]],
    ) -> None:
        self._results = {group: list(results[group].values()) for group in groups}
        self._exact_paths = {group: group.list_names() for group in groups}
        self.approximate_references: dict[str, str] = {}

    @cached_property
    def _names_by_group(self) -> dict[ReferenceGroup, set[str]]:
        return {
            group: {
                *self._exact_paths[group],
                *(name for result in results if not result.is_approximate for name in result.names),
            }
            for group, results in self._results.items()
        }

    @cached_property
    def exact_names(self) -> set[str]:
        return set[str]().union(*self._names_by_group.values())

    def is_in_other_split(self, name: str, group: ReferenceGroup) -> bool:
        """Whether `name` is in another split's directory, and that split's references match it."""
        split = find_split_word(get_directory(name))
        return split not in (None, group.split) and any(
            other.split == split and name in names for other, names in self._names_by_group.items()
        )
