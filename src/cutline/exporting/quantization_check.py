"""The int8 export, which keeps MatMul nodes in float until its CIDEr loss is within a limit."""

import json
import math
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cutline.data.dataset import VALIDATION, Reading, Sample
from cutline.data.image_hashing import download_missing_images
from cutline.data.images import ImageSource
from cutline.data.in_memory import DataSource
from cutline.data.input_columns import bind_input_columns
from cutline.data.loading import read_model_dataset
from cutline.data.splits import select_evaluation_samples
from cutline.data.synthetic import draw_sample_images
from cutline.errors import CutlineError
from cutline.evaluation.bootstrap import bootstrap_statistic, compute_interval
from cutline.evaluation.metrics.references import References
from cutline.exporting.onnx_bundle import write_export_metadata, write_float_export
from cutline.inference.generation import GenerationConfig
from cutline.inference.jobs.column_request import get_caption_input
from cutline.inference.model import CaptionInput
from cutline.inference.trained_model import TrainedModel
from cutline.models.model_directory import EXPORT_FILE, ModelDirectory
from cutline.onnx_graphs.sessions import SessionFactory, SessionPool
from cutline.training.training_data import load_validation_index
from cutline.utils.devices import DeviceConfig
from cutline.utils.parallel import count_cpu_cores
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import create_progress_bar, logger
from cutline.utils.serialization import serialize

DEFAULT_MAX_COST = 0.01

_CALIBRATION_IMAGE_COUNT = 12
_FLOAT_FRACTIONS = (0.1, 0.25, 0.5, 1.0)
_RESAMPLE_COUNT = 1000


@dataclass(frozen=True)
class QuantizationCost:
    """The effect of int8 quantization on the captions of validation images."""

    products: int
    """The number of quantized matrix products."""
    in_float: int
    """How many of those store int8 weights but compute in float."""
    pictures: int = 0
    """The number of images measured. If it is 0, the remaining fields are None."""
    float_cider: float | None = None
    """The CIDEr of the float model."""
    cider: float | None = None
    """The CIDEr of the int8 model."""
    cost: float | None = None
    """`float_cider` minus `cider`."""
    interval: tuple[float, float] | None = None
    """The 95% bootstrap confidence interval of `cost`."""
    same_captions: float | None = None
    """The fraction of images that get the same caption from both models."""


