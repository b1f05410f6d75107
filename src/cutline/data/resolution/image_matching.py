"""Matching each record's file name, key or URL to the images of a directory."""

import os
import re
from collections.abc import Sequence

from cutline.data.dataset import Reading
from cutline.data.directories import FileTree, is_image_name
from cutline.data.resolution.archived_images import mount_image_archives
from cutline.data.resolution.image_search import is_foreign_path
from cutline.data.resolution.local_copies import find_local_copies
from cutline.data.resolution.namesakes import TreeMatcher
from cutline.data.resolution.references import ReferenceGroup, exclude_names
from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter

_IRREGULAR_PATH = re.compile(r"^[/~]|[:\\]|[./]/", re.MULTILINE)


class ImageMatcher:
    """Fills in each `ReferenceGroup`. Exact paths come first, then a search of the directory."""

    def __init__(self, tree: FileTree, reading: Reading, is_strict: bool) -> None:
        """If not `is_strict`, no archive is opened, and a doubtful file name is left unmatched."""
        self._tree, self._reading, self._is_strict = tree, reading, is_strict

    def match_groups(self, groups: Sequence[ReferenceGroup], searches_tree: bool = True) -> None:
        """Without `searches_tree`, only look where each reference points."""
        for group in groups:
            group.pending = self._match_exact_paths(group, group.pending)
        pending = [name for group in groups for name in (*group.pending, *group.pending_keys)]
        if searches_tree and pending:
            if self._is_strict:
                mount_image_archives(self._tree, pending)
            if self._tree.image_names:
                TreeMatcher(self._tree, self._is_strict).match_groups(groups)
        for group in groups:
            # A key may be the name of a file that has no extension.
            group.pending_keys = [
                key for key in group.pending_keys if not self._match_file_key(group, key)
            ]
            self._check_outside_references(group)
        if searches_tree:
            self._match_urls([group for group in groups if group.urls])
        self._tree.release_listings()

    def _match_exact_paths(self, group: ReferenceGroup, references: list[str]) -> list[str]:
        """Look beside the annotation file, then at the root. Return the unmatched references."""
        irregular = _list_irregular_paths(references)
        pending = exclude_names(references, set(irregular))
        if group.directory:
            prefix = f"{group.directory}/"
            missing = set(self._tree.list_missing_files([prefix + name for name in pending]))
            group.images |= {
                name: (prefix + name,) for name in pending if prefix + name not in missing
            }
            pending = exclude_names(pending, group.images)
        unmatched = self._tree.list_missing_files(pending)
        if group.images:  # a file among its own images takes no bare name from the root
            unmatched = list(
                dict.fromkeys([*unmatched, *(name for name in pending if "/" not in name)])
            )
        if len(unmatched) < len(pending):
            group.exact = exclude_names(pending, set(unmatched))
        return unmatched + [
            name for name in irregular if not self._match_irregular_path(group, name)
        ]

    def _match_file_key(self, group: ReferenceGroup, key: str) -> bool:
        if _IRREGULAR_PATH.search(key):
            return self._match_irregular_path(group, key)
        for name in (f"{group.directory}/{key}", key) if group.directory else (key,):
            if self._tree.has_file(name) and not self._tree.get_path(name).is_dir():
                group.files[key] = name
                return True
        return False

    def _match_irregular_path(self, group: ReferenceGroup, reference: str) -> bool:
        for directory in dict.fromkeys((group.directory, "")):
            name = self._normalize_reference(directory, reference)
            is_outside = os.path.isabs(name)
            is_allowed = self._reading.allow_outside or not is_outside
            if is_allowed and self._tree.has_file(name) and not self._tree.get_path(name).is_dir():
                if directory and not os.path.isabs(reference) and not is_outside:
                    group.images[reference] = (name,)
                else:
                    group.files[reference] = name
                return True
        if is_outside and not self._reading.images and os.path.isfile(name):
            self._refuse_outside(group, reference)
        return False

    def _normalize_reference(self, directory: str, reference: str) -> str:
        """Return the name in the tree, or the absolute path if it is outside."""
        root = self._tree.absolute_root
        path = os.path.normpath(os.path.join(root, directory, reference.replace("\\", "/")))
        return path.removeprefix(os.path.join(root, "")).replace(os.sep, "/")

    def _check_outside_references(self, group: ReferenceGroup) -> None:
        """A path outside the directory is a missing image only if others like it were matched."""
        references = _list_irregular_paths([*group.pending, *group.pending_keys])
        if self._reading.allow_outside or not references or any(map(is_foreign_path, group.images)):
            return
        for reference in references:
            if os.path.isabs(self._normalize_reference(group.directory, reference)):
                self._refuse_outside(group, reference)

    def _refuse_outside(self, group: ReferenceGroup, reference: str) -> None:
        if self._is_strict:
            raise CutlineError(
                f"{group.locate_reference(reference)}: '{reference}' is outside {self._tree.root}. "
                f"Set the image directory with {format_parameter('images')}, "
                f"or pass {format_parameter('allow_outside', True)}."
            )

    def _match_urls(self, groups: Sequence[ReferenceGroup]) -> None:
        if not groups:
            return
        is_named = bool(self._reading.images)
        names = self._tree.names if is_named else self._tree.list_shallow_names()
        image_names = list(filter(is_image_name, names))
        tables = dict.fromkeys(group.table for group in groups)
        copies = {table: find_local_copies(table, image_names, is_named) for table in tables}
        for group in groups:
            table_copies = copies[group.table]
            group.images |= {url: (table_copies[url],) for url in group.urls if url in table_copies}
        for table in tables:
            if copies[table]:
                table.notes.append(f"local files for {len(copies[table]):,} URLs")


def _list_irregular_paths(references: list[str]) -> list[str]:
    """Return the references that need normalization, testing all at once for the usual none."""
    text = "\n".join(["", *references])
    has_any = any(marker in text for marker in ("\n/", "\n~", ":", "\\", "./", "//"))
    return list(filter(_IRREGULAR_PATH.search, references)) if has_any else []
