"""Table reading: encodings, separators, headers and malformed files."""

import openpyxl
import pytest

from cutline import CutlineError, Reading, read_dataset

CSV_TEXT = 'file_name,caption\na.jpg,"Crème brûlée, à la française"\nb.jpg,Un café très serré\n'
EXPECTED = {"a.jpg": ("Crème brûlée, à la française",), "b.jpg": ("Un café très serré",)}


def read_captions(path, **reading):
    return {sample.name: sample.captions for sample in read_dataset(path, Reading(**reading)).items}


@pytest.mark.parametrize(
    "content",
    [
        *(CSV_TEXT.encode(encoding) for encoding in ("utf-8", "utf-8-sig", "utf-16", "cp1252")),
        *(CSV_TEXT.replace("\n", newline).encode() for newline in ("\r\n", "\r", "\n\n", "\n,\n")),
        *(
            CSV_TEXT.replace("g,", f"g{separator}").replace("e,c", f"e{separator}c").encode()
            for separator in ";\t|"
        ),
        CSV_TEXT.replace("file_name,caption", " File Name ,CAPTION").encode(),
        ("Our images, 2026\n\n" + CSV_TEXT).encode(),
        CSV_TEXT.replace(" ", "\xa0").encode(),
        CSV_TEXT.partition("\n")[2].encode(),
    ],
)
def test_encoding_separator_and_header_are_detected(tmp_path, content):
    (tmp_path / "table.csv").write_bytes(content)
    assert read_captions(tmp_path / "table.csv") == EXPECTED


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "", "is empty"),
        ("t.csv", "file_name,caption\n", "holds no images"),
        ("t.csv", 'file_name,caption\na.jpg,ok\nb.jpg,"open\n', "row 3: a quotation mark"),
        ("t.csv", "file_name,caption\na.jpg,one, two\n", "row 2: 3 cells under 2"),
        ("t.csv", "image,photo,caption\na.jpg,b.jpg,x\n", "image, photo with picture_column"),
        ("t.csv", "image,text,description\na.jpg,x,y\n", "text, description with caption_column"),
        ("t.csv", f"image,caption\na.jpg,{'x' * 10_001}\n", "row 2: .* over 10,000 characters"),
        ("t.jsonl", '{"image": "a.jpg"}\n{"image"\n', "line 2: not valid JSON"),
        ("t.json", "[" * 100_000, "too deep"),
        ("t.json", '{"annotations": [{"caption": "x"}]}', "annotation 1: 'image_id' is missing"),
        ("t.xlsx", "not a workbook", "not a readable xlsx"),
        ("t.parquet", "not parquet", "not a readable Parquet"),
        ("t.tar", "not a shard", "not a readable WebDataset"),
    ],
    ids=range(13),
)
def test_error_names_the_invalid_table_and_the_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(CutlineError, match=message) as raised:
        read_dataset(tmp_path / name)
    assert name in str(raised.value)


def test_line_numbers_continue_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr("cutline.data.tables.text._CHUNK_LENGTH", 30)
    (path := tmp_path / "t.jsonl").write_bytes(b'{"image": "a.jpg"}\r\n\r\n' * 9)
    assert read_dataset(path).items[0].source_locations[-1].endswith("row 17")
    (path := tmp_path / "t.csv").write_bytes(b"image,text\n" + b'a.jpg,"one\r\ntwo"\r\n' * 9)
    assert read_captions(path) == {"a.jpg": ("one\ntwo",) * 9}


def test_ambiguous_worksheet_needs_the_sheet_option(tmp_path):
    workbook = openpyxl.Workbook()
    for title in ("Spring", "Autumn"):
        sheet = workbook.create_sheet(title)
        sheet.append(["Image", "Caption"])
        sheet.append(["a.jpg", title])
    workbook.save(tmp_path / "book.xlsx")
    with pytest.raises(CutlineError, match=r"Spring, Autumn.*with sheet"):
        read_captions(tmp_path / "book.xlsx")
    assert read_captions(tmp_path / "book.xlsx", sheet="autumn") == {"a.jpg": ("Autumn",)}