@dataclass(frozen=True)
class QuantizationCheck:
    """The validation samples and the CIDEr loss limit of an int8 export."""

    samples: list[Sample]
    max_cost: float
    requires_measurement: bool
    """Whether the caller passed `data` or `most_cost`."""

    @classmethod
    def prepare(
        cls,
        model: ModelDirectory,
        data: DataSource | None,
        reading: Reading,
        max_images: int,
        max_cost: float | None,
    ) -> Self:
        requires_measurement = data is not None or max_cost is not None
        max_cost = DEFAULT_MAX_COST if max_cost is None else max_cost
        if max_images < 2 or not max_cost >= 0:
            raise CutlineError(
                f"{format_parameter('pictures')} must be 2 or more, not {max_images}."
                if max_images < 2
                else f"{format_parameter('most_cost')} must be 0 or more, not {max_cost:g}."
            )
        if data is None:
            samples = load_validation_index(model.path)
        else:
            dataset = read_model_dataset(data, reading, model.config.caption_column)
            _, samples = select_evaluation_samples(
                bind_input_columns(dataset, model.config.input_columns),
                None,
                model,
                reading,
                default_split=VALIDATION,
            )
        samples = samples[:: math.ceil(len(samples) / max_images / 2) or 1][:max_images]
        samples, _ = download_missing_images(samples, reading.allow_private)
        return cls(samples, max_cost, requires_measurement)

    def write_int8_export(self, model: ModelDirectory, directory: Path) -> QuantizationCost:
        from cutline.onnx_graphs.calibration import (
            calibrate_graphs,
            select_inaccurate_nodes,
            sort_by_error,
            write_int8_graphs,
        )

        limit, data_name = format_parameter("most_cost", self.max_cost), format_parameter("data")
        with tempfile.TemporaryDirectory(dir=directory) as temporary_directory:
            float_export = write_float_export(model, Path(temporary_directory))
            float_captions = _caption_samples(float_export, self.samples, "Captioning in float")
            samples = [self.samples[index] for index in float_captions]
            references = References([sample.captions for sample in samples]) if samples else None
            if self.requires_measurement and not (references and references.has_cider):
                raise CutlineError(
                    f"Cannot check {limit}: it needs 2 or more readable validation images with "
                    f"different captions, and found {len(samples)}. Pass {data_name}, or "
                    f"{format_parameter('precision', 'float')}."
                )
            images: list[CaptionInput[ImageSource]] = [
                get_caption_input(sample) for sample in samples[:_CALIBRATION_IMAGE_COUNT]
            ]
            images += draw_sample_images(_CALIBRATION_IMAGE_COUNT - len(images))
            calibrations = calibrate_graphs(
                lambda session_factory: _load_export(float_export, session_factory).caption_batch(
                    images, GenerationConfig(), count_cpu_cores()
                ),
                float_export.path,
            )
            nodes = sort_by_error(calibrations)
            min_float_count = len(select_inaccurate_nodes(calibrations))
            float_counts = {
                max(min_float_count, round(fraction * len(nodes)))
                for fraction in (0, *_FLOAT_FRACTIONS)
            }
            for float_count in sorted(float_counts):
                write_int8_graphs(float_export.path, directory, calibrations, nodes[:float_count])
                int8_export = write_export_metadata(model, directory, "int8")
                cost = QuantizationCost(len(nodes), float_count)
                if references is None or not references.has_cider:
                    logger.warning("The CIDEr loss from int8 is not measured. Pass %s.", data_name)
                    break
                int8_captions = _caption_samples(int8_export, samples, "Captioning in int8")
                cost = _measure_cost(
                    cost,
                    references,
                    list(float_captions.values()),
                    [int8_captions[index] for index in range(len(samples))],
                )
                logger.info(
                    "%d of %d matrix products in float: CIDEr loss %.4f.",
                    float_count,
                    len(nodes),
                    cost.cost,
                )
                if (cost.cost or 0) <= self.max_cost:
                    break
            else:
                raise CutlineError(
                    f"int8 weights cost {cost.cost:.4f} CIDEr on {len(samples):,} images, which "
                    f"exceeds {limit}. Nothing was written. Raise that limit, or pass "
                    f"{format_parameter('precision', 'float')}."
                )
        (directory / EXPORT_FILE).write_text(json.dumps(serialize(cost), indent=2) + "\n")
        return cost


def _load_export(
    export: ModelDirectory, session_factory: SessionFactory = SessionPool
) -> TrainedModel:
    device_config = DeviceConfig("cpu", export.config.export_precision or "float")
    return TrainedModel(export, device_config, session_factory)


def _caption_samples(export: ModelDirectory, samples: list[Sample], label: str) -> dict[int, str]:
    """Return the captions by sample index, omitting unreadable images."""
    inputs, captions = map(get_caption_input, samples), {}
    results = _load_export(export).stream_captions(inputs, len(samples), GenerationConfig())
    with create_progress_bar(label, len(samples), "image") as progress:
        for index, result in enumerate(results):
            if isinstance(result, str):
                captions[index] = str(result)
            progress.update()
    return captions


def _measure_cost(
    cost: QuantizationCost,
    references: References,
    float_captions: list[str],
    int8_captions: list[str],
) -> QuantizationCost:
    float_scores = references.score(float_captions, metrics=["cider"])["cider"]
    int8_scores = references.score(int8_captions, metrics=["cider"])["cider"]
    losses = float_scores - int8_scores
    resampled = bootstrap_statistic(lambda rows: losses[rows].mean(1), len(losses), _RESAMPLE_COUNT)
    return replace(
        cost,
        pictures=len(losses),
        float_cider=float(float_scores.mean()),
        cider=float(int8_scores.mean()),
        cost=float(losses.mean()),
        interval=compute_interval(resampled),
        same_captions=sum(map(str.__eq__, float_captions, int8_captions)) / len(losses),
    )
