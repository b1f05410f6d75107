"""`cutline.export`: write a model as ONNX graphs that need no torch, or for transformers."""

from dataclasses import dataclass
from pathlib import Path

from cutline.data.dataset import Reading, StrPath
from cutline.data.in_memory import DataSource
from cutline.errors import CutlineError
from cutline.exporting.onnx_bundle import copy_int8_graphs, write_float_export
from cutline.exporting.quantization_check import QuantizationCheck, QuantizationCost
from cutline.inference.checkpoints import open_model_directory
from cutline.models.model_directory import ModelDirectory
from cutline.utils.atomic_io import atomic_write_directory, check_output_directory
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter

# The first precision of each format is its default.
_PRECISIONS = {"onnx": ("int8", "float"), "transformers": ("float",)}


@dataclass(frozen=True)
class ExportResult:
    """The result of `export`."""

    folder: Path
    """The output directory."""
    format: str
    """`onnx` or `transformers`."""
    precision: str
    """`int8` or `float`."""
    bytes: int
    """The total size of the files written."""
    cost: QuantizationCost | None
    """The effect of int8 quantization. None for a float export, or if no graph was quantized."""


@guard_inputs()
def export(
    model: StrPath,
    output: StrPath,
    *,
    format: str = "onnx",
    precision: str | None = None,
    data: DataSource | None = None,
    most_cost: float | None = None,
    pictures: int = 500,
    overwrite: bool = False,
    reading: Reading | None = None,
) -> ExportResult:
    """Export a model for deployment.

    Args:
        model: A Cutline model directory, or a transformers ViT + GPT-2 checkpoint.
        output: The directory to create.
        format: `onnx` for graphs that run without torch, or `transformers` for a
            VisionEncoderDecoderModel, or a PEFT adapter, with its tokenizer and image processor.
        precision: `int8` or `float`. Defaults to `int8` for `onnx`; `transformers` is always float.
        data: The dataset whose validation split calibrates int8 and measures its CIDEr loss.
            Defaults to the validation images of training, if they are still on this machine.
            An adapter or a retrieval model is int8 already, so it is measured only on request.
        most_cost: The maximum CIDEr loss from int8. Defaults to 0.01.
        pictures: The maximum number of validation images to measure the loss on.
        overwrite: Whether to replace an existing `output`.
        reading: Options for reading `data`.

    Returns:
        The output's location and size and, for int8, the measured CIDEr loss.

    Raises:
        CutlineError: A parameter is invalid; transformers has no class for the model; the loss
            exceeds `most_cost`; or `data` or `most_cost` is given and the loss cannot be measured.
            Nothing is written.
    """
    output = Path(output)
    if (precisions := _PRECISIONS.get(format)) is None:
        raise CutlineError(
            f"{format_parameter('format')} must be onnx or transformers, not '{format}'."
        )
    precision = "float" if precision == "fp32" else precision or precisions[0]
    if precision not in precisions:
        raise CutlineError(
            f"With {format_parameter('format', format)}, {format_parameter('precision')} must be "
            f"{' or '.join(precisions)}, not '{precision}'."
        )
    check_output_directory(output, overwrite)
    source, check, cost = open_model_directory(model), None, None
    if format == "onnx" and source.config.stored_encoder is None:
        raise CutlineError(
            f"Only an adapter of SmolVLM has ONNX graphs, and {model} is not one. "
            f"Pass {format_parameter('format', 'transformers')}."
        )
    if format == "transformers" and (columns := source.config.input_columns):
        raise CutlineError(
            f"{model} takes the input columns {', '.join(columns)}, which transformers cannot "
            f"pass to it. Pass {format_parameter('format', 'onnx')}."
        )
    is_measured = source.config.kind == "compact" or data is not None or most_cost is not None
    if precision == "int8" and is_measured:
        check = QuantizationCheck.prepare(source, data, reading or Reading(), pictures, most_cost)
    with atomic_write_directory(output, overwrite) as directory:
        if check:
            cost = check.write_int8_export(source, directory)
        elif format == "transformers":
            _write_transformers_export(source, directory)
        elif precision == "int8":
            copy_int8_graphs(source, directory)
        else:
            write_float_export(source, directory)
    byte_count = sum(path.stat().st_size for path in output.rglob("*") if path.is_file())
    return ExportResult(output, format, precision, byte_count, cost)


def _write_transformers_export(model: ModelDirectory, directory: Path) -> None:
    from cutline.exporting.peft_format import write_peft_adapter
    from cutline.exporting.transformers_format import write_transformers_checkpoint

    write = write_peft_adapter if model.config.adapter else write_transformers_checkpoint
    write(model, directory)
