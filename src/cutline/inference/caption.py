"""`cutline.caption`: writes captions for images, directories and datasets."""

import functools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Self

from cutline.data.dataset import Reading, Sample, SkippedSample, StrPath
from cutline.data.directories import is_image_name
from cutline.data.in_memory import DataSource
from cutline.data.metadata.sidecar_writer import XmpWriter
from cutline.data.object_storage import is_remote
from cutline.data.sidecars import SidecarWriter, check_sidecar_output
from cutline.errors import CutlineError, PictureError
from cutline.inference.generation import GenerationConfig
from cutline.inference.jobs.batch_job import (
    BatchJob,
    Row,
    SampleProcessor,
    check_batch_output,
    open_batch_job,
)
from cutline.inference.jobs.caption_rows import (
    expand_row,
    generate_rows,
    iterate_ranked_rows,
    log_review_summary,
    write_result_table,
)
from cutline.inference.jobs.column_request import ColumnRequest, get_caption_input
from cutline.inference.jobs.inputs import Inputs, SampleStream, list_inputs
from cutline.inference.jobs.ray_backend import (
    create_ray_processor,
    resolve_model_for_workers,
    resolve_worker_device,
)
from cutline.inference.jobs.table_filling import TableFiller
from cutline.inference.loading import load
from cutline.inference.model import Model
from cutline.inference.prompt_template import PromptTemplate
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_value
from cutline.utils.input_guard import guard_inputs, record_model_input
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.utils.resume import Fingerprint
from cutline.utils.serialization import serialize
from cutline.utils.tabular_result import TabularResult

type _Writer = SidecarWriter | XmpWriter


@dataclass(frozen=True)
class CaptionRow:
    """The caption of one image."""

    file_name: str
    """The image's name in its dataset, or its path relative to its directory."""
    caption: str
    """The generated text."""
    confidence: float
    """The geometric mean of the tokens' probabilities, from 0 to 1."""
    truncated: bool
    """Whether generation reached the length limit before the end-of-text token."""
    needs_review: bool = False
    """Whether there are any `review_reasons`."""
    review_reasons: list[str] = field(default_factory=list)
    """Why a person should check the caption, most urgent first."""
    error_probability: float | None = None
    """The probability that the caption is wrong, if the model was calibrated in training."""
    rank: int = 1
    """With `num_captions`, the caption's position among those of its image. 1 is the best."""

    @classmethod
    def from_row(cls, row: Row) -> Self:
        """Build one from a batch job's row."""
        return cls(**{member.name: row[member.name] for member in fields(cls)})


@dataclass(frozen=True)
class CaptionResult(TabularResult):
    """The result of `caption`."""

    _rows_field = "captions"

    captions: list[CaptionRow]
    """The captions in input order. Empty if `keep` is false."""
    skipped: list[SkippedSample]
    """The images and rows that could not be used, with the reasons."""
    count: int
    """The number of captions, including those of a resumed run."""


