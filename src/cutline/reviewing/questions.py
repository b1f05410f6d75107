"""The questions that every rater answers: ratings, pairwise comparisons and the quiz."""

import itertools
import random
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Self

from cutline.data.dataset import Dataset, StrPath
from cutline.errors import CutlineError
from cutline.reviewing.answers import COMPARE, CORRECT, QUIZ, RATE, compute_question_id
from cutline.reviewing.drafts import Draft, read_drafts
from cutline.reviewing.images import ImageCollection, ReviewImage
from cutline.utils.hashing import hash_value

DATASET_SYSTEM = "the dataset"
"""The system name of the dataset's reference captions."""


@dataclass(frozen=True)
class Question:
    mode: str
    image: ReviewImage
    systems: tuple[str, ...]
    captions: tuple[str, ...]
    """One for each of `systems`. For a quiz, the classes."""

    @cached_property
    def id(self) -> str:
        """Available once the image is read. Systems with the same caption share one."""
        return compute_question_id(self.mode, self.image.get_content_hash(), self.captions)


@dataclass(frozen=True)
class QuestionSet:
    images: ImageCollection
    systems: Mapping[str, Mapping[Path, Draft]] = field(default_factory=dict)
    """Each system's predictions by image path. Without any, the references are rated."""
    classes: tuple[str, ...] = ()
    """Set for a quiz."""

    @classmethod
    def from_dataset(
        cls,
        dataset: Dataset,
        predictions: Sequence[StrPath] = (),
        split: str | None = None,
        allow_private: bool = False,
    ) -> Self:
        images = ImageCollection(dataset.select_split(split) if split else dataset, allow_private)
        systems = {str(path): read_drafts(Path(path), dataset.items) for path in predictions}
        questions = cls(images, systems)
        if not questions.modes:
            raise CutlineError(f"No image of {dataset.source} has a prediction.")
        return questions

    @property
    def first_predictions(self) -> Mapping[Path, Draft] | None:
        """The predictions to correct. The other systems are only rated and compared."""
        return next(iter(self.systems.values()), None)

    @cached_property
    def modes(self) -> list[str]:
        """The tasks that have a question, with the default first."""
        if self.classes:
            return [QUIZ]
        modes = [mode for mode in (COMPARE, RATE) if next(self._iterate_askable(mode), None)]
        if (predictions := self.first_predictions) is None:
            return [CORRECT, *modes]
        return modes + [CORRECT] * any(image.sample.path in predictions for image in self.images)

    @cached_property
    def fingerprint(self) -> str:
        """A hash of all that determines which question or caption an index refers to."""
        samples = [(image.sample.name, image.sample.captions) for image in self.images]
        predictions = [
            [(path.name, draft.caption) for path, draft in drafts.items()]
            for drafts in self.systems.values()
        ]
        return hash_value([str(self.images.dataset.source), samples, predictions, self.classes])

    def list_askable_questions(self, mode: str) -> list[Question]:
        """Return them in one random order for all raters, so that their answers overlap."""
        questions = list(self._iterate_askable(mode))
        random.Random(0).shuffle(questions)
        return questions

    def list_identified_questions(self, mode: str) -> list[Question]:
        """Return each system's questions about the images that were read, as any answered was."""
        return [
            question
            for image in self.images
            if image.content_hash
            for question in self._create_questions(mode, image)
        ]

    def list_question_ids(self, image: ReviewImage) -> Iterator[str]:
        for mode in (RATE, COMPARE, QUIZ):
            yield from (question.id for question in self._create_questions(mode, image))
        predictions = self._find_predictions(image).values()
        for caption in ("", *image.sample.captions, *predictions):
            yield compute_question_id(CORRECT, image.get_content_hash(), [caption])

    def _iterate_askable(self, mode: str) -> Iterator[Question]:
        """Ask once for systems with the same caption, and compare no caption with itself."""
        for image in self.images if mode != COMPARE or len(self.systems) > 1 else ():
            yield from {
                frozenset(question.captions): question
                for question in self._create_questions(mode, image)
                if len(set(question.captions)) == len(question.captions)
            }.values()

    def _create_questions(self, mode: str, image: ReviewImage) -> list[Question]:
        if self.classes or mode == QUIZ:
            is_quiz = self.classes and mode == QUIZ
            return [Question(QUIZ, image, (), self.classes)] if is_quiz else []
        if not self.systems:
            references = image.sample.captions if mode == RATE else ()
            return [Question(RATE, image, (DATASET_SYSTEM,), (text,)) for text in references]
        captions = self._find_predictions(image)
        return [
            Question(mode, image, systems, tuple(captions[system] for system in systems))
            for systems in itertools.combinations(captions, 2 if mode == COMPARE else 1)
        ]

    def _find_predictions(self, image: ReviewImage) -> dict[str, str]:
        return {
            system: draft.caption
            for system, drafts in self.systems.items()
            if (draft := drafts.get(image.sample.path))
        }
