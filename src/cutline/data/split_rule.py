"""The one rule by which a dataset's own splits are read. `splits.py` assigns those it lacks.

An image's split is the first of: its row's split column; the split that a dataset card gives its
file; the split in its annotation file's path; a split list that names it; its directory's.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

from cutline.data.dataset import SPLITS, TRAIN, normalize_split_name
from cutline.data.names import get_basename, get_directory, get_stem, normalize_path

_WORD = re.compile(r"[a-z]+")
_GENERIC_WORDS = r"images?|imgs?|photos?|pictures?|data|sets?|splits?|files|list|ids"
_GENERIC_SUFFIX = re.compile(f"({_GENERIC_WORDS})$")
_CONTAINER_WORD = re.compile(f"{_GENERIC_WORDS}|batch|part|extra|unlabell?ed|raw|reg|samples")
_SHARD_NAME = re.compile(r"(\w+)-\d{5}-of-\d{5}")


@dataclass(frozen=True)
class DirectoryRole:
    """What the names in a directory's path say about the images in it."""

    split: str | None = None
    label: str | None = None


@lru_cache(maxsize=4096)
def find_split_word(name: str) -> str | None:
    """Return the split that a path names in a word, as `val2017` does. The innermost wins."""
    splits = (split for part in reversed(name.split("/")) for split in _list_splits(part))
    return next(splits, None)


def classify_directories(directories: Iterable[str]) -> dict[str, DirectoryRole]:
    """Decide which names in `directories` are splits, by comparing those at the same depth.

    `train` is a split beside `test`, and a class beside `bus`.
    """
    paths = {directory: directory.split("/") if directory else [] for directory in directories}
    names_by_depth, leaves_by_depth = defaultdict(set), defaultdict(set)
    for parts in paths.values():
        for depth, name in enumerate(parts):
            names_by_depth[depth].add(name)
        leaves_by_depth[len(parts) - 1].update(parts[-1:])
    splits_by_depth = {
        depth: _find_split_directories(names, leaves_by_depth[depth])
        for depth, names in names_by_depth.items()
    }
    roles = {}
    for directory, parts in paths.items():
        splits = [splits_by_depth[depth].get(name) for depth, name in enumerate(parts)]
        labels = [name for name, split in zip(parts, splits, strict=True) if not split]
        roles[directory] = DirectoryRole(
            next(filter(None, reversed(splits)), None), labels[-1] if labels else None
        )
    return roles


def find_file_splits(names: Collection[str]) -> dict[str, str | None]:
    """Return the split that each annotation file's name, or else its directory, declares."""
    roles = classify_directories(map(get_directory, names))
    words = {name: _list_splits(get_basename(name)) for name in names}
    # In training_set_train.csv and training_set_test.csv, the first word distinguishes nothing.
    while len(names) > 1 and len({tuple(splits[:1]) for splits in words.values()}) == 1:
        if any(len(splits) < 2 for splits in words.values()):
            break
        words = {name: splits[1:] for name, splits in words.items()}
    is_name_shared = len(names) > 1 and len({tuple(splits[:1]) for splits in words.values()}) == 1
    splits = {}
    for name in names:
        candidates = [*words[name][:1], roles[get_directory(name)].split]
        splits[name] = next(filter(None, candidates[:: -1 if is_name_shared else 1]), None)
    if any(splits.values()):  # as in `datasets`, a shard's prefix may be any split name
        for name in names:
            if not splits[name] and (shard := _SHARD_NAME.match(get_basename(name))):
                splits[name] = normalize_split_name(shard[1])
    return splits


@dataclass
class SplitLists:
    """The splits that lists of image names declare, such as `train.txt` and `test.txt`."""

    _splits: dict[str, str | None] = field(default_factory=dict)
    _splits_by_basename: dict[str, str | None] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._splits)

    def add_names(self, names: Iterable[str], split: str) -> None:
        for name in map(normalize_path, names):
            _add_split(self._splits, name, split)
            if "/" in name:
                _add_split(self._splits_by_basename, get_basename(name), split)

    def remove_namesakes(self, image_names: Iterable[str]) -> None:
        """A bare name is not listed for `train/0.jpg` if it may also be for `test/0.jpg`."""
        splits_by_name = defaultdict(set)
        for name in map(normalize_path, image_names):
            if split := find_split_word(get_directory(name)):
                splits_by_name[get_basename(name)].add(split)
                splits_by_name[get_stem(name)].add(split)
        for name in (name for name, splits in splits_by_name.items() if len(splits) > 1):
            self._splits.pop(name, None)
            self._splits_by_basename.pop(name, None)

    def find_split(self, name: str) -> str | None:
        name = normalize_path(name)
        for key in (name, name.rpartition(".")[0], get_basename(name), get_stem(name)):
            if key in self._splits:
                return self._splits[key]
        return self._splits_by_basename.get(get_basename(name))


def find_image_splits(directories: Iterable[str]) -> Mapping[str, str | None]:
    """Return the splits of the directories that a table's images are in, if they have several.

    A table may have one directory of images called `train`, from which no split was made yet.
    """
    splits = {name: role.split for name, role in classify_directories(directories).items()}
    return splits if len(set(splits.values()) - {None}) > 1 else {}


def _add_split(splits: dict[str, str | None], name: str, split: str) -> None:
    """A name in both a training list and a held-out list cannot tell two images apart."""
    previous = splits.setdefault(name, split)
    if previous != split:
        splits[name] = None if TRAIN in (previous, split) or previous is None else previous


def _list_words(name: str) -> list[str]:
    return _WORD.findall(name.lower())


def _parse_split(word: str) -> str | None:
    split = normalize_split_name(_GENERIC_SUFFIX.sub("", word))
    return split if split in SPLITS else None


def _list_splits(name: str) -> list[str]:
    return list(filter(None, map(_parse_split, _list_words(name))))


def _list_specific_words(name: str) -> Sequence[str]:
    words = _list_words(name)
    return tuple(
        word for word in words if not (_parse_split(word) or _CONTAINER_WORD.fullmatch(word))
    )


def _find_split_directories(names: set[str], leaves: set[str]) -> dict[str, str]:
    """Return the splits among the `names` at one depth. `leaves` are those that hold files."""
    splits = {name: split for name in names if (split := find_split_word(name))}
    if not splits:
        return {}
    others = [name for name in names - splits.keys() if _list_specific_words(name)]
    splits_by_words = defaultdict(set)
    for name, split in splits.items():
        splits_by_words[_list_specific_words(name)].add(split)
    is_partition = not others and len(set(splits.values())) > 1
    return {
        name: split
        for name, split in splits.items()
        if is_partition
        or len(splits_by_words[_list_specific_words(name)]) > 1
        or (normalize_split_name(name) in SPLITS and not (others and name in leaves))
    }
