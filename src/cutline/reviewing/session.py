"""Everything that one run of `review` holds, built from its dataset and its answers file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from cutline.reviewing.annotation_queue import AnnotationQueue
from cutline.reviewing.answers import AnswerFile
from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.draft_loop import DraftLoop
from cutline.reviewing.draft_store import DraftStore
from cutline.reviewing.export import DatasetExporter
from cutline.reviewing.leases import LeaseTable
from cutline.reviewing.questions import QuestionSet
from cutline.reviewing.search import is_user_column
from cutline.reviewing.worker import WorkerProcess
from cutline.utils.hashing import hash_value


@dataclass(frozen=True)
class DraftingOptions:
    model: str | None = None
    recipe: str | None = None
    device: str = "auto"


@dataclass(frozen=True)
class ExportOptions:
    directory: Path | None = None
    """By default, one beside the answers file, named after the dataset."""
    overwrite: bool = False
    include_drafts: bool = False
    protected_paths: Sequence[Path] = ()
    """The inputs of the review, which the output may not hold."""


@dataclass(frozen=True)
class ReviewSession:
    questions: QuestionSet
    queue: AnnotationQueue
    corrections: CorrectionSet
    leases: LeaseTable
    exporter: DatasetExporter
    draft_loop: DraftLoop | None
    """None if drafting is off, or if no image needs a draft."""

    @classmethod
    def open(
        cls,
        questions: QuestionSet,
        answer_file: AnswerFile,
        drafting: DraftingOptions | None,
        export: ExportOptions,
    ) -> Self:
        answers, source = answer_file.read(), questions.images.dataset.source.resolve()
        matched = questions.images.match_answers(answers, questions.list_question_ids)
        corrections = CorrectionSet(questions, answer_file, matched)
        leases = LeaseTable(corrections)
        dataset_key = hash_value([str(source), questions.images.dataset.splits])
        exporter = DatasetExporter(
            corrections,
            export.directory or answer_file.path.with_name(f"{source.stem}-reviewed"),
            dataset_key=dataset_key,
            stored_answers=answers,
            input_paths=export.protected_paths,
            overwrite=export.overwrite,
            include_drafts=export.include_drafts,
        )
        draft_loop = None
        if drafting and any(entry.reference is None for entry in corrections.entries):
            # Other predictions, or another first model, start from their own drafts.
            origin = questions.fingerprint if questions.systems else drafting.model
            store = DraftStore(
                answer_file.path.with_name(f"{answer_file.path.stem}-drafts").absolute()
                / hash_value([dataset_key, origin])[:8]
            )
            options = {"recipe": drafting.recipe, "device": drafting.device}
            draft_loop = DraftLoop(
                corrections,
                leases,
                store,
                WorkerProcess(options, store.log_path),
                model=drafting.model,
                # With columns, a spread over the images measured no better than a random order.
                uses_spread=not questions.systems
                and not any(map(is_user_column, questions.images.dataset.columns)),
            )
        queue = AnnotationQueue(questions, answer_file, answers)
        return cls(questions, queue, corrections, leases, exporter, draft_loop)
