"""`evaluate`: caption a held-out split with a model, then score the captions."""

from collections.abc import Sequence

from cutline.data.dataset import TRAIN, Reading, Sample, SkippedSample, StrPath
from cutline.data.image_hashing import (
    create_skipped_sample,
    download_missing_images,
    log_skipped_samples,
)
from cutline.data.in_memory import DataSource
from cutline.data.input_columns import bind_input_columns
from cutline.data.loading import read_model_dataset
from cutline.data.splits import exclude_fitted_samples, select_evaluation_samples
from cutline.errors import PictureError, format_truncated_list
from cutline.evaluation.results import Scores
from cutline.evaluation.scorer import DEFAULT_RESAMPLE_COUNT, Scorer
from cutline.inference.generation import GenerationConfig
from cutline.inference.jobs.batch_job import raise_if_unreadable
from cutline.inference.jobs.column_request import get_caption_input
from cutline.inference.loading import load
from cutline.inference.model import Caption, Model
from cutline.utils.cache_directory import trim_cache_on_exit
from cutline.utils.input_guard import guard_inputs, record_model_input
from cutline.utils.progress import create_progress_bar


@guard_inputs()
def evaluate(
    model: StrPath | Model,
    data: DataSource,
    *,
    split: str | None = None,
    beams: int | None = None,
    facts: Sequence[str] = (),
    by: Sequence[str] = (),
    pairs: bool = False,
    frequencies: DataSource | None = None,
    similarity: bool = False,
    samples: int = DEFAULT_RESAMPLE_COUNT,
    seed: int = 0,
    output: StrPath | None = None,
    report: StrPath | None = None,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    reading: Reading | None = None,
) -> Scores:
    """Caption a held-out split of `data` with `model`, and score the captions.

    Args:
        model: A model directory, its `OWNER/NAME` on the hub, or a loaded model.
        data: A path or hub name, a `Dataset`, a pandas or Polars DataFrame, a `datasets.Dataset`,
            or (image, caption) pairs.
        split: The split to evaluate on. By default, the dataset's test split, else the one that
            training held out, else the whole dataset. The model's training images are excluded
            unless this is `"train"`.
        beams: The beam size. By default, the model's.
        facts: Columns for which to report the fraction of captions that state the value.
        by: Columns by whose values to slice every score.
        pairs: Score each caption against each of its references separately.
        frequencies: A dataset from which to take CIDEr's document frequencies.
        similarity: Add `siglip_similarity`, the cosine of the image and caption embeddings.
        samples: The number of bootstrap resamples. 0 disables confidence intervals.
        seed: The seed of the bootstrap.
        output: A table file to write each image's scores to.
        report: An HTML file to write the images, captions and scores to, lowest score first.
        overwrite: Replace an existing `output` or `report`.
        device: The device on which to run the model and to compute `similarity`.
        precision: The numeric precision in which to run the model.
        reading: How to read `data`.

    Returns:
        Corpus-level and per-image scores, confidence intervals and caption diagnostics.

    Raises:
        CutlineError: The split has no readable, captioned, held-out image, an input or an option
            is invalid, one of the model's input columns is missing, or an output exists.
    """
    reading = reading or Reading()
    scorer = Scorer(
        facts=facts,
        by=by,
        pairs=pairs,
        frequencies=frequencies,
        similarity=similarity,
        resample_count=samples,
        seed=seed,
        output=output,
        report=report,
        device=device,
        reading=reading,
    )
    scorer.check_outputs(overwrite, data)
    if not isinstance(model, Model):
        model = load(model, device=device, precision=precision)
    if directory := model.directory:
        record_model_input(directory.path)
    config = model.create_generation_config(beams=beams)
    dataset = read_model_dataset(data, reading, model.caption_column)
    dataset = bind_input_columns(dataset, model.input_columns)
    scorer.check_columns(dataset)
    _, split_samples = select_evaluation_samples(dataset, split, directory, reading)
    training_hashes = directory.get_split_hashes(TRAIN) if directory else ()
    held_out, warnings = exclude_fitted_samples(split_samples, training_hashes, split, reading)

    with trim_cache_on_exit():
        captioned, skipped = _caption_samples(model, held_out, config, reading)
    log_skipped_samples(skipped)
    if missing := [sample.file_name for sample in skipped]:
        warnings.append(f"Not scored, as they cannot be read: {format_truncated_list(missing)}.")
    if truncated := [sample.name for sample, caption in captioned if caption.truncated]:
        warnings.append(
            f"Truncated at the model's maximum length: {format_truncated_list(truncated)}."
        )
    return scorer.score_captions(
        dataset,
        [sample for sample, _ in captioned],
        [str(caption) for _, caption in captioned],
        training_caption_hashes=directory.training_caption_hashes if directory else (),
        warnings=warnings,
        missing=missing,
        input_columns=model.input_columns,
    )


def _caption_samples(
    model: Model, samples: list[Sample], config: GenerationConfig, reading: Reading
) -> tuple[list[tuple[Sample, Caption]], list[SkippedSample]]:
    samples, skipped = download_missing_images(samples, reading.allow_private)
    captioned = []
    results = model.stream_cached_captions(list(map(get_caption_input, samples)), config)
    with create_progress_bar("Captioning", len(samples), "image") as progress_bar:
        for sample, result in zip(samples, results, strict=True):
            progress_bar.update()
            if isinstance(result, PictureError):
                skipped.append(create_skipped_sample(sample, result))
            else:
                captioned.append((sample, result))
    if not captioned:
        raise_if_unreadable(skipped)
    return captioned, skipped
