import json
import shutil

import openpyxl
import pytest
from support import read_jsonl

import cutline
from cutline import CutlineError, PictureError, Reading
from cutline.data.images import hash_image_file
from cutline.data.tables import read_table


@pytest.fixture(scope="module")
def loaded_model(model):
    return cutline.load(model, device="cpu")


@pytest.fixture(scope="module")
def image_paths(deck):
    return sorted(deck.glob("*.jpg"))[:40]


@pytest.mark.parametrize("options", [{}, {"beams": 1}, {"temperature": 1.0}])
def test_caption_is_independent_of_its_batch(loaded_model, image_paths, options):
    batched = loaded_model.caption(image_paths, **options)
    unbatched = [loaded_model.caption(path, **options) for path in image_paths]
    assert batched == unbatched == loaded_model.caption(image_paths[::-1], **options)[::-1]
    assert [caption.confidence for caption in batched] == pytest.approx(
        [caption.confidence for caption in unbatched]
    )
    assert len(set(batched)) > 10


def test_float_and_int8_mostly_agree(loaded_model, model, image_paths):
    float_captions = cutline.load(model, precision="float").caption(image_paths)
    assert sum(map(str.__eq__, float_captions, loaded_model.caption(image_paths))) >= 32


def test_unreadable_image_is_skipped_and_nothing_is_cached(
    loaded_model, image_paths, tmp_path, empty_cache
):
    (directory := tmp_path / "photos").mkdir()
    shutil.copy(image_paths[0], directory / "é 1.jpg")
    (directory / "bad.jpg").write_bytes(b"no")
    result = cutline.caption(directory, loaded_model, output=tmp_path / "out.jsonl")
    [row] = read_jsonl(tmp_path / "out.jsonl")
    assert (row["file_name"], row["caption"]) == (
        "é 1.jpg",
        loaded_model.caption(image_paths[0].read_bytes()),
    )
    assert 0 < row["confidence"] <= 1
    assert [sample.file_name for sample in result.skipped] == ["bad.jpg"]
    assert cutline.cache().bytes == 0
    with pytest.raises(PictureError, match=r"bad\.jpg"):
        loaded_model.caption(directory / "bad.jpg")


def test_split_recorded_by_the_model_can_be_selected(loaded_model, model, deck):
    hashes = {row["hash"] for row in read_jsonl(model / "split.jsonl") if row["split"] == "test"}
    expected = [path.name for path in sorted(deck.glob("*.jpg")) if hash_image_file(path) in hashes]
    assert [
        row.file_name for row in cutline.caption(deck, loaded_model, split="test").captions
    ] == expected


def test_invalid_or_corrupt_model_is_reported(model, image_paths, tmp_path):
    with pytest.raises(CutlineError, match="not a Cutline model"):
        cutline.load(tmp_path)
    for name in ("cutline.json", "encoder.onnx", "step.onnx", "tokenizer.json"):
        model_copy = shutil.copytree(model, tmp_path / name)
        (model_copy / name).write_bytes((model / name).read_bytes()[:50])
        with pytest.raises(CutlineError, match=f"{name} is damaged"):
            cutline.load(model_copy, device="cpu").caption(image_paths[0])
    (model_copy / "cutline.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(CutlineError, match="Upgrade Cutline"):
        cutline.load(model_copy)


def test_workbook_trains_on_captioned_rows_and_is_copied_with_blanks_filled(deck, recipe, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    workbook = openpyxl.Workbook()
    workbook.active.append(["Read me first"])
    sheet = workbook.create_sheet("Stock")
    for row in (["Autumn range"], [], ["SKU", "Price", "Description"]):
        sheet.append(row)
    for number, sample in enumerate(cutline.read_dataset(deck).items[:41], 1):
        sheet.append([number, f"=2*{number}", sample.captions[0] if number <= 30 else None])
        sheet.cell(sheet.max_row, 1).number_format = "0000"
        for view in (1, 2) if number < 41 else ():
            cutline.load_picture(sample.path).rotate(90 * view).save(
                photos / f"{number:04}_{view}.jpg"
            )
    shutil.copy(sample.path, photos / "9999_1.jpg")
    workbook.save(workbook_path := tmp_path / "stock.xlsx")
    original_bytes, reading = workbook_path.read_bytes(), Reading(images=photos)

    training = cutline.train(
        workbook_path, tmp_path / "m", recipe=recipe, settings={"epochs": 5}, reading=reading
    )
    splits = {row["hash"]: row["split"] for row in read_jsonl(training.model / "split.jsonl")}
    product_splits = {
        (path.name[:4], splits[hash_image_file(path)])
        for path in photos.iterdir()
        if hash_image_file(path) in splits
    }
    assert (len(product_splits), sum(training.pictures.values())) == (30, 60)
    result = cutline.caption(
        workbook_path, training.model, output=tmp_path / "filled.xlsx", reading=reading
    )
    assert {(sample.kind, sample.file_name) for sample in result.skipped} == {
        ("unmatched_row", "0041"),
        ("unmatched_picture", "9999_1.jpg"),
    }
    filled = openpyxl.load_workbook(tmp_path / "filled.xlsx")
    rows = list(filled["Stock"].values)[2:]
    assert [row[:3] for row in rows[:31]] == list(sheet.values)[2:33]
    assert [row[-1] for row in rows] == ["caption_source", *["human"] * 30, *["machine"] * 10, None]
    for number, row in enumerate(rows[31:41], 31):
        candidates = [
            (candidate.caption, candidate.confidence)
            for candidate in result.captions
            if f"{number:04}_" in candidate.file_name
        ]
        assert len(candidates) == 2
        assert row[2:4] in candidates
    assert (filled.sheetnames, workbook_path.read_bytes()) == (workbook.sheetnames, original_bytes)


def test_every_readable_real_image_is_captioned(loaded_model, real_data_directory):
    result = cutline.caption(real_data_directory / "ordinary-pictures", loaded_model)
    expected = read_table(real_data_directory / "ordinary-pictures" / "expected.csv").rows
    assert {row.file_name for row in result.captions} >= {row["file"] for _, row in expected}
    assert {sample.file_name.partition("/")[0] for sample in result.skipped} == {"broken"}
