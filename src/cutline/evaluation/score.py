"""`score`: match predictions to a dataset's samples, and score them against the references."""

from collections.abc import Mapping, Sequence

from cutline.data.dataset import TRAIN, Dataset, Reading, Sample, StrPath
from cutline.data.in_memory import DataSource
from cutline.data.names import hash_caption
from cutline.data.predictions import match_predictions
from cutline.data.splits import find_samples_by_hash, select_split
from cutline.errors import CutlineError, format_truncated_list, redact_credentials
from cutline.evaluation.inputs import (
    Predictions,
    ReferenceSource,
    load_predictions,
    load_references,
)
from cutline.evaluation.results import Scores
from cutline.evaluation.scorer import DEFAULT_RESAMPLE_COUNT, Scorer
from cutline.inference.checkpoints import open_model_metadata
from cutline.models.model_directory import ModelDirectory
from cutline.utils.input_guard import guard_inputs
from cutline.utils.parameter_names import format_parameter


@guard_inputs()
def score(
    predictions: Predictions,
    data: ReferenceSource,
    *,
    split: str | None = None,
    against: Predictions | None = None,
    prediction_column: str | None = None,
    partial: bool = False,
    model: StrPath | None = None,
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
    reading: Reading | None = None,
) -> Scores:
    """Score predicted captions against references, with the same results as pycocoevalcap.

    Args:
        predictions: A file or a DataFrame of predictions, a list of COCO results, a dict from image
            name to caption, or a list of captions. In a dict, a caption may be in a list or in
            `{"caption": ...}`, as pycocoevalcap has it.
        data: Anything that `read_dataset` accepts, a pycocotools `COCO`, or a dict or list with one
            or more references for each image.
        split: The split to score. By default, every split that has a prediction.
        against: Another system's predictions, for a paired bootstrap test.
        prediction_column: The column of `predictions` and `against` that holds the predicted
            captions. By default, it is detected.
        partial: Score the matched images even if some images or predictions are unmatched.
        model: The Cutline model that generated the captions. It supplies the splits
            that training assigned, and identifies training images and captions.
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
        device: The device on which to compute `similarity`.
        reading: How to read `data`.

    Returns:
        Corpus-level and per-image scores, confidence intervals and caption diagnostics.

    Raises:
        CutlineError: Images or predictions are unmatched and `partial` is false, an image has two
            predictions, an input or an option is invalid, or an output exists.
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
    scorer.check_outputs(overwrite, predictions, data, against)
    model_directory = None if model is None else open_model_metadata(model)
    dataset = load_references(
        data,
        reading,
        needs_images=similarity or report is not None or model is not None,
        caption_column=model_directory.config.caption_column if model_directory else None,
    )
    captions, unmatched = match_predictions(
        load_predictions(predictions, prediction_column, dataset.caption_column), dataset.items
    )
    expected_indices = _select_indices(dataset, captions, split, model_directory, reading)

    missing = [dataset.items[index].name for index in expected_indices if index not in captions]
    extra = [redact_credentials(prediction.names[0]) for prediction in unmatched]
    warnings = [
        f"{label} ({len(names):,}): {format_truncated_list(names)}."
        for label, names in (
            ("Images with no prediction", missing),
            (f"Predictions for no image of {dataset.source}", extra),
        )
        if names
    ]
    scored = {index: dataset.items[index] for index in expected_indices if index in captions}
    if not scored or (warnings and not partial):
        hint = (
            f" Pass {format_parameter('partial', True)} to score the matched images."
            if scored
            else ""
        )
        raise CutlineError((" ".join(warnings) or "No prediction has a reference.") + hint)
    if unscored := [dataset.items[index].name for index in sorted(captions.keys() - scored)]:
        reason = f"are outside the {split} split, or " if split else ""
        warnings.append(
            f"Not scored, as they {reason}have no reference: {format_truncated_list(unscored)}."
        )

    baseline_captions = None
    if against is not None:
        baseline, unmatched = match_predictions(
            load_predictions(against, prediction_column, dataset.caption_column), dataset.items
        )
        parameter = format_parameter("against")
        if unmatched:
            names = format_truncated_list([prediction.names[0] for prediction in unmatched])
            warnings.append(f"{parameter} has predictions for no image of the dataset: {names}.")
        if absent := [sample.name for index, sample in scored.items() if index not in baseline]:
            raise CutlineError(
                f"{parameter} has no prediction for {format_truncated_list(absent)}."
            )
        baseline_captions = [baseline[index] for index in scored]
    scored_samples = list(scored.values())
    leaked, caption_hashes = _find_training_data(dataset, scored_samples, model_directory, reading)
    if leaked:
        names = format_truncated_list([sample.name for sample in leaked], 3)
        warnings.append(
            f"{len(leaked):,} of these {len(scored):,} images are training images, so the scores "
            f"overestimate a model that trained on them: {names}."
        )
    return scorer.score_captions(
        dataset,
        scored_samples,
        [captions[index] for index in scored],
        training_caption_hashes=caption_hashes,
        warnings=warnings,
        missing=missing,
        extra=extra + unscored,
        baseline_captions=baseline_captions,
        input_columns=model_directory.config.input_columns if model_directory else (),
    )


def _select_indices(
    dataset: Dataset,
    captions: Mapping[int, str],
    split: str | None,
    model: ModelDirectory | None,
    reading: Reading,
) -> list[int]:
    """The samples that need a prediction: those in `split`, or else in any split that has one."""
    if split and not dataset.splits and model is None:
        raise CutlineError(
            f"{dataset.source} has no splits, so {format_parameter('split', split)} requires "
            f"{format_parameter('model')}, which records the splits that training assigned."
        )
    if split:
        samples: Sequence[Sample] = select_split(dataset, split, model, reading).items
    else:
        predicted_splits = {dataset.items[index].split for index in captions}
        samples = [sample for sample in dataset.items if sample.split in predicted_splits]
    selected_ids = {id(sample) for sample in samples if sample.captions}
    return [index for index, sample in enumerate(dataset.items) if id(sample) in selected_ids]


def _find_training_data(
    dataset: Dataset, samples: list[Sample], model: ModelDirectory | None, reading: Reading
) -> tuple[list[Sample], set[str]]:
    """The training images among `samples`, and the hashes of all training captions."""
    if model is not None:
        leaked = find_samples_by_hash(samples, model.get_split_hashes(TRAIN), reading)
        return leaked, model.training_caption_hashes
    texts = (text for sample in dataset.items if sample.split == TRAIN for text in sample.captions)
    return [sample for sample in samples if sample.split == TRAIN], set(map(hash_caption, texts))
