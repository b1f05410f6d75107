"""Finding the images that a table names in the archives beside it."""

from collections.abc import Sequence

from cutline.data.directories import SHALLOW_DEPTH, FileTree, is_image_name
from cutline.data.names import casefold_path, get_basename, get_stem
from cutline.data.sources.archives import (
    is_archive_name,
    is_zip_name,
    list_archive_names,
    mount_archive,
)
from cutline.errors import CutlineError


def mount_image_archives(tree: FileTree, references: Sequence[str]) -> None:
    """Mount the archives that hold images which `references` name and the directory lacks."""
    archives = [
        name
        for name in tree.names
        if is_archive_name(name)
        and name.count("/") <= SHALLOW_DEPTH
        and name not in tree.mounted_archives
    ]
    if not archives:
        return
    missing = set(map(_get_lookup_key, references)) - set(map(_get_lookup_key, tree.image_names))
    # Listing a tar file means reading all of it, which a few missing images do not justify.
    is_mostly_missing = len(missing) * 2 > len(set(map(_get_lookup_key, references)))
    for archive in archives if missing else ():
        if not is_zip_name(archive) and not is_mostly_missing:
            continue
        try:
            members = filter(is_image_name, list_archive_names(tree, archive))
        except CutlineError:
            if is_mostly_missing and not tree.image_names:
                raise
            continue
        if not missing.isdisjoint(map(_get_lookup_key, members)):
            mount_archive(tree, archive)


def _get_lookup_key(name: str) -> str:
    basename = get_basename(casefold_path(name))
    return get_stem(basename) if is_image_name(basename) else basename
