"""Gives every rater each rating, comparison or quiz question, and records the answers."""

import functools
import threading
from collections.abc import Collection, Iterable, Sequence

from cutline.reviewing.answers import (
    COMPARE,
    QUIZ,
    RATE,
    Answer,
    AnswerFile,
    select_latest_answers,
)
from cutline.reviewing.questions import Question, QuestionSet
from cutline.utils.hashing import hash_value


class AnnotationQueue:
    """A question is addressed by its mode, and its index in `list_questions` of that mode."""

    def __init__(
        self, questions: QuestionSet, answer_file: AnswerFile, answers: Iterable[Answer]
    ) -> None:
        self._images, self._answer_file = questions.images, answer_file
        self._lock = threading.Lock()
        self._answers = [answer for answer in answers if answer.mode in (RATE, COMPARE, QUIZ)]
        self.list_questions = functools.cache(questions.list_askable_questions)

    def list_answers(self) -> list[Answer]:
        return select_latest_answers(self._answers)

    def get_answers(self, rater: str) -> dict[str, Answer]:
        """Return the last answer of `rater` by question id, in the order of the first answers."""
        return {answer.question_id: answer for answer in self._answers if answer.rater == rater}

    def list_answered_indices(self, mode: str, rater: str) -> list[int]:
        indices = {
            question.id: index
            for index, question in enumerate(self.list_questions(mode))
            if question.image.content_hash
        }
        return [indices[key] for key in self.get_answers(rater) if key in indices]

    def list_pending_indices(self, mode: str, rater: str) -> list[int]:
        answers = self.get_answers(rater)
        return [
            index
            for index, question in enumerate(self.list_questions(mode))
            if not question.image.is_unreadable
            and not (question.image.content_hash and question.id in answers)
        ]

    def find_next_index(self, mode: str, rater: str, skipped: Collection[int] = ()) -> int | None:
        """Return the first pending question that is readable and not in `skipped`."""
        answers = self.get_answers(rater)
        for index in self.list_pending_indices(mode, rater):
            if index not in skipped:
                question = self.list_questions(mode)[index]
                self._images.read_images([question.image])
                if question.image.content_hash and question.id not in answers:
                    return index
        return None

    def record_answer(
        self, question: Question, rater: str, captions: Sequence[str], value: int | str
    ) -> None:
        """`captions` are in the order that the page showed, which `value` refers to."""
        if sorted(captions) != sorted(question.captions):
            raise ValueError("captions must be those of the question.")
        self._images.read_images([question.image])
        answer = Answer(
            question.id,
            rater,
            question.mode,
            question.image.sample.name,
            captions,
            value,
            content_hash=question.image.content_hash,
        )
        with self._lock:
            self._answer_file.append([answer])
            self._answers.append(answer)


def get_display_order(question: Question, rater: str) -> list[str]:
    """The captions, shuffled by a hash of the rater and the question, independent of the system."""
    if question.mode == QUIZ:
        return list(question.captions)
    return sorted(question.captions, key=lambda caption: hash_value([rater, question.id, caption]))
