"""Searching a directory for the images that file names and keys refer to."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from cutline.data.directories import FileTree, is_image_name, list_path_suffixes
from cutline.data.formula_escaping import escape_formula
from cutline.data.names import (
    NameMatcher,
    casefold_path,
    get_basename,
    get_directory,
    get_stem,
    normalize_path,
    parse_image_number,
)
from cutline.data.split_rule import find_split_word

_NUMBERED_STEM = re.compile(r"(.+?)(?:[_ -]\d{1,2}| ?\(\d{1,2}\))")
_FOREIGN_PATH = re.compile(r"[/~]|\.\./|[A-Za-z][\w+]*:/")
# Label Studio serves a file from storage by a query, and prefixes an upload with a random id.
_STORAGE_QUERY = re.compile(r"^/data/local-files/?\?d=")
_UPLOAD_NAME = re.compile(r".*/upload/\d+/[0-9a-f]{8}-(.+)")


def is_foreign_path(reference: str) -> bool:
    """Whether `reference` is absolute or leaves its directory, as one from another machine does."""
    return _FOREIGN_PATH.match(reference.replace("\\", "/")) is not None


@dataclass(frozen=True, slots=True)
class SearchResult:
    names: list[str]
    is_approximate: bool = False
    """Whether the match ignores some of the reference's directories, or a number's padding."""


class ImageSearch:
    """Finds images at any depth, and in another letter case if that match is unique."""

    def __init__(self, tree: FileTree, pending: Collection[str], located: Collection[str]) -> None:
        """`pending` are the references to search for. They compete with those already `located`."""
        self._tree, self._pending, self._located = tree, pending, located
        self._root_name = casefold_path(get_basename(normalize_path(tree.absolute_root)))

    def find_file(self, reference: str, source_location: str) -> SearchResult:
        query = self._build_query(reference)
        names = self._path_matcher.find_targets(query, source_location)
        if not names or "/" not in (path := normalize_path(reference)):
            return SearchResult(names)
        if casefold_path(f"/{self._root_name}/{names[0]}").endswith(f"/{path.casefold()}"):
            return SearchResult(names)
        return SearchResult(_exclude_other_splits(path, names), is_approximate=True)

    def find_key(self, key: str, source_location: str) -> SearchResult:
        """Find KEY.jpg, KEY_1.jpg and so on, except those that another key names in full."""
        query = self._build_key_query(key)
        if names := self._key_matcher.find_targets(query, source_location):
            if is_foreign_path(key):
                return SearchResult(_exclude_other_splits(normalize_path(key), names), True)
            return SearchResult(names)
        number = key.lstrip("0") or "0"
        return SearchResult(self._images_by_number.get(number, []) if key.isdigit() else [], True)

    @cached_property
    def _basenames(self) -> set[str]:
        return {casefold_path(get_basename(name)) for name in self._tree.image_names}

    @cached_property
    def _directory_names(self) -> set[str]:
        directories = set(map(get_directory, self._tree.image_names))
        return {part for name in directories for part in casefold_path(name).split("/")}

    def may_match(self, reference: str) -> bool:
        """A quick test that spares the full search for most references to missing images."""
        return (
            get_basename(casefold_path(reference)) in self._basenames
            or "%" in reference
            or reference.startswith(("/", "=", "+", "-", "@", "'"))
        )

    def _build_query(self, reference: str) -> list[str]:
        name = reference.replace("\\", "/")
        # The CSV reader strips an apostrophe before '-', which may be part of the real file name.
        query = [name, escape_formula(name)]
        if "/" in name or "%" in name:
            query += self._shorten_path(name)
            if (decoded := unquote(_STORAGE_QUERY.sub("/", name))) != name:
                query += [decoded, *self._shorten_path(decoded)]
            if upload := _UPLOAD_NAME.fullmatch(decoded):
                query.append(upload[1])
        return query

    def _build_key_query(self, key: str) -> list[str]:
        return [key, *self._shorten_path(key.replace("\\", "/"))] if is_foreign_path(key) else [key]

    def _shorten_path(self, name: str) -> Iterator[str]:
        """Drop leading directories that the tree lacks. If it has `cats`, then `cats/1.jpg` is
        missing, and is not `dogs/1.jpg`.
        """
        parts, is_foreign = posixpath.normpath(name).split("/"), is_foreign_path(name)
        for start in range(1, len(parts)):
            dropped = casefold_path(parts[start - 1])
            is_significant = not is_foreign or start == len(parts) - 1
            if (
                is_significant
                and dropped != self._root_name
                and dropped
                and dropped in self._directory_names
            ):
                return
            yield "/".join(parts[start:])

    @cached_property
    def _path_matcher(self) -> NameMatcher[str]:
        names = self._tree.image_names
        has_directories = any("/" in name or "\\" in name for name in self._pending)
        top_level = {name for name in names if "/" not in name}
        aliases = (
            (suffix, name)
            for name in names
            for suffix in (list_path_suffixes(name) if has_directories else [get_basename(name)])
            if suffix == name or suffix not in top_level
        )
        references = (name for group in (self._pending, self._located) for name in group)
        return NameMatcher(aliases, map(self._build_query, filter(self.may_match, references)))

    @cached_property
    def _key_matcher(self) -> NameMatcher[str]:
        keys = {normalize_path(key) for key in self._pending if not is_image_name(key)}
        casefolded_keys = set(map(str.casefold, keys))
        aliases = [(get_stem(normalize_path(name)), name) for name in self._tree.image_names]
        aliases += [
            (match[1], name)
            for stem, name in aliases
            if stem not in keys
            and (match := _NUMBERED_STEM.fullmatch(stem))
            and (match[1] in keys or stem.casefold() not in casefolded_keys)
        ]
        if any("/" in key for key in keys):
            aliases += [
                (suffix.rpartition(".")[0], name)
                for name in self._tree.image_names
                for suffix in list_path_suffixes(name)[:-1]
            ]
        return NameMatcher(aliases, map(self._build_key_query, keys))

    @cached_property
    def _images_by_number(self) -> Mapping[str, list[str]]:
        images = defaultdict(list)
        for name in self._tree.image_names:
            if (number := parse_image_number(name, min_digits=6)) is not None:
                images[number].append(name)
        return images


def _exclude_other_splits(path: str, names: list[str]) -> list[str]:
    """`D:/set/train/cat/1.jpg` is not `test/cat/1.jpg`."""
    split = find_split_word("/".join(path.split("/")[-3:-1]))
    return [
        name for name in names if not split or find_split_word(get_directory(name)) in (None, split)
    ]
