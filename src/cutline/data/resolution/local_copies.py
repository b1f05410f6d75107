"""Finding the images that a table gives by URL, but that were already downloaded."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from urllib.parse import unquote

from cutline.data.directories import is_image_name
from cutline.data.downloads import is_url
from cutline.data.formats.record import Annotations
from cutline.data.names import get_basename, get_stem, normalize_name, normalize_path

_URL_PATH_END = re.compile(r"[?#]")


def find_local_copies(
    table: Annotations, image_names: Iterable[str], is_image_directory: bool
) -> dict[str, str]:
    """Map URLs to local images, by a column such as `key` or else by the URL's file name.

    A few matches may be a coincidence, so half of the URLs must match, unless the user named the
    directory as the images' (`is_image_directory`).
    """
    images = defaultdict(list)
    for name in image_names:
        images[get_basename(normalize_path(name))].append(name)
        images[get_stem(normalize_path(name))].append(name)
    best: dict[str, str] = {}
    for column, references in _iterate_references(table) if images else ():
        counts = Counter(references.values())
        copies = {
            url: candidates[0]
            for url, reference in references.items()
            if counts[reference] == 1 and len(candidates := _find_images(reference, images)) == 1
        }
        min_count = 1 if is_image_directory else len(references) / 2
        if normalize_name(column) in ("id", "number") and all(
            map(str.isdigit, references.values())
        ):
            min_count = len(references)  # files numbered from 0 would match ids that start at 1
        if len(copies) >= min_count and len(copies) > len(best):
            best = copies
    return best


def _iterate_references(table: Annotations) -> Iterator[tuple[str, Mapping[str, str]]]:
    """Yield each column that may name the local copies, with its value for each URL."""
    records = [record for record in table.records if is_url(str(record.image))]
    for column in table.local_columns:
        yield column, {str(record.image): record.columns.get(column, "") for record in records}
    paths = {str(record.image): _URL_PATH_END.split(str(record.image))[0] for record in records}
    yield (
        "",
        {
            url: name if is_image_name(name := unquote(get_basename(path))) else ""
            for url, path in paths.items()
        },
    )


def _find_images(reference: str, images: Mapping[str, list[str]]) -> list[str]:
    path = normalize_path(reference)
    candidates = images.get(get_basename(path), [])
    if len(candidates) > 1:
        return [name for name in candidates if f"/{normalize_path(name)}".endswith(f"/{path}")]
    return candidates
