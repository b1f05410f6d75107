"""Writing each caption to an XMP sidecar, which photo software shows as the description."""

from collections import defaultdict
from functools import lru_cache
from pathlib import Path

from cutline.data.directories import is_image_name
from cutline.data.metadata.fields import DESCRIPTION, list_sidecar_names, read_metadata
from cutline.data.metadata.xmp import create_sidecar
from cutline.data.names import casefold_path, get_stem
from cutline.data.sidecars import check_sidecar_directory
from cutline.utils.atomic_io import atomic_write_file


class XmpWriter:
    """Writes `a.xmp` only for an image that has neither a description nor a sidecar."""

    def __init__(self) -> None:
        self._index_directory = lru_cache(maxsize=8)(_index_directory)

    def has_sidecar(self, image: Path) -> bool:
        """Whether `image` has a sidecar, or an embedded description that one would hide."""
        check_sidecar_directory(image, "xmp")
        names = list_sidecar_names(image.name)
        sidecar_names, _ = self._index_directory(image.parent)
        if any(casefold_path(name) in sidecar_names for name in names):
            return True
        if any(image.with_name(name).exists() for name in names):  # such as one from this run
            return True
        metadata = read_metadata(image)
        return DESCRIPTION in metadata.fields or bool(metadata.errors)

    def write_sidecar(self, image: Path, captions: list[str]) -> bool:
        """Write the first of `captions`. Return False, and write nothing, if `has_sidecar`."""
        if self.has_sidecar(image):
            return False
        _, image_counts = self._index_directory(image.parent)
        own_name, shared_name = list_sidecar_names(image.name)
        has_namesake = image_counts[casefold_path(get_stem(image.name))] > 1
        with atomic_write_file(image.with_name(own_name if has_namesake else shared_name)) as path:
            path.write_bytes(create_sidecar(captions[0], read_metadata(image).embedded_xmp))
        return True


def _index_directory(directory: Path) -> tuple[set[str], dict[str, int]]:
    """Return the case-folded names of the sidecars, and the number of images with each stem."""
    sidecar_names, image_counts = set(), defaultdict[str, int](int)
    for name in (casefold_path(path.name) for path in directory.glob("*")):
        if name.endswith(".xmp"):
            sidecar_names.add(name)
        elif is_image_name(name):
            image_counts[get_stem(name)] += 1
    return sidecar_names, image_counts
