from dataclasses import replace

import numpy as np
import onnx
import pytest
from PIL import ExifTags, Image, ImageDraw, ImageFont

from cutline.data.images import hash_image_file
from cutline.ocr.engine import OcrEngine
from cutline.ocr.line_filter import OcrLineFilter
from cutline.ocr.reader import OcrReader
from cutline.ocr.reading_order import sort_reading_order
from cutline.ocr.recognizers import find_packaged_file
from cutline.ocr.result import OcrResult
from cutline.ocr.tokens import OcrTokens

LINES = ["Wild Thyme Honey", "Net 340 g", "Packed in Visby, Sweden"]


@pytest.fixture(scope="module")
def reader():
    return OcrReader.from_package(480)


@pytest.fixture(scope="module")
def label_image():
    image = Image.new("RGB", (480, 360), "#f0e2b6")
    for row, (line, size) in enumerate(zip(LINES, (40, 28, 20), strict=True)):
        ImageDraw.Draw(image).text((40, 60 + 90 * row), line, "black", ImageFont.load_default(size))
    return image


@pytest.fixture(scope="module")
def label_result(reader, label_image):
    return reader.read_image(label_image)


def test_text_and_boxes_match_rapidocr(label_image, label_result):
    from rapidocr import RapidOCR

    expected = RapidOCR()(np.asarray(label_image)[..., ::-1])
    order = sort_reading_order(label_result.boxes)
    assert [label_result.lines[index].text.strip() for index in order] == list(expected.txts)
    assert expected.txts[:2] == tuple(LINES[:2])
    assert abs(label_result.boxes[order, :2] - expected.boxes.mean(1)).max() < 6


def test_detector_has_no_subnormal_weight_and_finds_the_same_boxes(reader, label_image):
    for tensor in onnx.load(reader.graphs[0]).graph.initializer:
        magnitudes = np.abs(onnx.numpy_helper.to_array(tensor))
        assert (magnitudes[magnitudes > 0] >= np.finfo(np.float32).smallest_normal).all()
    original = find_packaged_file("models", reader.graphs[0].name)
    boxes, expected = (
        OcrEngine(detector, reader.graphs[1]).detect_lines(np.asarray(label_image), 480, 1)
        for detector in (reader.graphs[0], original)
    )
    np.testing.assert_array_equal(boxes, expected)


def test_rotated_and_rescaled_images_give_the_same_words(
    reader, label_image, label_result, tmp_path
):
    def read_words(source):
        return OcrTokens.from_result(reader.read_image(source)).words

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    label_image.resize((2400, 1800)).rotate(90, expand=True).save(tmp_path / "a.jpg", exif=exif)
    expected = OcrTokens.from_result(label_result).words
    assert read_words(tmp_path / "a.jpg") == expected
    assert read_words(label_image.rotate(7, Image.Resampling.BICUBIC, fillcolor="grey")) == expected
    assert {"Wild", "Thyme", "Honey"} <= set(read_words(label_image.rotate(-90, expand=True)))


@pytest.mark.parametrize("size", [(1, 1), (3000, 2), (64, 64)])
def test_an_image_without_text_has_no_words(reader, size):
    result = OcrResult.from_bytes(reader.read_image(Image.new("RGB", size, "red")).to_bytes())
    assert OcrTokens.from_result(result).words == []


def test_each_line_is_recognized_once_across_line_filters(
    reader, label_image, label_result, tmp_path, empty_cache, monkeypatch
):
    label_image.save(path := tmp_path / "a.png")
    key, calls, recognize_line = hash_image_file(path), [], OcrEngine.recognize_line
    monkeypatch.setattr(
        OcrEngine, "recognize_line", lambda *args: calls.append(args) or recognize_line(*args)
    )
    filtered = replace(reader, line_filter=OcrLineFilter.fit([label_result] * 30, [{0}] * 30))
    steps = (filtered, 2, 2), (reader, 1, 3), (filtered, 0, 2), (reader, 0, 3)
    for current_reader, call_count, line_count in steps:
        calls.clear()
        result = current_reader.read_cached({key: path})(key)
        assert (len(calls), len(result.lines)) == (call_count, line_count)
    assert np.array_equal(
        OcrTokens.from_result(result).layout_features,
        OcrTokens.from_result(label_result).layout_features,
    )


def test_a_row_from_another_process_is_completed(
    reader, label_image, label_result, tmp_path, empty_cache, monkeypatch
):
    label_image.save(path := tmp_path / "a.png")
    key = hash_image_file(path)
    row = replace(label_result, lines={0: label_result.lines[0]}).to_bytes()
    monkeypatch.setattr("cutline.ocr.reader.get_or_compute_image_rows", lambda *_: {key: row})
    assert len(reader.read_cached({key: path})(key).lines) == len(LINES)
