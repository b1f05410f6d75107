"""A filled copy differs from its source only in the cells that Cutline wrote."""

import csv
import zipfile

import openpyxl
import pytest

from cutline import Reading, read_dataset
from cutline.data.formats.registry import read_annotation_file
from cutline.data.predictions import read_predictions
from cutline.data.writers import OUTPUT_SUFFIXES, write_rows
from cutline.inference.jobs.inputs import SampleStream
from cutline.inference.jobs.table_filling import TableFiller

WORKSHEET_PART = "xl/worksheets/sheet1.xml"
ADDED_COLUMNS = (
    "confidence",
    "needs_review",
    "review_reasons",
    "error_probability",
    "caption_source",
)
MACHINE_CELLS = (0.5, False, None, None, "machine")
# The same in a delimited file, and the cells of a row that has a caption.
HEADER, MACHINE, HUMAN = ",".join(ADDED_COLUMNS), "0.5,False,,,machine", ",,,,human"


def fill_table(source, suffix=None, caption="a dog", **options):
    output = source.with_name("filled" + (suffix or source.suffix))
    samples = read_dataset(source, reading := Reading(**options)).items
    filler = TableFiller.from_inputs(
        [source], SampleStream.from_samples(samples, []), output, reading
    )
    result = {"caption": caption, "confidence": 0.5, "truncated": False}
    rows = [result | {"path": sample.path} for sample in samples]
    filler.write_copy(output, rows)
    return output


def read_captions(source):
    """Unlike `read_dataset`, include the captions that are marked as machine-written."""
    return {
        record.image: record.captions for record in read_annotation_file(source, Reading()).records
    }


