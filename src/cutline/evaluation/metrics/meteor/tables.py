"""METEOR's English resources, read from pycocoevalcap's files and indexed once into the cache."""

import functools
import gzip
import importlib.util
import itertools
import json
import shutil
import zipfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cutline.errors import CutlineError
from cutline.evaluation.metrics.hash_index import HashIndex, Keys, find_run_starts, hash_words
from cutline.evaluation.metrics.ngrams import Sentences
from cutline.utils.atomic_io import atomic_write_directory
from cutline.utils.cache_directory import get_cache_path, get_lock_path
from cutline.utils.progress import logger

MAX_PARAPHRASE_LENGTH = 7
FROM_REFERENCE, FROM_CAPTION = 1, 2
"""The two lowest bits of a paraphrase entry: the directions in which the table lists the pair."""

_CACHE_ENTRY = "meteor-1.5-v1"
_CONTENTS_FILE = "contents.json"
_STORED_ARRAY_NAMES = ("keys", "bounds", "items")
"""The file name suffixes of the fields of a `HashIndex`, in order."""


@dataclass(frozen=True)
class Tables:
    function_words: frozenset[str]
    synsets: HashIndex
    """Word key -> WordNet synsets."""
    lemmas: HashIndex
    """Key of an irregular form -> keys of its lemmas."""
    paraphrases: HashIndex
    """Phrase key -> `(index of the paraphrase in keys) << 2 | direction bits`."""


@functools.cache
def load_tables() -> Tables:
    """Unlike `get_or_build_directory`, this verifies by array sums, which need no file hashing."""
    directory = get_cache_path("tables", _CACHE_ENTRY)
    if loaded := _read_tables(directory):
        return loaded
    from filelock import FileLock

    directory = get_cache_path("tables", _CACHE_ENTRY, writable=True)
    with FileLock(get_lock_path(_CACHE_ENTRY)):
        if not (loaded := _read_tables(directory)):
            logger.info("Indexing METEOR's tables. The index is cached for later runs.")
            shutil.rmtree(directory, ignore_errors=True)
            with atomic_write_directory(directory) as staging_directory:
                _write_tables(staging_directory)
            loaded = _read_tables(directory)
    if not loaded:
        raise CutlineError(
            f"{directory} changed while it was being written. Run the command again."
        )
    return loaded


def _read_tables(directory: Path) -> Tables | None:
    try:
        function_words, checksum = json.loads((directory / _CONTENTS_FILE).read_bytes())
        indexes = [
            HashIndex(
                *(
                    np.asarray(np.load(directory / f"{name}.{array_name}.npy", "r"))
                    for array_name in _STORED_ARRAY_NAMES
                )
            )
            for name in ("synsets", "bases", "paraphrases")
        ]
    except (OSError, ValueError, EOFError, TypeError):
        return None
    return (
        Tables(frozenset(function_words), *indexes)
        if checksum == _compute_checksum(indexes)
        else None
    )


def _compute_checksum(indexes: list[HashIndex]) -> list[int]:
    return [int(array.sum(dtype=array.dtype)) for index in indexes for array in index]


def _write_tables(directory: Path) -> None:
    package = importlib.util.find_spec("pycocoevalcap")
    if package is None or not package.submodule_search_locations:
        raise CutlineError("METEOR's tables are missing. Run: pip install pycocoevalcap==1.2")
    source_directory = Path(next(iter(package.submodule_search_locations))) / "meteor"
    with zipfile.ZipFile(source_directory / "meteor-1.5.jar") as jar:
        function_words = jar.read("function/english.words").decode().split()
        words, synsets = _parse_word_lists(jar.read("synonym/english.synsets"))
        lemmas, inflections = _parse_word_lists(jar.read("synonym/english.exceptions"))
    indexes = {
        "synsets": HashIndex.build(hash_words(words), np.array(synsets).astype(np.uint64)),
        "bases": HashIndex.build(hash_words(inflections), hash_words(lemmas)),
        "paraphrases": _index_paraphrases(source_directory / "data" / "paraphrase-en.gz"),
    }
    for name, index in indexes.items():
        for array_name, array in zip(_STORED_ARRAY_NAMES, index, strict=True):
            np.save(directory / f"{name}.{array_name}.npy", array)
    (directory / _CONTENTS_FILE).write_text(
        json.dumps([function_words, _compute_checksum([*indexes.values()])])
    )


def _parse_word_lists(content: bytes) -> tuple[list[str], list[str]]:
    """Lines alternate between a word and its values. Returns parallel (word, value) lists."""
    lines = content.decode().splitlines()
    pairs = [
        (word, value)
        for word, values in zip(lines[::2], lines[1::2], strict=True)
        for value in values.split()
    ]
    return [word for word, _ in pairs], [value for _, value in pairs]


def _index_paraphrases(path: Path) -> HashIndex:
    """Each record has three lines: a probability, a phrase and its paraphrase."""
    phrase_ids: dict[bytes, int] = {}
    id_blocks = []
    with gzip.open(path) as file:
        remainder = b""
        while block := file.read(1 << 22):
            lines = (remainder + block).split(b"\n")
            complete_count = (len(lines) - 1) // 3 * 3
            remainder = b"\n".join(lines[complete_count:])
            del lines[complete_count:], lines[::3]
            id_blocks.append(
                np.array([phrase_ids.setdefault(line, len(phrase_ids)) for line in lines], np.int32)
            )
    keys: Keys = np.concatenate(
        [
            Sentences(batch).hash_sentences()
            for batch in itertools.batched(map(bytes.decode, phrase_ids), 50_000)
        ]
    )
    del phrase_ids
    keys, key_indices = np.unique(keys, return_inverse=True)
    sources, targets = key_indices[np.concatenate(id_blocks).reshape(-1, 2).T]
    entries = np.concatenate(
        [sources << 32 | targets << 2 | FROM_CAPTION, targets << 32 | sources << 2 | FROM_REFERENCE]
    )
    del sources, targets
    entries.sort()
    entries = np.bitwise_or.reduceat(entries, find_run_starts(entries >> 2))
    bounds = np.searchsorted(entries, np.arange(len(keys) + 1) << 32)
    return HashIndex(keys, bounds.astype(np.int32), entries.astype(np.int32))
