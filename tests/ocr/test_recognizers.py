"""Choosing a recognition model, with graphs that always output the same classes."""

import hashlib

import numpy as np
import onnx
import pytest
from mock_hub import start_mock_hub
from onnx import TensorProto, helper, numpy_helper

from cutline import CutlineError
from cutline.ocr import recognizers
from cutline.ocr.engine import OcrEngine
from cutline.ocr.reader import OcrReader


def save_recognizer(path, alphabet=None, height=48):
    """Over three characters, the graph outputs the classes 1, 1, blank, 2, 3."""
    probabilities = numpy_helper.from_array(np.eye(5, dtype=np.float32)[None, [1, 1, 0, 2, 3]])
    graph = helper.make_graph(
        [helper.make_node("Constant", [], ["y"], value=probabilities)],
        "recognizer",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, height, "width"])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [1, 5, 5])],
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)])
    if alphabet:
        helper.set_model_props(model, {"character": "\n".join(alphabet)})
    onnx.save(model, path)
    return path


def recognize_text(recognizer):
    engine = OcrEngine(*OcrReader.from_package(480, str(recognizer)).graphs)
    box = np.array([40, 20, 80, 20, 0], np.float32)
    return engine.recognize_line(np.zeros((40, 80, 3), np.uint8), box, 1).text


def test_alphabet_comes_from_the_graph_or_from_its_dictionary(tmp_path):
    assert recognize_text(save_recognizer(tmp_path / "a.onnx", "кот")) == "кот"
    (tmp_path / "b.txt").write_bytes("\ufeffp\r\nh\r\nở\r\n".encode())
    assert recognize_text(save_recognizer(tmp_path / "b.onnx")) == "phở"


@pytest.mark.parametrize(
    ("visual_order", "expected"), [("بلك", "كلب"), ("कुत", "कुत"), ("12م", "12م")]
)
def test_word_is_in_logical_order(tmp_path, visual_order, expected):
    assert recognize_text(save_recognizer(tmp_path / "a.onnx", visual_order)) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"does not list its characters.*a\.txt"),
        ({"alphabet": "ab"}, "must have 3 characters, not 2"),
        ({"alphabet": "abc", "height": 32}, "not a PP-OCR recognizer"),
    ],
)
def test_incompatible_recognizer_is_rejected(tmp_path, options, message):
    with pytest.raises(CutlineError, match=message):
        recognize_text(save_recognizer(tmp_path / "a.onnx", **options))


def test_unknown_name_lists_the_catalog():
    with pytest.raises(CutlineError, match=r"neither a file nor.*cyrillic_PP-OCRv5_rec_mobile"):
        recognize_text("cyrillic")


def test_named_recognizer_is_downloaded_once_and_verified(tmp_path, empty_cache, monkeypatch):
    content = save_recognizer(tmp_path / "a.onnx", "кот").read_bytes()
    with start_mock_hub(tmp_path) as server:
        server.add_repository("owner/ocr", {"a.onnx": content})
        url = f"{server.url}/owner/ocr/resolve/main/a.onnx"
        catalog = {"valid": (url, hashlib.sha256(content).hexdigest()), "altered": (url, "0" * 64)}
        monkeypatch.setattr(recognizers, "list_recognizers", lambda: catalog)
        assert recognize_text("valid") == recognize_text("valid") == "кот"
        assert server.downloads == ["a.onnx"]
        with pytest.raises(CutlineError, match="SHA-256"):
            recognize_text("altered")


def test_only_unsupported_alphabets_cause_a_warning(caplog):
    reader = OcrReader.from_package(480)
    reader.warn_about_alphabet(["Große Crème brûlée, żółć, İğne, příliš, șură", "一只猫とネコ", ""])
    assert not caplog.text
    reader.warn_about_alphabet(["Một bát phở"])
    assert "22.2% of the captions' letters: ộ, ở. " in caplog.text
