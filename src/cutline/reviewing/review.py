"""`review`: drafting, correction and human evaluation of captions, in a browser."""

import contextlib
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from os import PathLike, fspath
from pathlib import Path
from types import FrameType

from cutline.data.dataset import Dataset, Reading, StrPath
from cutline.data.loading import read_dataset
from cutline.errors import CutlineError
from cutline.reviewing.answers import AnswerFile
from cutline.reviewing.questions import QuestionSet
from cutline.reviewing.quiz import Quiz
from cutline.reviewing.server.app import create_app
from cutline.reviewing.session import DraftingOptions, ExportOptions, ReviewSession
from cutline.reviewing.summary import ReviewResult, summarize_answers
from cutline.utils.atomic_io import check_output_file
from cutline.utils.devices import check_device_options
from cutline.utils.input_guard import guard_inputs, record_inputs, record_output
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.web.listener import Listener

# Uvicorn shuts down in order on SIGTERM, and then raises it again. Windows has no SIGHUP.
_SIGNAL_HANDLERS: dict[str, Callable[[int, FrameType | None], object]] = {
    "SIGTERM": signal.default_int_handler,
    "SIGHUP": lambda *_: signal.raise_signal(signal.SIGTERM),
}


@guard_inputs()
def review(
    data: StrPath | Dataset,
    predictions: StrPath | Sequence[StrPath] = (),
    *,
    quiz: StrPath | None = None,
    answers: StrPath = "cutline-answers.jsonl",
    split: str | None = None,
    output: StrPath | None = None,
    include_drafts: bool = False,
    draft: bool = True,
    model: StrPath | None = None,
    recipe: StrPath | None = None,
    device: str = "auto",
    summary: bool = False,
    host: str = "127.0.0.1",
    port: int = 8001,
    overwrite: bool = False,
    reading: Reading | None = None,
) -> ReviewResult:
    """Serve a page on which people correct, rate and compare captions, until interrupted.

    Args:
        data: The dataset whose images are shown.
        predictions: One file of predictions for each system. Without any, the images that have
            no caption are drafted in the background, and the dataset's captions are reviewed.
        quiz: A classifier directory. Raters then classify held-out images, and their accuracy is
            compared with the classifier's.
        answers: The JSON Lines file to append answers to. An existing one is resumed.
        split: The split to review. By default, the whole dataset, or for a quiz its test split.
        output: A directory to write a copy of the dataset to, with the corrections applied.
            A review may replace the output that it wrote earlier.
        include_drafts: Also write the drafts that nobody reviewed, marked as `machine`.
        draft: Whether to run models in the background, to draft captions and to retrain.
        model: The model that writes the drafts until the first retrain. Defaults to the
            pretrained model of `load`.
        recipe: The recipe to retrain with. By default, as in `train`, but no adapter on a CPU.
        device: The device to draft and retrain on: `auto`, `cpu`, `cuda` or `mps`.
        summary: Summarize the existing `answers` without starting the server.
        host: The address to listen on. With a non-loopback address, the logged URL contains a
            generated access key.
        port: The port to listen on. 0 selects a free one.
        overwrite: Replace an `output` that another command or review wrote.
        reading: How to read `data`.

    Returns:
        Mean ratings, win rates, agreement statistics, correction counts and quiz scores.

    Raises:
        CutlineError: An input is invalid, `quiz` is combined with `predictions` or `output`,
            `output` exists, or the port is unavailable.
    """
    predictions = [predictions] if isinstance(predictions, str | PathLike) else predictions
    answer_file, reading = AnswerFile(Path(answers)), reading or Reading()
    check_output_file(answer_file.path, overwrite=True)
    check_device_options(device, "auto")
    if summary and not answer_file.path.exists():
        raise CutlineError(f"{format_parameter('answers', str(answers))} does not exist.")
    if quiz is not None and (predictions or output):
        raise CutlineError(
            f"{format_parameter('quiz')} reviews class labels, so it cannot be combined with "
            f"{format_parameter('predictions')} or {format_parameter('output')}."
        )
    if model is not None and (predictions or quiz is not None or not draft):
        raise CutlineError(
            f"{format_parameter('model')} writes the drafts, so it cannot be combined with "
            f"{format_parameter('predictions')}, {format_parameter('quiz')} or "
            f"{format_parameter('draft', False)}."
        )
    # Comparing the answers file with every image is slow, and its header shows that it is none.
    with guard_inputs():
        dataset = read_dataset(data, reading)
    record_inputs(input_paths := [dataset.source, *dataset.files, *map(Path, predictions)])
    class_quiz = None if quiz is None else Quiz(dataset, quiz, split, reading)
    questions = (
        class_quiz.questions
        if class_quiz
        else QuestionSet.from_dataset(dataset, predictions, split, reading.allow_private)
    )
    input_paths += [answer_file.path, *(sample.path for sample in dataset.items)]
    input_paths += [Path(name) for name in (model, recipe) if name]
    session = ReviewSession.open(
        questions,
        answer_file,
        DraftingOptions(_format_path(model), _format_path(recipe), device) if draft else None,
        ExportOptions(
            None if output is None else Path(output), overwrite, include_drafts, input_paths
        ),
    )
    if output is not None:
        session.exporter.check_directory()
        record_output(Path(output))
    with _interrupt_on_stop_signals():
        if not summary:
            _serve_page(session, answer_file, host, port)
        elif session.draft_loop:
            session.draft_loop.load_stored_state()
        written_directory = output_error = None
        try:
            if output is not None or session.exporter.has_written:
                written_directory = _export_dataset(session)
        except (CutlineError, OSError) as error:
            if summary:
                raise
            output_error = f"{session.exporter.directory} was not written. {error}"
            logger.error("%s", output_error)
    recorded = session.queue.list_answers()
    quiz_scores = class_quiz.score_raters(recorded) if class_quiz else []
    result = summarize_answers(questions, recorded, session.corrections, quiz_scores)
    return replace(result, output=written_directory, output_error=output_error)


def _format_path(path: StrPath | None) -> str | None:
    return None if path is None else fspath(path)


def _serve_page(session: ReviewSession, answer_file: AnswerFile, host: str, port: int) -> None:
    with (
        Listener(host, port) as listener,
        contextlib.suppress(KeyboardInterrupt),
        session.draft_loop or contextlib.nullcontext(),
    ):
        api_key = None if listener.is_loopback else secrets.token_urlsafe(16)
        app = create_app(session, api_key)
        logger.info("Review at %s/%s", listener.url, f"#{api_key}" if api_key else "")
        logger.info("Answers are appended to %s. Ctrl-C ends the review.", answer_file.path)
        listener.run(app)


def _export_dataset(session: ReviewSession) -> Path | None:
    exporter = session.exporter
    if exporter.export_dataset(exporter.include_drafts).counts:
        return exporter.directory
    logger.warning("No image has a caption yet, so %s is not written.", exporter.directory)
    return None


@contextlib.contextmanager
def _interrupt_on_stop_signals() -> Iterator[None]:
    """End the review as Ctrl-C does when the process is terminated, or its terminal is closed."""
    with contextlib.ExitStack() as cleanup:
        if threading.current_thread() is threading.main_thread():
            for name, handler in _SIGNAL_HANDLERS.items():
                number = signal.Signals.__members__.get(name)
                if number and signal.getsignal(number) == signal.SIG_DFL:  # nohup ignores SIGHUP
                    signal.signal(number, handler)
                    cleanup.callback(signal.signal, number, signal.SIG_DFL)
        yield
