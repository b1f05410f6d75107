"""The directory of an ONNX export: graphs, config, tokenizer and runtime requirements."""

import importlib.metadata
import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cutline.inference.trained_model import open_base_checkpoint
from cutline.models import model_directory as files
from cutline.models.model_directory import ModelDirectory
from cutline.utils.devices import Precision
from cutline.utils.hashing import hash_files

REQUIREMENTS_FILE = "requirements.txt"

_RUNTIME_PACKAGES = """chardet fastapi filelock huggingface-hub jinja2 narwhals numpy onnxruntime
    openpyxl pillow pillow-heif platformdirs prometheus-client pyarrow python-multipart pyyaml
    safetensors tokenizers tqdm typer urllib3 uvicorn""".split()
_OPENCV_PACKAGE = "opencv-python-headless"
_COPIED_FILES = (
    files.TOKENIZER_FILE,
    files.RECIPE_FILE,
    files.MODEL_CARD_FILE,
    files.OCR_DETECTOR_GRAPH,
    files.OCR_RECOGNIZER_GRAPH,
    files.OCR_LINE_FILTER,
    files.CHECKS_FILE,
    files.RERANKER_FILE,
    files.RECTIFIER_FILE,
)


def write_float_export(model: ModelDirectory, directory: Path) -> ModelDirectory:
    from cutline.models.weights import load_captioner, load_encoder, load_weights
    from cutline.onnx_graphs.conversion import export_captioner, save_graph, trace_encoder
    from cutline.onnx_graphs.llama_conversion import trace_llama
    from cutline.onnx_graphs.lora import add_lora_branches

    config = model.config
    encoder = load_encoder(config.encoder, model.get_file(files.ENCODER_WEIGHTS))
    save_graph(trace_encoder(encoder), directory / files.ENCODER_GRAPH)
    decoder_graphs = files.PREFILL_GRAPH, files.STEP_GRAPH
    if config.adapter:
        llama = open_base_checkpoint(model).load_llama()
        prefill, step = trace_llama(llama, config.encoder.feature_shape[0])
        weights = load_weights(model.get_file(files.CAPTIONER_WEIGHTS))
        add_lora_branches(step.graph, weights, config.adapter.scale)
        for graph, name in zip((prefill, step), decoder_graphs, strict=True):
            save_graph(graph, directory / name)
    elif config.has_decoder_graphs:
        _copy_graphs(model, decoder_graphs, directory)
    elif config.kind == "compact":
        captioner = load_captioner(config.captioner, model.get_file(files.CAPTIONER_WEIGHTS))
        export_captioner(captioner, *(directory / name for name in decoder_graphs))
    return write_export_metadata(model, directory, "float")


def copy_int8_graphs(model: ModelDirectory, directory: Path) -> None:
    """Export an adapter or a retrieval model, whose graphs are int8 already."""
    decoder_graphs = (files.PREFILL_GRAPH, files.STEP_GRAPH) * model.config.has_decoder_graphs
    _copy_graphs(model, [files.ENCODER_GRAPH, *decoder_graphs], directory)
    write_export_metadata(model, directory, "int8")


def _copy_graphs(model: ModelDirectory, names: Sequence[str], directory: Path) -> None:
    for graph in map(model.get_file, names):
        for path in model.path.glob(f"{graph.name}*"):  # includes external data
            shutil.copyfile(path, directory / path.name)


def write_export_metadata(
    model: ModelDirectory, directory: Path, precision: Precision
) -> ModelDirectory:
    """Write every file of an export except the graphs, which must already be in `directory`."""
    retrieval_files = (files.CAPTIONS_FILE, files.CAPTIONER_WEIGHTS) * model.contains_captions
    for name in (*_COPIED_FILES, *retrieval_files):
        if (model.path / name).is_file():
            shutil.copyfile(model.path / name, directory / name)
    # A new revision, so that the export and its source model never share cached features.
    revision = hash_files(sorted(directory.glob(f"{files.ENCODER_GRAPH}*")))
    config = replace(
        model.config,
        stored_encoder=replace(model.config.encoder, revision=revision),
        has_onnx_graphs=True,
        export_precision=precision,
    )
    files.write_model_config(directory, config, model.split_records)
    needs_opencv = config.ocr_image_size or config.has_rectifier
    packages = {*_RUNTIME_PACKAGES, *([_OPENCV_PACKAGE] if needs_opencv else [])}
    requirements = importlib.metadata.requires("cutline") or []
    lines = [line + "\n" for line in requirements if re.split(r"[^\w-]", line)[0] in packages]
    (directory / REQUIREMENTS_FILE).write_text("".join(lines))
    return ModelDirectory(directory, config)
