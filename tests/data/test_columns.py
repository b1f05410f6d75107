"""Parsing and binning of numeric columns."""

import pytest

from cutline import CutlineError, read_dataset
from cutline.data.columns import bin_numeric_values, parse_numeric_column


def parse_cells(directory, *cells):
    rows = "".join(f"{index};A dog;{cell}\n" for index, cell in enumerate(cells))
    (path := directory / "rated.csv").write_text(f"id;caption;rating\n{rows}")
    dataset = read_dataset(path, find_pictures=False)
    return parse_numeric_column(dataset, "rating", dataset.items)


def test_decimal_point_and_comma_are_parsed(tmp_path):
    assert parse_cells(tmp_path, "12,5", "3.5", "1200") == [12.5, 3.5, 1200]
    assert parse_cells(tmp_path, "12.5", "1.200") == [12.5, 1.2]


def test_possible_thousands_separator_is_an_error(tmp_path):
    with pytest.raises(CutlineError, match=r"row 3: the point in '1\.200'"):
        parse_cells(tmp_path, "12,5", "1.200")


def test_only_many_distinct_numbers_are_binned():
    cells = list(map(str, range(50)))
    assert bin_numeric_values(cells[:40]) == cells[:40]
    bins = [f"{start} to {start + 9}" for start in range(0, 50, 10)]
    assert bin_numeric_values([*cells, ""]) == [*(bins[index // 10] for index in range(50)), ""]
