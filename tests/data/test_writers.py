"""Writing rows in each output format."""

import openpyxl
import pytest

from cutline.data.tables import read_table
from cutline.data.writers import OUTPUT_SUFFIXES, write_rows


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_rows_round_trip(tmp_path, suffix):
    rows = [{"file_name": "é.jpg", "caption": 'A "big",\n狗\tdog'}]
    write_rows(tmp_path / f"out{suffix}", list(rows[0]), rows)
    assert [row for _, row in read_table(tmp_path / f"out{suffix}").rows] == rows


def test_formula_is_written_as_text(tmp_path):
    for name in ("out.csv", "out.xlsx"):
        write_rows(tmp_path / name, ["caption"], [{"caption": "=1+1"}])
    assert (tmp_path / "out.csv").read_text().split() == ["caption", "'=1+1"]
    cell = openpyxl.load_workbook(tmp_path / "out.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