def read_parts(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def write_parts(path, parts):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in parts.items():
            archive.writestr(name, content)


def write_workbook(path, rows_xml, prefix=""):
    """openpyxl cannot write a formula's cached value, so the worksheet is given as XML."""
    openpyxl.Workbook().save(path)
    namespace = "http://schemas.openxmlformats.org/spreadsheetml/2006/main"
    xml = f'<worksheet xmlns="{namespace}"><sheetData>{rows_xml}</sheetData></worksheet>'
    if prefix:
        xml = xml.replace("<", f"<{prefix}:").replace(f"<{prefix}:/", f"</{prefix}:")
        xml = xml.replace("xmlns", f"xmlns:{prefix}")
    write_parts(path, read_parts(path) | {WORKSHEET_PART: xml})
    return path


def format_text_cells(*texts):
    return "".join(f'<c t="inlineStr"><is><t>{text}</t></is></c>' for text in texts)


@pytest.mark.parametrize(
    ("bom", "encoding", "separator", "newline"),
    [
        ("", "utf-8", ",", "\n"),
        ("\ufeff", "utf-8", ";", "\r\n"),
        ("\ufeff", "utf-16-be", "\t", "\r"),
        ("\ufeff", "utf-16-le", "|", "\r\n"),
        ("", "cp1252", ";", "\r\n"),
    ],
)
def test_delimited_copy_keeps_every_other_byte(tmp_path, bom, encoding, separator, newline):
    def encode_lines(*lines):
        return (bom + newline.join(lines).replace(",", separator)).encode(encoding)

    (source := tmp_path / "stock.csv").write_bytes(
        encode_lines(
            "Café de la crème",
            "",
            "file_name,phone,caption,note",
            '-a.jpg,+44 20,, "@shop, ""b""\nc"',
            ",,,",
            'b.jpg, =1+1 ,-5%,""',
            "file_name,phone,caption,note",
            "c.jpg",
        )
    )
    output = fill_table(source, caption='=é,"x"'.replace(",", separator))
    assert output.read_bytes() == encode_lines(
        "Café de la crème",
        "",
        f"file_name,phone,caption,note,{HEADER}",
        '-a.jpg,+44 20,"\'=é,""x""", "@shop, ""b""\nc",' + MACHINE,
        ",,,",
        'b.jpg, =1+1 ,-5%,"",' + HUMAN,
        f"file_name,phone,caption,note,{HEADER}",
        'c.jpg,,"\'=é,""x""",,' + MACHINE,
    )
    expected = (f'=é{separator}"x"',)
    assert read_captions(output) == {"-a.jpg": expected, "b.jpg": ("-5%",), "c.jpg": expected}


@pytest.mark.parametrize(
    ("name", "content", "caption", "expected"),
    [
        ("t.tsv", b"file_name\na.jpg\n", "é", f"file_name,caption,{HEADER}\na.jpg,é,{MACHINE}\n"),
        (
            "t.csv",
            b"a.jpg,\nb.jpg,x\n",
            "é",
            f"file_name,caption,{HEADER}\na.jpg,é,{MACHINE}\nb.jpg,x,{HUMAN}\n",
        ),
        (
            "t.csv",
            "file,note\na.jpg,crème brûlée\n".encode("cp1252"),
            "狗",
            f"\ufefffile,note,caption,{HEADER}\na.jpg,crème brûlée,狗,{MACHINE}\n",
        ),
        (
            "t.tsv",
            b'file\ttext\na.jpg\t"Big" dog\nb.jpg\t\n',
            '"=1\t+1"',
            f'file,text,{HEADER}\na.jpg,"Big" dog,{HUMAN}\nb.jpg,\'"=1 +1",{MACHINE}\n',
        ),
        (
            "t.tsv",
            b'file\tcaption\na.jpg\t\nb.jpg\t"Big" dog\n',
            '"A cat',
            f'file,caption,{HEADER}\na.jpg,A cat,{MACHINE}\nb.jpg,"Big" dog,{HUMAN}\n',
        ),
    ],
    ids=["one-column", "no-header", "unencodable-caption", "no-quoting", "unclosed-quote"],
)
def test_delimited_edge_cases(tmp_path, name, content, caption, expected):
    (source := tmp_path / name).write_bytes(content)
    expected = expected.replace(",", "\t") if name.endswith(".tsv") else expected
    assert fill_table(source, caption=caption).read_bytes() == expected.encode()


@pytest.mark.parametrize("prefix", ["", "x"])
def test_workbook_copy_keeps_formulas_and_cached_values(tmp_path, prefix):
    source = write_workbook(
        tmp_path / "stock.xlsx",
        f"<row>{format_text_cells('Title')}</row><row/>"
        f'<row r="4" spans="1:3">{format_text_cells("file_name", "caption", "price")}</row>'
        '<row><c t="str"><f>"a"&amp;".jpg"</f><v>a.jpg</v></c><c/><c><f>2*3</f><v>6</v></c></row>'
        f'<row>{format_text_cells("b.jpg")}<c r="C6"><v>7</v></c></row>',
        prefix,
    )
    caption = "=1<2 & 狗"
    output = fill_table(source, caption=caption)
    assert read_captions(output) == {"a.jpg": (caption,), "b.jpg": (caption,)}
    assert list(openpyxl.load_workbook(output, data_only=True).active.values)[3:] == [
        ("file_name", "caption", "price", *ADDED_COLUMNS),
        ("a.jpg", caption, 6, *MACHINE_CELLS),
        ("b.jpg", caption, 7, *MACHINE_CELLS),
    ]
    sheet = openpyxl.load_workbook(output).active
    assert [cell.data_type for cell in sheet[5][:4]] == ["f", "s", "f", "n"]
    assert read_parts(output) | {WORKSHEET_PART: b""} == read_parts(source) | {WORKSHEET_PART: b""}


def test_formula_with_an_empty_result_is_not_replaced(tmp_path):
    source = write_workbook(
        tmp_path / "stock.xlsx",
        f"<row>{format_text_cells('file_name', 'caption')}</row>"
        f'<row>{format_text_cells("a.jpg")}<c t="str"><f>T(1)</f><v/></c></row>',
    )
    assert list(openpyxl.load_workbook(fill_table(source)).active.values) == [
        ("file_name", "caption", "newcaption", *ADDED_COLUMNS),
        ("a.jpg", "=T(1)", "a dog", *MACHINE_CELLS),
    ]


def test_xlsx_copy_of_an_xlsm_file_declares_no_macros(tmp_path):
    rows = f"<row>{format_text_cells('file_name')}</row><row>{format_text_cells('a.jpg')}</row>"
    parts = read_parts(source := write_workbook(tmp_path / "stock.xlsm", rows))
    expected_types = parts["[Content_Types].xml"]
    macro_types = expected_types.replace(
        b"openxmlformats-officedocument.spreadsheetml.sheet.main",
        b"ms-excel.sheet.macroEnabled.main",
    ).replace(b"</Types>", b'<Override PartName="/xl/vbaProject.bin" ContentType="a"/></Types>')
    write_parts(source, parts | {"[Content_Types].xml": macro_types, "xl/vbaProject.bin": b""})
    output_parts = read_parts(fill_table(source, ".xlsx"))
    assert output_parts.keys() == parts.keys()
    assert output_parts["[Content_Types].xml"] == expected_types


def test_format_conversion_keeps_cells_and_creates_no_formula(tmp_path):
    (source := tmp_path / "stock.csv").write_text(
        "Title\n\nfile_name,a,b,c,d,e,f\n-a.jpg,+44 (0) 20,@shop, -5% ,007,=1+1,@SUM(A1)\n"
    )
    cells = ["-a.jpg", "+44 (0) 20", "@shop", " -5% ", "007"]
    workbook_path = fill_table(source, ".xlsx", "=2").rename(tmp_path / "stock.xlsx")
    sheet = openpyxl.load_workbook(workbook_path).active
    assert sheet["A1"].value == "Title"
    assert [cell.value for cell in sheet[4]] == [*cells, "=1+1", "@SUM(A1)", "=2", *MACHINE_CELLS]
    assert {cell.data_type for cell in sheet[4][:8]} == {"s"}

    rows = list(csv.reader(fill_table(workbook_path, ".csv").read_text().splitlines()))
    assert (rows[:2], rows[3][:9]) == (
        [["Title"], []],
        [*cells, "'=1+1", "'@SUM(A1)", "'=2", "0.5"],
    )
    last_line = fill_table(source, ".tsv", "=2").read_text().splitlines()[3]
    assert last_line.split("\t")[:9] == [*cells, "=1+1", "@SUM(A1)", "'=2", "0.5"]


@pytest.mark.parametrize("suffix", OUTPUT_SUFFIXES)
def test_formula_like_file_names_round_trip(tmp_path, suffix):
    names = ["-a.jpg", "=a.jpg", "+a.jpg", "@a/b.jpg", "'-a.jpg", "'a.jpg"]
    rows = [{"file_name": name, "caption": name, "confidence": 1} for name in names]
    write_rows(output := tmp_path / f"out{suffix}", list(rows[0]), rows)
    samples = read_dataset(output).items
    assert {sample.name: sample.captions for sample in samples} == {name: (name,) for name in names}
    assert [prediction.names[0] for prediction in read_predictions(output)] == names


def test_literal_apostrophes_in_a_users_table(tmp_path):
    (image := tmp_path / "'-a.jpg").touch()
    (source := tmp_path / "t.csv").write_text("file_name,caption\n'-a.jpg,'@home' on a mug\n")
    [sample] = read_dataset(source).items
    assert (sample.path, sample.captions) == (image, ("'@home' on a mug",))


def test_copy_keeps_a_named_encoding(tmp_path):
    (source := tmp_path / "t.csv").write_text("file,town\na.jpg,Łódź\n", "cp852")
    output = fill_table(source, caption="żuk", encoding="cp852")
    assert output.read_text("cp852") == f"file,town,caption,{HEADER}\na.jpg,Łódź,żuk,{MACHINE}\n"


@pytest.mark.parametrize(
    "header",
    [
        "Handle,Title,Body (HTML),Variant SKU,Image Src,Image Alt Text",
        "URL handle,Title,Description,SKU,Product image URL,Image alt text",
    ],
)
def test_shopify_export_gets_only_its_own_column_filled(tmp_path, header):
    template = (
        f"{header}\n"
        "mug,Mug,{body},M1,https://shop.example/1.jpg?v=1,Seen from above\n"
        "mug,,,M2,,\n"
        "mug,,,,https://shop.example/2.jpg?v=1,{alt}\n"
        "jug,Jug,<p>Tall &amp; thin</p>,J1,https://shop.example/3.jpg?v=1,{alt}\n"
    )
    (source := tmp_path / "products.csv").write_text(template.format(body="", alt=""))
    dataset = read_dataset(source)
    assert dataset.get_column("title") == ["Mug", "Mug", "Jug"]
    assert {problem.kind for problem in dataset.problems} == {"empty_caption"}
    assert fill_table(source, caption="a <b>").read_text() == template.format(body="", alt="a <b>")
    assert fill_table(source, caption="x" * 513).read_text() == source.read_text()

    body_column = header.split(",")[2]
    output = fill_table(source, caption="a <b>", caption_column=body_column)
    assert output.read_text() == template.format(body="a &lt;b&gt;", alt="")
    samples = read_dataset(output, Reading(caption_column=body_column)).items
    assert [sample.captions for sample in samples] == [("a <b>",), ("a <b>",), ("Tall & thin",)]


def test_woocommerce_export_gets_only_its_description_filled(tmp_path):
    template = (
        '\ufeffID,SKU,Name,"Short description",Description,"Regular price",Images\n'
        '1,M1,Mug,Nice,"<p>Red</p>\\n<style>p {{}}</style>Round",9,a.jpg\n'
        '2,J1,Jug,Fine,{},9,"b.jpg, c.jpg"\n'
    )
    (source := tmp_path / "products.csv").write_text(template.format(""), "utf-8")
    output = fill_table(source, caption="R&D\nC:\\new")
    assert output.read_text("utf-8") == template.format("R&amp;D\\nC:\\\\new")
    assert read_captions(output) == {
        "a.jpg": ("Red\nRound",),
        "b.jpg": ("R&D\nC:\\new",),
        "c.jpg": ("R&D\nC:\\new",),
    }
