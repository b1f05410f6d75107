"""Writing each caption to a .txt file beside its image, as many training tools expect."""

import os
from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

from cutline.data.dataset import Reading
from cutline.data.directories import FileTree, is_image_name
from cutline.data.discovery import discover_annotations, is_metadata_file
from cutline.data.formats.sidecar_files import SIDECAR_SUFFIXES, find_sidecar_files
from cutline.data.names import casefold_path
from cutline.errors import CutlineError
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.cache_directory import is_cached_path
from cutline.utils.parameter_names import format_parameter


def check_sidecar_output(sources: Iterable[object]) -> None:
    """Refuse sidecar files that would hide a `metadata.*` table, which may hold corrections."""
    for root in (Path(source) for source in sources if isinstance(source, str | os.PathLike)):
        has_metadata = any(is_metadata_file(path.name) for path in root.glob("*"))
        try:
            discovery = discover_annotations(FileTree(root), Reading()) if has_metadata else None
        except CutlineError:  # a table that needs options is not a result
            continue
        if discovery and (shadowed := discovery.result_files):
            raise CutlineError(
                f"Later commands would read the files of {format_parameter('txt', True)} instead "
                f"of {root / shadowed[0]}. Move that table out of {root} first."
            )


def check_sidecar_directory(image: Path, parameter: str) -> None:
    if is_cached_path(image.parent):
        raise CutlineError(
            f"{format_parameter(parameter, True)} needs images that are files in a directory. "
            f"Write a table with {format_parameter('output')}."
        )


class SidecarWriter:
    """Writes `a.txt` only where it would neither replace nor shadow another caption file."""

    def __init__(self) -> None:
        self._index_directory = lru_cache(maxsize=8)(_index_directory)

    def has_sidecar(self, image: Path) -> bool:
        check_sidecar_directory(image, "txt")
        sidecar = image.with_suffix(".txt")
        if os.path.lexists(sidecar):
            return True
        related = self._index_directory(image.parent).get(_get_prefix(image.name), [])
        before = find_sidecar_files(related)
        after = find_sidecar_files(sorted([*related, sidecar.name]))
        return image.name in before or not before.items() <= after.items()

    def write_sidecar(self, image: Path, captions: list[str]) -> bool:
        """Write a line for each caption. Return False if `image` has a sidecar file."""
        if self.has_sidecar(image):
            return False
        lines = (" ".join(caption.split()) + "\n" for caption in captions)
        atomic_write_text(image.with_suffix(".txt"), "".join(lines))
        return True


def _index_directory(directory: Path) -> dict[str, list[str]]:
    """Return the file names by prefix, for the prefixes that have a sidecar file."""
    index = defaultdict(list)
    for path in directory.glob("*"):
        if path.name.lower().endswith(SIDECAR_SUFFIXES):
            index[_get_prefix(path.name)].append(path.name)
    for path in directory.glob("*") if index else ():
        if is_image_name(path.name) and (prefix := _get_prefix(path.name)) in index:
            index[prefix].append(path.name)
    return {prefix: sorted(names) for prefix, names in index.items()}


def _get_prefix(name: str) -> str:
    """Strip image and sidecar suffixes, leaving the prefix that an image and its sidecar share."""
    name = casefold_path(name)
    while is_image_name(name) or os.path.splitext(name)[1] in SIDECAR_SUFFIXES:
        name = os.path.splitext(name)[0]
    return name
