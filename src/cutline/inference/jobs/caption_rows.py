"""The rows of a captioning job: generating them, expanding them by rank, and writing them."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

from cutline.errors import PictureError, format_truncated_list
from cutline.inference.alt_text import format_alt_text
from cutline.inference.generation import GenerationConfig
from cutline.inference.jobs.batch_job import BatchJob, Row
from cutline.inference.model import Caption, CaptionInput, Model, split_input
from cutline.inference.review_reasons import TRUNCATED, get_reason_code, sort_reasons
from cutline.utils.progress import logger


def generate_rows(
    model: Model,
    config: GenerationConfig,
    alt_text: bool,
    inputs: Iterable[CaptionInput[Path]],
    count: int,
) -> Iterator[Row | PictureError]:
    """Yield one row for each image. The further captions are in its `alternatives`."""

    def create_row(caption: Caption) -> Row:
        probability = caption.error_probability
        return {
            "caption": format_alt_text(caption) if alt_text else str(caption),
            "confidence": round(caption.confidence, 4),
            "truncated": caption.truncated,
            "review_reasons": list(caption.review_reasons),
            "error_probability": None if probability is None else round(float(probability), 4),
        }

    inputs, model_inputs = itertools.tee(inputs)
    for result, value in zip(
        model.stream_captions(model_inputs, count, config), inputs, strict=True
    ):
        if isinstance(result, PictureError):
            yield result
            continue
        path, columns = split_input(value)
        if config.banned_words and not result:
            yield PictureError(str(path), "every caption that was found has a banned word")
            continue
        best = model.finalize_caption(result, config, columns)
        rows: dict[str, Row] = {}  # as alt text, two captions may be equal
        for row in map(create_row, (best, *best.alternatives)):
            rows.setdefault(row["caption"], row)
        first, *others = rows.values()
        yield first | {"alternatives": others}


def expand_row(row: Row) -> list[Row]:
    """Return a row for each of an image's captions. An older journal has no review fields."""
    row = {"review_reasons": [TRUNCATED] * row["truncated"], "error_probability": None} | row
    ranked = [row, *(row | other for other in row.get("alternatives", ()))]
    return [
        entry | {"rank": rank, "needs_review": bool(entry["review_reasons"])}
        for rank, entry in enumerate(ranked, 1)
    ]


def iterate_ranked_rows(job: BatchJob) -> Iterator[Row]:
    return itertools.chain.from_iterable(map(expand_row, job.iterate_rows()))


def write_result_table(job: BatchJob, config: GenerationConfig) -> None:
    if not job.temporary_output:
        return
    columns = ["file_name", "caption", "confidence"]
    if any(row["truncated"] for row in iterate_ranked_rows(job)):
        columns.append("truncated")
    columns += ["needs_review", "review_reasons", "error_probability"]
    if config.caption_count > 1:
        columns.append("rank")
    name_counts = Counter(row["file_name"] for row in job.iterate_rows() if "columns" in row)
    if name_counts.total() > len(name_counts):  # the name does not identify the row
        columns.append("source_location")
    if job.temporary_output.suffix.lower() == ".json":
        columns.append("image_id")  # COCO's results format
    job.write_rows(
        columns, (row | {"image_id": _get_image_id(row)} for row in iterate_ranked_rows(job))
    )


def log_review_summary(job: BatchJob, config: GenerationConfig) -> int:
    """Report on each image's best caption. Return the number of captions of all ranks."""
    reason_counts: Counter[str] = Counter()
    truncated_names, short_names, flagged_count, caption_count = [], [], 0, 0
    for best, *others in map(expand_row, job.iterate_rows()):
        caption_count += 1 + len(others)
        flagged_count += best["needs_review"]
        reason_counts.update(set(map(get_reason_code, best["review_reasons"])))
        truncated_names += [best["file_name"]] * best["truncated"]
        short_names += [best["file_name"]] * (1 + len(others) < config.caption_count)
    for names, message in (
        (truncated_names, "These captions were truncated at the length limit"),
        (short_names, f"These images have fewer than {config.caption_count} distinct captions"),
    ):
        if names:
            logger.warning("%s: %s.", message, format_truncated_list(names))
    if job.row_count:
        counts = [f"{code} {reason_counts[code]:,}" for code in sort_reasons(reason_counts)]
        details = f" ({', '.join(counts)})" if counts else ""
        logger.info("Need review: %s of %s%s.", f"{flagged_count:,}", f"{job.row_count:,}", details)
    return caption_count


def _get_image_id(row: Row) -> str | int:
    image_id: str = row["id"] or row["file_name"]
    return int(image_id) if image_id.isdecimal() and image_id == str(int(image_id)) else image_id
