"""The OCR graphs: those that RapidOCR ships, those that it can download, or the user's own."""

import hashlib
import importlib.util
from pathlib import Path

import numpy as np

from cutline.data.downloads import Downloader
from cutline.errors import CutlineError, PictureError, create_corrupt_file_error
from cutline.ocr.engine import ALPHABET_KEY
from cutline.utils.cached_artifacts import get_or_build_directory
from cutline.utils.hashing import hash_files
from cutline.utils.input_guard import record_inputs

_DETECTOR_FILE = "PP-OCRv6_det_small.onnx"
_DEFAULT_RECOGNIZER_FILE = "PP-OCRv6_rec_small.onnx"
_CACHED_GRAPH = "recognizer.onnx"
_MIN_WEIGHT = 1e-20  # far below float32's precision, and far above its subnormal range


def find_packaged_file(*parts: str) -> Path:
    """Return one of RapidOCR's files. It is not imported, which takes most of a second."""
    spec = importlib.util.find_spec("rapidocr")
    path = Path(spec.origin if spec and spec.origin else "rapidocr/").parent.joinpath(*parts)
    if not path.is_file():
        raise CutlineError(
            "OCR needs RapidOCR's PP-OCRv6 models: pip install 'rapidocr~=3.10'. "
            "To train without OCR, use the recipe setting text.read=never."
        )
    return path


def resolve_detector() -> Path:
    """Return RapidOCR's detector, with its negligible weights set to zero.

    Two layers have many subnormal weights, which make detection 3 times slower on Intel CPUs.
    """
    source = find_packaged_file("models", _DETECTOR_FILE)

    def write_graph(directory: Path) -> None:
        import onnx

        model = onnx.load(source)
        for tensor in model.graph.initializer:
            if tensor.data_type == onnx.TensorProto.FLOAT:
                weights = onnx.numpy_helper.to_array(tensor)
                flushed = np.where(np.abs(weights) < _MIN_WEIGHT, np.float32(0), weights)
                tensor.CopyFrom(onnx.numpy_helper.from_array(flushed, tensor.name))
        onnx.save(model, directory / source.name)

    return get_or_build_directory("models", hash_files([source]), None, write_graph) / source.name


def resolve_recognizer(name: str) -> Path:
    """Return the graph for a value of the recipe key `text.recognizer`."""
    if not name:
        return find_packaged_file("models", _DEFAULT_RECOGNIZER_FILE)
    if (path := Path(name).expanduser()).is_file():
        alphabet_file = path.with_suffix(".txt")
        record_inputs([path, alphabet_file])
        return _embed_alphabet(path, alphabet_file) if alphabet_file.is_file() else path
    recognizers = list_recognizers()
    if name not in recognizers:
        raise CutlineError(
            f"text.recognizer='{name}' is neither a file nor one of RapidOCR's models: "
            f"{', '.join(sorted(recognizers))}."
        )
    return _download_recognizer(name, *recognizers[name])


def list_recognizers() -> dict[str, tuple[str, str]]:
    """Return the URL and the SHA-256 of each recognition model in RapidOCR's catalog."""
    import yaml

    catalog = yaml.safe_load(find_packaged_file("default_models.yaml").read_bytes())
    return {
        name: (entry["model_dir"], entry["SHA256"])
        for release in catalog["onnxruntime"].values()
        for name, entry in release["rec"].items()
    }


def _download_recognizer(name: str, url: str, sha256: str) -> Path:
    def write_graph(directory: Path) -> None:
        try:
            # The checksum fixes the content, so a mirror at a private address is harmless.
            content = Downloader(allow_private=True).download_content(url)
        except PictureError as error:
            raise CutlineError(
                f"Cannot download {url}: {error.reason}. Download it by other means, and set "
                "text.recognizer to its path."
            ) from None
        if hashlib.sha256(content).hexdigest() != sha256:
            raise CutlineError(f"{url} does not have the SHA-256 that RapidOCR lists, {sha256}.")
        (directory / _CACHED_GRAPH).write_bytes(content)

    return get_or_build_directory("models", sha256[:32], name, write_graph) / _CACHED_GRAPH


def _embed_alphabet(graph: Path, alphabet_file: Path) -> Path:
    """Store PaddleOCR's dictionary in the graph's metadata, where RapidOCR's models have theirs."""

    def write_graph(directory: Path) -> None:
        import onnx

        try:
            model = onnx.load(graph)
        except Exception as error:  # protobuf's DecodeError, or onnx's ValidationError
            raise create_corrupt_file_error(graph, error) from None
        try:
            alphabet = alphabet_file.read_text("utf-8-sig").strip("\n")
        except UnicodeError:
            raise CutlineError(f"{alphabet_file} must be UTF-8 text.") from None
        onnx.helper.set_model_props(model, {ALPHABET_KEY: alphabet})
        onnx.save(model, directory / _CACHED_GRAPH)

    cache_key = hash_files([graph, alphabet_file])
    return get_or_build_directory("models", cache_key, graph.name, write_graph) / _CACHED_GRAPH