@guard_inputs()
def caption(
    inputs: Inputs,
    model: StrPath | Model | None = None,
    *,
    output: StrPath | None = None,
    split: str | None = None,
    columns: Mapping[str, Any] | None = None,
    prompt: str | None = None,
    max_tokens: int | None = None,
    num_captions: int = 1,
    prefix: str | None = None,
    banned_words: Sequence[str] = (),
    max_words: int | None = None,
    max_characters: int | None = None,
    alt_text: bool = False,
    txt: bool = False,
    xmp: bool = False,
    endpoint: str | None = None,
    examples: DataSource | None = None,
    num_examples: int = 5,
    concurrency: int = 4,
    beams: int | None = None,
    length_penalty: float = 1.0,
    temperature: float = 0.0,
    top_k: int = 50,
    seed: int = 0,
    keep: bool = True,
    ray: bool = False,
    resume: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    precision: str = "auto",
    reading: Reading | None = None,
    on_caption: Callable[[CaptionRow], None] | None = None,
) -> CaptionResult:
    """Caption every image of `inputs`. An unreadable image is skipped and reported.

    Args:
        inputs: One or more images, directories or datasets. A dataset may be a pandas or Polars
            DataFrame, a `datasets.Dataset`, or a list of images or (image, caption) pairs.
        model: A model directory, a hub ID or a loaded model. By default, a small pretrained model.
            With `endpoint`, the name of the server's model; by default, its only one.
        output: A .jsonl, .json, .csv, .tsv, .xlsx or .parquet file to write. If the only input and
            the output are both spreadsheets, the output is a copy with the blank captions filled.
        split: Caption only this split of a dataset.
        columns: Values of the model's or the prompt's columns, for the images that have none.
        prompt: The prompt for a pretrained model or an endpoint. A placeholder such as `{brand}`
            is replaced by that column of each image's row.
        max_tokens: The maximum number of new tokens. By default, 128 from a pretrained model and
            512 from an endpoint.
        num_captions: The number of distinct captions for each image, up to 32. Each is a row.
        prefix: Text that starts each caption, such as a trigger word.
        banned_words: Words or phrases that no caption may hold, in any letter case.
        max_words: The most words in a caption, which ends on a whole sentence if it can.
        max_characters: The same limit, in characters.
        alt_text: Shorten each caption to at most 125 characters, for screen readers.
        txt: Caption only the images that have no caption file, and write a .txt file beside each.
        xmp: Caption only the images that have no description and no XMP sidecar, and write a
            sidecar beside each.
        endpoint: The URL of an OpenAI-compatible server that writes the captions. The images are
            sent to it. `CUTLINE_ENDPOINT_API_KEY` holds its API key, if it needs one.
        examples: With `endpoint`, a dataset whose captions are examples of the style. By default,
            the captioned images of `inputs` that are not in `split`.
        num_examples: The number of examples in each request, from the most similar images.
        concurrency: The maximum number of simultaneous requests to `endpoint`.
        beams: The beam size; 1 is greedy decoding. By default 3, or 1 for a pretrained model.
        length_penalty: Beam scores are divided by the length to this power.
        temperature: Above 0, sample with this temperature instead of using beam search.
        top_k: Sample from this many most probable tokens.
        seed: The random seed for sampling.
        keep: Return the captions in the result. Pass False to keep memory use constant.
        ray: Run on the running Ray cluster. Inputs may then be in object storage.
        resume: Continue an interrupted run even if `overwrite` is set.
        overwrite: Replace an existing output, and discard an interrupted run unless `resume`.
        device: "auto", "cpu", "cuda", "cuda:N" or "mps".
        precision: "int8", "float", or "auto" for int8 on a CPU and float on a GPU.
        reading: Options for reading a dataset. They also apply to `examples`, and only to it if
            `inputs` are images and directories.
        on_caption: Called with each new caption, in input order.

    Returns:
        The captions, the skipped images and the number of captions.

    Raises:
        CutlineError: If an argument, the model or the output is invalid, if a column is
            missing, if no image is readable, or if an interrupted run used another model or
            other options.
    """
    reading, sources = reading or Reading(), list_inputs(inputs)
    output_path = check_batch_output(output, overwrite, sources)
    if isinstance(model, Model) and (prompt, max_tokens) != (None, None):
        raise CutlineError("With a loaded model, pass prompt and max_tokens to cutline.load().")
    if isinstance(model, Model) and ray:
        raise CutlineError("ray=True requires a model directory, since each worker loads its own.")
    if endpoint is None and examples is not None:
        raise CutlineError(
            f"{format_parameter('examples')} requires {format_parameter('endpoint')}."
        )
    if endpoint is not None and (ray or isinstance(model, Model)):
        conflict = format_parameter("ray", True) if ray else "a loaded model"
        raise CutlineError(f"{format_parameter('endpoint')} cannot be used with {conflict}.")
    if (txt or xmp) and any(map(is_remote, sources)):
        raise CutlineError(
            f"{format_parameter('txt' if txt else 'xmp', True)} cannot write to object storage. "
            f"Use {format_parameter('output')}."
        )
    if txt:
        check_sidecar_output(sources)

    # Load the model. With Ray, the driver loads it on the CPU, only to check and fingerprint it.
    if ray:
        device = resolve_worker_device(device)
        precision = "float" if (device, precision) == ("cuda", "auto") else precision
    load_model = functools.partial(
        load,
        device="cpu" if ray else device,
        precision=precision,
        prompt=prompt,
        max_tokens=max_tokens,
    )
    captioner = model if isinstance(model, Model) else None
    if endpoint is None and model is not None and not isinstance(model, Model):
        captioner = load_model(model)
    model_directory = captioner.directory if captioner else None
    if model_directory:
        record_model_input(model_directory.path)

    # List the images. The default model may need a download, so bad input is rejected first.
    example_reading = reading
    if examples is not None and not split and all(map(_is_image_or_directory, sources)):
        reading = Reading()
    request = ColumnRequest.create(
        captioner.input_columns if captioner else PromptTemplate(prompt or "").columns,
        captioner.checked_columns if captioner else (),
        captioner.caption_column if captioner else None,
        columns or {},
    )
    stream = SampleStream.from_inputs(sources, split, reading, model_directory, ray, request)
    hashes = {}
    if endpoint is not None:
        from cutline.inference.endpoint.model import EndpointModel
        from cutline.inference.endpoint.style_examples import StyleExamples

        server_model = None if model is None else str(model)
        captioner = EndpointModel(endpoint, server_model, prompt, max_tokens, concurrency)
        captioner.examples = StyleExamples.from_sources(
            sources,
            examples,
            stream.iterate_samples() if split else (),
            num_examples,
            DeviceConfig.resolve(device, precision),
            example_reading,
        )
        if not txt and not xmp:  # whose own output becomes examples
            hashes["the set of examples"] = captioner.examples.fingerprint
    captioner = captioner or load_model(None)
    config = captioner.create_generation_config(
        beams=beams,
        length_penalty=length_penalty,
        temperature=temperature,
        top_k=top_k,
        seed=seed,
        num_captions=num_captions,
        prefix=prefix,
        banned_words=banned_words,
        max_words=max_words,
        max_characters=max_characters,
    )
    table = (
        None
        if split
        else TableFiller.from_inputs(sources, stream, output_path, reading, request.caption_column)
    )
    if table:
        stream = SampleStream.from_samples(table.list_blank_samples(), stream.skipped)
    stream = stream.download_missing(reading)

    # Preprocess, encode and generate, a batch at a time, on threads or on Ray workers.
    if ray and not isinstance(model, Model):
        model_name = resolve_model_for_workers(model)
        processor = create_ray_processor(
            lambda: functools.partial(
                generate_rows, load_model(model_name, device=device), config, alt_text
            ),
            device,
        )
    else:
        processor = functools.partial(_caption_samples, captioner, config, alt_text)
    fingerprint = Fingerprint(
        {
            "the model": captioner.fingerprint,
            "an option": hash_value([serialize(config), alt_text, txt, *["xmp"] * xmp]),
            **hashes,
        },
        {"an option": serialize(config) | {"alt_text": alt_text, "txt": txt, "xmp": xmp}},
    )
    writers: list[_Writer] = [*[SidecarWriter()] * txt, *[XmpWriter()] * xmp]
    with open_batch_job(output_path, fingerprint, resume=resume, overwrite=overwrite) as job:
        _run_job(job, stream, processor, writers, on_caption)
        if job.temporary_output and table:
            table.write_copy(job.temporary_output, job.iterate_rows())
            table.log_unmarked_rows(job.iterate_rows())
        else:
            write_result_table(job, config)
        caption_count = log_review_summary(job, config)
        captions = list(map(CaptionRow.from_row, iterate_ranked_rows(job))) if keep else []
    return CaptionResult(captions, job.skipped, caption_count)


