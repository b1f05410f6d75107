"""The files of a dataset's directory, and of the archives in it."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path

from cutline.utils.atomic_io import EXCLUDED_DIRECTORY_MARKERS

IMAGE_SUFFIXES = frozenset(
    """.jpg .jpeg .jpe .jfif .mpo .png .webp .gif .bmp .tif .tiff .avif .heic .heif .jp2 .ppm
    .pgm""".split()
)
MAX_IMAGE_BYTES = 1_000_000_000
"""The size limit of one image file."""

SHALLOW_DEPTH = 2
"""How deep to look for what is optional: archives, and local copies of URLs."""

_DERIVED_DIRECTORY = re.compile(
    r"(?<![a-z])(masks?|panoptic|segmentations?|pixelmaps|depth|thumbs?|thumbnails?|conditioning)"
    r"(?![a-z])",
    re.IGNORECASE,
)
_SYSTEM_FILE_PREFIXES = (".", "~$", "__MACOSX", "@eaDir")
_IMAGE_SUFFIX_TUPLE = (".jpg", ".png", *sorted(IMAGE_SUFFIXES))  # the usual ones first


def is_image_name(name: str) -> bool:
    return name[-5:].lower().endswith(_IMAGE_SUFFIX_TUPLE)


def list_image_names(names: list[str]) -> list[str]:
    """Filter by `is_image_name`, which is not called if all names have a lowercase extension."""
    are_all_images = all(map(str.endswith, names, itertools.repeat(_IMAGE_SUFFIX_TUPLE)))
    return names if are_all_images else list(filter(is_image_name, names))


def is_system_file(name: str) -> bool:
    return name.startswith(_SYSTEM_FILE_PREFIXES)


def is_derived_directory(directory: str) -> bool:
    """Whether the name says that it holds masks or thumbnails, which share the images' names."""
    return _DERIVED_DIRECTORY.search(directory) is not None


def walk_directory(root: Path, max_depth: int | None = None) -> Iterator[str]:
    """Yield sorted relative paths, except hidden files and directories that Cutline wrote."""
    visited = set()
    for directory, subdirectories, files in os.walk(root, followlinks=True):
        real_path = os.path.realpath(directory)
        prefix = f"{Path(directory).relative_to(root).as_posix()}/".removeprefix("./")
        if real_path in visited or (prefix and not EXCLUDED_DIRECTORY_MARKERS.isdisjoint(files)):
            subdirectories.clear()
            continue
        visited.add(real_path)
        subdirectories[:] = sorted(name for name in subdirectories if not is_system_file(name))
        if prefix.count("/") == max_depth:
            subdirectories.clear()
        yield from (prefix + name for name in sorted(files) if not is_system_file(name))


class FileTree:
    """The files under `root`, by relative name. A mounted archive's files count as its own."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.absolute_root = os.path.abspath(root)
        self._listings: dict[str, frozenset[str]] = {}
        self._virtual_names: set[str] = set()
        """The files that are in an archive or a remote repository, and not under `root`."""
        self._mounted_paths: dict[str, Path] = {}
        self.mounted_archives: dict[str, list[str]] = {}
        """The names of each mounted archive's files."""

    @cached_property
    def names(self) -> list[str]:
        return list(walk_directory(self.root))

    @cached_property
    def image_names(self) -> list[str]:
        return list(filter(is_image_name, self.names))

    def list_shallow_names(self) -> Iterable[str]:
        """Avoid a full walk of a directory that may be as large as a user's home."""
        return self.names if "names" in vars(self) else walk_directory(self.root, SHALLOW_DEPTH)

    def list_entries(self, directory: str) -> frozenset[str]:
        """List a directory once. Unlike `exists`, this is case-sensitive on every file system."""
        if (listing := self._listings.get(directory)) is None:
            try:
                listing = frozenset(os.listdir(self.get_path(directory)))
            except (OSError, ValueError):
                listing = frozenset()
            self._listings[directory] = listing
        return listing

    def has_file(self, name: str) -> bool:
        directory, _, basename = name.rpartition("/")
        return basename in self.list_entries(directory) or name in self._virtual_names

    def list_missing_files(self, names: Sequence[str]) -> list[str]:
        """Return those of `names` for which `has_file` is false, in half of its time."""
        missing, current_directory, entries = [], None, frozenset[str]()
        for name in names:
            directory, _, basename = name.rpartition("/")
            if directory != current_directory:
                current_directory, entries = directory, self.list_entries(directory)
            if basename not in entries and name not in self._virtual_names:
                missing.append(name)
        return missing

    def release_listings(self) -> None:
        self._listings.clear()

    def fetch_files(self, names: Iterable[str]) -> None:
        """Make sure that files are on disk. Only a remote tree has any that are not."""

    def get_path(self, name: str) -> Path:
        return self._mounted_paths.get(name) or Path(self.absolute_root, name)

    def iterate_paths(self, names: Iterable[str]) -> Iterator[Path]:
        if self._mounted_paths:
            return map(self.get_path, names)
        return map(Path, itertools.repeat(self.absolute_root), names)

    def get_source_path(self, name: str) -> Path:
        """Like `get_path`, but relative if `root` is, as messages show it."""
        return self._mounted_paths.get(name) or self.root / name

    def format_source_path(self, name: str) -> str:
        """Return `str(get_source_path(name))`, several times faster."""
        if name in self._mounted_paths:
            return str(self._mounted_paths[name])
        return self._source_prefix + name.replace("/", os.sep)

    @cached_property
    def _source_prefix(self) -> str:
        return str(self.root / "x").removesuffix("x")

    def mount_directory(self, archive_name: str, mount_point: str, directory: Path) -> None:
        """Add the files of an archive, extracted in `directory`, that `root` does not have."""
        paths = {f"{mount_point}/{name}": directory / name for name in walk_directory(directory)}
        paths = {name: path for name, path in paths.items() if not self.has_file(name)}
        self.image_names += filter(is_image_name, paths)
        self.names += paths
        self._mounted_paths |= paths
        self._virtual_names.update(paths)
        self.mounted_archives[archive_name] = list(paths)


def list_path_suffixes(name: str) -> list[str]:
    """For 'a/b/c.jpg', return 'a/b/c.jpg', 'b/c.jpg' and 'c.jpg'."""
    parts = name.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
