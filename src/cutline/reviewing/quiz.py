"""The quiz: compares the accuracy of raters and a classifier on the same held-out images."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

import cutline
from cutline.data.dataset import Dataset, Reading, StrPath
from cutline.data.image_hashing import create_skipped_sample, log_skipped_samples
from cutline.errors import PictureError
from cutline.evaluation.statistics import Proportion
from cutline.reviewing.answers import QUIZ, Answer
from cutline.reviewing.images import ImageCollection
from cutline.reviewing.questions import QuestionSet


@dataclass(frozen=True)
class QuizScore:
    """One rater's accuracy beside the classifier's."""

    rater: str
    """The rater's name."""
    person: Proportion
    """The rater's accuracy."""
    machine: Proportion
    """The classifier's accuracy on the images that this rater labeled."""


class Quiz:
    def __init__(
        self, dataset: Dataset, model: StrPath, split: str | None, reading: Reading
    ) -> None:
        self._classifier = cutline.classify.load(model)
        held_out = self._classifier.select_held_out(dataset, split, reading)
        self._true_labels = {id(sample): label for sample, _, label in held_out}
        images = ImageCollection(
            dataset.with_items(sample for sample, _, _ in held_out), reading.allow_private
        )
        for image, (_, content_hash, _) in zip(images, held_out, strict=True):
            image.content_hash = content_hash
        self.questions = QuestionSet(images, classes=tuple(self._classifier.classes))

    def score_raters(self, answers: Sequence[Answer]) -> list[QuizScore]:
        """The classifier runs only on the images that have an answer."""
        answered_ids = {answer.question_id for answer in answers}
        samples = {
            question.id: question.image.sample
            for question in self.questions.list_identified_questions(QUIZ)
            if question.id in answered_ids
        }
        paths, predicted_labels = [sample.path for sample in samples.values()], {}
        for (question_id, sample), result in zip(
            samples.items(), self._classifier.stream_predictions(paths, len(paths)), strict=True
        ):
            if isinstance(result, PictureError):
                log_skipped_samples([create_skipped_sample(sample, result)])
            else:
                predicted_labels[question_id] = result.label
        outcomes = defaultdict(list)  # rater -> [(rater is correct, classifier is correct)]
        for answer in answers:
            if answer.question_id in predicted_labels:
                label = self._true_labels[id(samples[answer.question_id])]
                outcomes[answer.rater].append(
                    (answer.value == label, predicted_labels[answer.question_id] == label)
                )
        return [
            QuizScore(rater, *map(Proportion.from_outcomes, np.array(outcomes[rater]).T))
            for rater in sorted(outcomes)
        ]
