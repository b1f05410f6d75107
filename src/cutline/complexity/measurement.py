"""`complexity.measure`: region counts for many images, and their report."""

import functools
import heapq
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from cutline.complexity.config import SegmentationConfig
from cutline.complexity.regions import (
    COUNT_COLUMNS,
    correct_greyscale_counts,
    draw_regions,
    hash_segmentation_config,
    measure_image,
)
from cutline.complexity.results import GreyscaleComparison, MeasurementResult, MeasurementRow
from cutline.data.dataset import Reading, StrPath
from cutline.data.object_storage import is_remote
from cutline.errors import CutlineError
from cutline.evaluation.statistics import compute_spearman
from cutline.inference.jobs.batch_job import (
    BatchJob,
    PathProcessor,
    Row,
    check_batch_output,
    create_local_processor,
    open_batch_job,
)
from cutline.inference.jobs.inputs import Inputs, SampleStream, list_inputs
from cutline.inference.jobs.ray_backend import create_ray_processor
from cutline.utils.atomic_io import atomic_write_text, check_output_file
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parallel import catch_image_errors, parallel_map
from cutline.utils.parameter_names import format_parameter
from cutline.utils.resume import Fingerprint
from cutline.utils.serialization import serialize

_LEVELS = ("low", "middle", "high")
_GALLERY_LENGTH, _THUMBNAIL_SIZE, _HISTOGRAM_BINS = 8, 320, 30
_MIN_COMPARED_IMAGES = 3