def _run_job(
    job: BatchJob,
    stream: SampleStream,
    processor: SampleProcessor,
    writers: Sequence[_Writer],
    on_caption: Callable[[CaptionRow], None] | None,
) -> None:
    """Caption the images, except those for which none of `writers` would write a file."""

    def is_excluded(image: Path) -> bool:
        return all(writer.has_sidecar(image) for writer in writers)

    def write_sidecars(image: Path, row: Row) -> bool:
        captions = [ranked["caption"] for ranked in expand_row(row) if ranked["caption"]]
        written = [writer.write_sidecar(image, captions) for writer in writers if captions]
        return any(written) or not captions

    for sample, row in job.process(
        stream, processor, "Captioning", is_excluded if writers else None
    ):
        if writers:
            job.commit()  # or a kill could leave a sidecar that has no row
            if not write_sidecars(sample.path, row):
                logger.warning("%s shares its sidecar file with another image.", sample.name)
        for ranked in expand_row(row):
            if on_caption:
                on_caption(CaptionRow.from_row(ranked))
    # An interrupted run may have journaled a row without writing its sidecar.
    for row in job.iterate_rows() if writers and job.resumed_count else ():
        write_sidecars(Path(row["path"]), row)
    if job.excluded_count:
        is_xmp = isinstance(writers[-1], XmpWriter)
        existing = "a description or an XMP sidecar" if is_xmp else "a caption file"
        logger.info("%s images already have %s.", f"{job.excluded_count:,}", existing)


def _caption_samples(
    model: Model, config: GenerationConfig, alt_text: bool, samples: Iterable[Sample], count: int
) -> Iterable[Row | PictureError]:
    return generate_rows(model, config, alt_text, map(get_caption_input, samples), count)


def _is_image_or_directory(source: object) -> bool:
    return isinstance(source, str | os.PathLike) and (
        os.path.isdir(source) or is_image_name(os.fspath(source))
    )
