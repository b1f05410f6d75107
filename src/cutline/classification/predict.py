"""`classify.predict`: a resumable batch job that classifies many images."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cutline.classification.classifier import Classifier, load
from cutline.classification.ensemble import COMPONENT_WEIGHTS
from cutline.data.dataset import Reading, SkippedSample, StrPath
from cutline.errors import PictureError
from cutline.inference.jobs.batch_job import (
    Row,
    check_batch_output,
    create_local_processor,
    open_batch_job,
)
from cutline.inference.jobs.inputs import Inputs, SampleStream, list_inputs
from cutline.utils.hashing import hash_value
from cutline.utils.input_guard import guard_inputs
from cutline.utils.resume import Fingerprint
from cutline.utils.serialization import serialize
from cutline.utils.tabular_result import TabularResult

_COLUMNS = ["file_name", "label", "confidence", "agreement"]


@dataclass(frozen=True)
class ClassificationRow:
    """The prediction for one image."""

    file_name: str
    """The image's name in its input."""
    label: str
    """A class, or "unsure" if the confidence or the agreement is too low."""
    confidence: float
    """The members' mean calibrated probability for the class with the most votes."""
    agreement: float
    """The fraction of the members that voted for that class."""


@dataclass(frozen=True)
class ClassificationResult(TabularResult):
    """The result of `predict`."""

    _rows_field = "predictions"

    predictions: list[ClassificationRow]
    """A row for each image. Empty with `keep=False`."""
    skipped: list[SkippedSample]
    """The images that could not be read."""
    count: int
    """The number of images classified."""


@guard_inputs()
def predict(
    inputs: Inputs,
    model: StrPath | Classifier,
    *,
    output: StrPath | None = None,
    split: str | None = None,
    agreement: float | None = None,
    keep: bool = True,
    resume: bool = False,
    overwrite: bool = False,
    reading: Reading | None = None,
    on_row: Callable[[Row], None] | None = None,
) -> ClassificationResult:
    """Classify every image of `inputs`, skipping those that cannot be read.

    Args:
        inputs: Image files, directories or datasets.
        model: A directory that `train` wrote, or a loaded classifier.
        output: A table file to write, with a row for each image.
        split: Classify only this split of a dataset.
        agreement: Predict "unsure" only below this fraction of the votes, and disable the stored
            confidence threshold.
        keep: Return the rows in the result. False saves memory on a large job.
        resume: Continue an interrupted job that writes to `output`.
        overwrite: Replace `output` if it exists.
        reading: How to read a dataset.
        on_row: Called with each image's row when it is ready.

    Returns:
        The predictions, and the skipped images.

    Raises:
        CutlineError: The model or every input is unreadable, or `output` exists.
    """
    reading, sources = reading or Reading(), list_inputs(inputs)
    output_path = check_batch_output(output, overwrite, sources)
    classifier = load(model, agreement=agreement)
    samples = SampleStream.from_inputs(sources, split, reading).download_missing(reading)

    def classify_paths(paths: Iterable[Path], count: int) -> Iterator[Row | PictureError]:
        for result in classifier.stream_predictions(paths, count):
            yield result if isinstance(result, PictureError) else serialize(result)

    weights = [member.arrays[COMPONENT_WEIGHTS].tolist() for member in classifier.ensemble.members]
    hashes = {"the model": hash_value([classifier.classes, classifier.min_agreement, weights])}
    if classifier.min_confidence:
        hashes["min_confidence"] = str(classifier.min_confidence)
    with open_batch_job(
        output_path, Fingerprint(hashes), resume=resume, overwrite=overwrite
    ) as job:
        for _, row in job.process(samples, create_local_processor(classify_paths), "Classifying"):
            if on_row:
                on_row(row)
        job.write_rows(_COLUMNS)
        rows = job.iterate_rows() if keep else ()
        predictions = [ClassificationRow(*(row[name] for name in _COLUMNS)) for row in rows]
    return ClassificationResult(predictions, job.skipped, job.row_count)
