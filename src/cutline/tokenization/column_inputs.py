"""A row's values as decoder input: hashes for a compact model, and prompt tokens for an adapter."""

import zlib
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from cutline.tokenization.placeholders import split_list_cell
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.tokenization.words import split_words

COLUMN_BUCKET_COUNT, HASHES_PER_CELL = 8192, 4

_MAX_COUNTED_ITEMS, _MAX_PROMPT_CELL_LENGTH, _MAX_PROMPT_TOKENS = 4, 60, 256


def hash_rows(columns: Sequence[str], rows: Sequence[Mapping[str, str]]) -> NDArray[np.int64]:
    """Return [rows, columns, HASHES_PER_CELL]. Stored models depend on these hashes.

    They are of a cell's number of items (0 if it is empty), its text, and its first and last word.
    """

    def hash_cell(index: int, cell: str) -> list[int]:
        words, items = split_words(cell) or [""], split_list_cell(cell)
        parts = min(len(items), _MAX_COUNTED_ITEMS), " ".join(words), words[0], words[-1]
        return [
            zlib.crc32(f"{index} {position} {part}".encode(errors="replace")) % COLUMN_BUCKET_COUNT
            for position, part in enumerate(parts)
        ]

    return np.array(
        [
            [hash_cell(index, row.get(name, "")) for index, name in enumerate(columns)]
            for row in rows
        ],
        np.int64,
    )


def count_row_tokens(
    columns: Sequence[str], rows: Sequence[Mapping[str, str]], tokenizer: CaptionTokenizer
) -> int:
    """Return a token count that nearly all `rows` fit in."""
    lengths = list(map(len, _encode_rows(columns, rows, tokenizer)))
    return min(int(np.quantile(lengths, 0.95, method="higher")), _MAX_PROMPT_TOKENS)


def tokenize_rows(
    columns: Sequence[str],
    rows: Sequence[Mapping[str, str]],
    tokenizer: CaptionTokenizer,
    token_count: int,
) -> NDArray[np.int64]:
    """Return [rows, token_count]. Truncation does not affect copying, which uses placeholders."""
    [padding] = tokenizer.encode_fragments(["\n"])
    encodings = _encode_rows(columns, rows, tokenizer)
    return np.array([(ids + padding * token_count)[:token_count] for ids in encodings], np.int64)


def _encode_rows(
    columns: Sequence[str], rows: Sequence[Mapping[str, str]], tokenizer: CaptionTokenizer
) -> list[list[int]]:
    """Return the tokens of a `name: value` line for each of a row's cells that is not empty."""
    texts = (
        "".join(
            f"{name}: {value}\n"
            for name in columns
            if (value := " ".join(row.get(name, "").split())[:_MAX_PROMPT_CELL_LENGTH])
        )
        for row in rows
    )
    return tokenizer.encode_fragments([text.encode(errors="replace").decode() for text in texts])