@guard_inputs()
def measure(
    inputs: Inputs,
    *,
    output: StrPath | None = None,
    report: StrPath | None = None,
    split: str | None = None,
    native: bool = False,
    size: int = SegmentationConfig.size,
    spatial_radius: int = SegmentationConfig.spatial_radius,
    range_radius: float = SegmentationConfig.range_radius,
    min_region: int = SegmentationConfig.min_region,
    area_gap: float = SegmentationConfig.area_gap,
    colour_gap: float = SegmentationConfig.colour_gap,
    keep: bool = True,
    ray: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    reading: Reading | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> MeasurementResult:
    """Segment each image with mean shift, and count its distinct regions.

    Args:
        inputs: Image files, directories or datasets.
        output: A table file to write, with a row for each image.
        report: An HTML report file to write.
        split: Measure only this split of a dataset.
        native: Measure each image at its own size, up to 60 megapixels, and ignore `size`.
        size: Resize each image to the area of a square with this side, in pixels.
        spatial_radius: The spatial bandwidth of the mean shift, in pixels.
        range_radius: The color bandwidth of the mean shift, in L*u*v* units.
        min_region: Merge each region of fewer pixels with the neighbor nearest in color.
        area_gap: Areas are distinct if they differ by more than this fraction of the image.
        colour_gap: Colors are distinct if their CIEDE2000 difference exceeds this.
        keep: Return the rows in the result. False saves memory on a large job.
        ray: Distribute the work over a Ray cluster.
        resume: Continue an interrupted job that writes to `output`.
        overwrite: Replace `output` and `report` if they exist.
        reading: How to read a dataset.
        on_row: Called with each image's counts when they are ready.

    Returns:
        The counts of each image, the skipped images and the greyscale statistics.

    Raises:
        CutlineError: A parameter is out of range, an input is unreadable or an output exists.
    """
    config = SegmentationConfig(
        0 if native else size, spatial_radius, range_radius, min_region, area_gap, colour_gap
    )
    reading, sources = reading or Reading(), list_inputs(inputs)
    output_path = check_batch_output(output, overwrite, sources)
    if report is not None:
        if Path(report).suffix.lower() not in (".html", ".htm"):
            raise CutlineError(f"{format_parameter('report', str(report))} must end in .html.")
        if any(map(is_remote, sources)):
            raise CutlineError(
                f"{format_parameter('report')} embeds thumbnails, so the images must be local."
            )
        check_output_file(Path(report), overwrite)
    samples = SampleStream.from_inputs(sources, split, reading, remote=ray).download_missing(
        reading
    )
    processor = (
        create_ray_processor(functools.partial(_create_processor, config))
        if ray
        else create_local_processor(_create_processor(config))
    )
    fingerprint = Fingerprint(
        {"an option": hash_segmentation_config(config)}, {"an option": serialize(config)}
    )
    with open_batch_job(output_path, fingerprint, resume=resume, overwrite=overwrite) as job:
        for _, row in job.process(samples, processor, "Measuring"):
            if on_row:
                on_row(row)
        _, distinct, distinct_in_grey, grey_safe, grey = np.fromiter(
            ([row[name] for name in COUNT_COLUMNS] for row in job.iterate_rows()),
            (np.int32, len(COUNT_COLUMNS)),
        ).T
        corrected = correct_greyscale_counts(distinct, grey_safe, grey > 0)
        low, high = np.percentile(corrected if len(corrected) else [0], [100 / 3, 200 / 3])

        def iterate_ranked_rows() -> Iterator[Row]:
            for row, count in zip(job.iterate_rows(), corrected, strict=True):
                yield row | {"complexity": _LEVELS[1 - (count < low) + (count > high)]}

        job.write_rows(
            columns := ["file_name", *COUNT_COLUMNS, "complexity"], iterate_ranked_rows()
        )
        result = MeasurementResult(
            [MeasurementRow(*map(row.__getitem__, columns)) for row in iterate_ranked_rows()]
            if keep
            else [],
            job.skipped,
            job.row_count,
            int(grey.sum()),
            _compare_with_greyscale(distinct[grey == 0], distinct_in_grey[grey == 0]),
        )
        if report is not None and job.row_count:
            atomic_write_text(Path(report), _render_report(result, distinct, job, config))
    return result


def _create_processor(config: SegmentationConfig) -> PathProcessor:
    measure_path = catch_image_errors(functools.partial(measure_image, config=config))
    return lambda paths, _: parallel_map(measure_path, paths)


def _compare_with_greyscale(
    in_color: np.ndarray, in_grey: np.ndarray
) -> GreyscaleComparison | None:
    if len(in_color) < _MIN_COMPARED_IMAGES:
        return None
    return GreyscaleComparison(
        len(in_color),
        float(np.median(in_color)),
        float(np.median(in_grey)),
        compute_spearman(in_color, in_grey),
    )


def _render_report(
    result: MeasurementResult,
    distinct_regions: np.ndarray,
    job: BatchJob,
    config: SegmentationConfig,
) -> str:
    from cutline.reporting.html import encode_thumbnail, render_template

    def add_thumbnails(row: Row) -> Row:
        return row | {
            "thumbnail": encode_thumbnail(row["path"], _THUMBNAIL_SIZE),
            "segmentation": encode_thumbnail(draw_regions(row["path"], config), _THUMBNAIL_SIZE),
        }

    def build_gallery(key: Callable[[Row], float], grey: bool | None = None) -> list[Row]:
        rows = (row for row in job.iterate_rows() if grey in (None, row["grey"]))
        return list(parallel_map(add_thumbnails, heapq.nlargest(_GALLERY_LENGTH, rows, key)))

    bin_width = int(distinct_regions.max()) // _HISTOGRAM_BINS + 1
    return render_template(
        "complexity.html",
        result=result,
        percentiles=np.percentile(distinct_regions, [10, 50, 90]),
        histogram=np.bincount(distinct_regions // bin_width).tolist(),
        bin_width=bin_width,
        galleries={
            "Most complex": build_gallery(lambda row: row["distinct_regions"]),
            "Least complex": build_gallery(lambda row: -row["distinct_regions"]),
            "Largest decrease in greyscale": build_gallery(
                lambda row: row["distinct_regions"] - row["distinct_in_grey"], grey=False
            ),
            "Greyscale images": build_gallery(lambda row: row["grey_safe_regions"], grey=True),
        },
    )
