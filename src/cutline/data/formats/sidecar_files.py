"""Pairing of each image with its caption file: beside it, or in a parallel directory."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence

from cutline.data.directories import FileTree, is_derived_directory, is_image_name
from cutline.data.names import NameMatcher, casefold_path, get_basename, get_directory, get_stem
from cutline.data.split_rule import find_split_word
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter

SIDECAR_SUFFIXES = (".txt", ".caption")

_NUMBERS = re.compile(rb"(?:[-+.\deE]+[ \t,]+){3}[-+.\deE\s,]*|\s*")


def find_sidecar_files(
    files: Sequence[str], suffixes: tuple[str, ...] = SIDECAR_SUFFIXES
) -> dict[str, str]:
    """Map each image that has a sidecar file to it: `a.txt`, `a.jpg.txt` or `a.caption`.

    Raises CutlineError if only letter case could decide which image a sidecar file belongs to.
    """
    aliases = [(name.rpartition(".")[0], name) for name in files if name.lower().endswith(suffixes)]
    if not aliases:
        return {}
    queries = [(name, name.rpartition(".")[0]) for name in filter(is_image_name, files)]
    matcher = NameMatcher(aliases, queries)
    return {
        query[0]: sidecars[-1]
        for query in queries
        if (sidecars := matcher.find_targets(query, query[0]))
    }


def find_caption_files(tree: FileTree, files: Sequence[str]) -> dict[str, str]:
    """Extend `find_sidecar_files` to a directory of captions, such as `captions/a.txt`."""
    sidecars = find_sidecar_files(files)
    images: dict[str, list[str]] = defaultdict(list)
    texts: dict[str, list[str]] = defaultdict(list)
    for name in files:
        if is_image_name(name):
            images[get_directory(name)].append(name)
        elif name.lower().endswith(SIDECAR_SUFFIXES):
            texts[get_directory(name)].append(name)
    # Beside other images, a text file without its image is an orphan.
    texts = {directory: names for directory, names in texts.items() if directory not in images}
    captioned_directories = set(map(get_directory, sidecars))
    images = {
        directory: names
        for directory, names in images.items()
        if directory not in captioned_directories
    }
    for image_directory, text_directory in _pair_directories(tree, images, texts).items():
        names = [*map(get_basename, (*images[image_directory], *texts[text_directory]))]
        for image, text in find_sidecar_files(names).items():
            sidecars[_join(image_directory, image)] = _join(text_directory, text)
    images_by_text = defaultdict(list)
    for image, text in sidecars.items():
        images_by_text[text].append(image)
    for text, names in images_by_text.items():
        if len(names) > 1 and len(set(map(get_directory, names))) > 1:
            raise CutlineError(
                f"{tree.get_source_path(text)} could describe {format_truncated_list(names)}. "
                f"Select the captions and their images with {format_parameter('data_files')}."
            )
    return sidecars


def holds_only_numbers(tree: FileTree, names: Sequence[str]) -> bool:
    """Whether the first of these text files hold coordinates, as YOLO's labels do."""
    tree.fetch_files(names[:5])
    contents = []
    for name in names[:5]:
        with tree.get_path(name).open("rb") as file:
            contents.append(file.read(1000))
    return any(map(bytes.strip, contents)) and all(map(_NUMBERS.fullmatch, contents))


def _pair_directories(
    tree: FileTree, images: dict[str, list[str]], texts: dict[str, list[str]]
) -> dict[str, str]:
    """Map each image directory to the nearest text directory that holds its images' names."""
    directories_by_stem = defaultdict(set)
    for directory, names in images.items() if texts else ():
        for name in names:
            directories_by_stem[casefold_path(get_stem(name))].add(directory)
            directories_by_stem[casefold_path(get_basename(name))].add(directory)
    candidates: dict[str, dict[str, int]] = defaultdict(dict)
    for text_directory, names in texts.items():
        matches = [directories_by_stem.get(casefold_path(get_stem(name)), ()) for name in names]
        counts = Counter(directory for directories in matches for directory in directories)
        is_related = sum(map(bool, matches)) * 2 >= len(names) or any(
            count * 2 > len(images[directory]) for directory, count in counts.items()
        )
        if not is_related or holds_only_numbers(tree, names):
            continue
        distances = {
            directory: _measure_distance(directory, text_directory)
            for directory in counts
            if len({find_split_word(directory), find_split_word(text_directory)} - {None}) < 2
        }
        # A text file goes to the nearest of the directories that have an image of its name.
        for directories in set(map(frozenset, matches)):
            nearby = [directory for directory in directories if directory in distances]
            nearest = min(map(distances.__getitem__, nearby), default=0)
            for directory in nearby:
                if distances[directory] == nearest:
                    candidates[directory][text_directory] = nearest
    return {
        directory: _choose_text_directory(tree, distances)
        for directory, distances in candidates.items()
    }


def _choose_text_directory(tree: FileTree, distances: dict[str, int]) -> str:
    nearest = [name for name, distance in distances.items() if distance == min(distances.values())]
    nearest = [name for name in nearest if "caption" in name.lower()] or nearest
    if len(nearest) > 1:
        raise CutlineError(
            f"{tree.root} holds several directories of captions: {format_truncated_list(nearest)}. "
            f"Choose one with {format_parameter('data_files', [f'{nearest[0]}/**'])}."
        )
    return nearest[0]


def _measure_distance(image_directory: str, text_directory: str) -> int:
    """Count the words that differ between two paths. A directory of masks is never the nearest."""
    first, second = (
        Counter(re.findall(r"[^\W_]+", name)) for name in (image_directory, text_directory)
    )
    return (
        (first - second).total()
        + (second - first).total()
        + 100 * is_derived_directory(image_directory)
    )


def _join(directory: str, name: str) -> str:
    return f"{directory}/{name}" if directory else name
