"""Summary statistics of raters' answers: mean ratings, win rates and agreement."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

import numpy as np
import scipy  # imports scipy.stats, which takes a second, only on first use

from cutline.evaluation.metrics.hash_index import Floats
from cutline.evaluation.metrics.references import METRICS, References
from cutline.evaluation.statistics import compute_krippendorff_alpha, compute_wilson_interval
from cutline.reviewing.answers import COMPARE, QUIZ, RATE, RATINGS, Answer
from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.questions import DATASET_SYSTEM, Question, QuestionSet
from cutline.reviewing.quiz import QuizScore

_REPORTED_METRICS = ("bleu_4", "meteor", "rouge_l", "cider")
_TIE = 0.5

type Judgments = list[tuple[Question, list[float]]]
"""Each answered question with its raters' values: ratings, or 1 for a win of its first system."""


@dataclass(frozen=True)
class Estimate:
    """A system's mean rating, or its win rate against another system."""

    systems: tuple[str, ...]
    """One system for a mean rating. Two for the win rate of the first against the second."""
    value: float
    """The mean over images. A tie counts as half a win."""
    interval: tuple[float, float]
    """The 95% confidence interval, over images."""
    pictures: int
    """The number of images."""


@dataclass(frozen=True)
class RatingSummary:
    """The summary of all ratings, or of all comparisons."""

    answers: int
    """The number of answers."""
    estimates: list[Estimate]
    """One for each system, or for each pair of systems."""
    rater_agreement: float | None
    """Krippendorff's alpha. None if no question has two raters, or if all answers are equal."""
    metric_agreement: dict[str, float]
    """By metric, Kendall's tau-c with the ratings, or the pairwise accuracy on the comparisons."""


@dataclass(frozen=True)
class ReviewResult:
    """The result of `review`."""

    raters: list[str]
    """The raters' names."""
    ratings: RatingSummary | None
    """The summary of the ratings, if there are any."""
    comparisons: RatingSummary | None
    """The summary of the pairwise comparisons, if there are any."""
    corrected: int
    """The number of captions that a rater changed."""
    confirmed: int
    """The number of captions that a rater saved unchanged."""
    other_answers: int
    """The number of answers in the file that are about other images or captions."""
    quiz: list[QuizScore]
    """Each rater's quiz score."""
    unreviewed: int = 0
    """The number of drafts and uncaptioned images that nobody has reviewed."""
    output: Path | None = None
    """The directory that the dataset was written to. None if it was not written."""
    output_error: str | None = None
    """Why the dataset could not be written at the end of the review."""


def summarize_answers(
    questions: QuestionSet,
    answers: Sequence[Answer],
    corrections: CorrectionSet,
    quiz_scores: list[QuizScore],
) -> ReviewResult:
    """`answers` has each rater's last rating, comparison or label for each question."""
    question_ids = {
        question.id
        for mode in (RATE, COMPARE, QUIZ)
        for question in questions.list_identified_questions(mode)
    }
    relevant = [answer for answer in answers if answer.question_id in question_ids]
    by_question = defaultdict(list)
    for answer in relevant:
        by_question[answer.question_id].append(answer)
    reviewed = [entry for entry in corrections.entries if entry.is_reviewed]
    changed_count = sum(entry.is_changed for entry in reviewed)
    raters = {answer.rater for answer in relevant}
    raters.update(answer.rater for entry in reviewed for answer in entry.history)
    return ReviewResult(
        raters=sorted(raters),
        ratings=_summarize_mode(RATE, questions, by_question),
        comparisons=_summarize_mode(COMPARE, questions, by_question),
        corrected=changed_count,
        confirmed=len(reviewed) - changed_count,
        other_answers=len(answers) - len(relevant) + corrections.unmatched_count,
        quiz=quiz_scores,
        unreviewed=sum(entry.reference is None for entry in corrections.list_pending()),
    )


def _summarize_mode(
    mode: str, questions: QuestionSet, answers: Mapping[str, list[Answer]]
) -> RatingSummary | None:
    judgments = [
        (question, [_convert_answer(question, answer) for answer in answers[question.id]])
        for question in questions.list_identified_questions(mode)
        if question.id in answers
    ]
    if not judgments:
        return None
    units = list({question.id: values for question, values in judgments}.values())
    return RatingSummary(
        answers=sum(map(len, units)),
        estimates=_estimate_means(judgments),
        rater_agreement=compute_krippendorff_alpha(units),
        metric_agreement=_compute_metric_agreement(mode, judgments, questions),
    )


def _convert_answer(question: Question, answer: Answer) -> float:
    """A rating is its own value. A comparison is mapped from display order to system order."""
    if question.mode == RATE:
        return float(answer.value)
    position = int(answer.value)
    return float(answer.captions[position - 1] == question.captions[0]) if position else _TIE


def _estimate_means(judgments: Judgments) -> list[Estimate]:
    by_systems: dict[tuple[str, ...], dict[str, list[float]]] = defaultdict(
        lambda: defaultdict(list)
    )
    for question, values in judgments:
        by_systems[question.systems][question.image.get_content_hash()] += values
    estimates = []
    for systems, by_image in sorted(by_systems.items()):
        image_means = list(map(fmean, by_image.values()))
        mean, count = fmean(image_means), len(image_means)
        if len(systems) == 2:
            low, high = compute_wilson_interval(mean, count)
        else:
            margin = (
                scipy.stats.t.ppf(0.975, count - 1) * scipy.stats.sem(image_means)
                if count > 1
                else math.inf
            )
            low, high = max(RATINGS[0], mean - margin), min(RATINGS[-1], mean + margin)
        estimates.append(Estimate(systems, mean, (float(low), float(high)), count))
    return estimates


def _compute_metric_agreement(
    mode: str, judgments: Judgments, questions: QuestionSet
) -> dict[str, float]:
    samples = [image.sample for image in questions.images if image.sample.captions]
    index_by_path = {sample.path: index for index, sample in enumerate(samples)}
    scorable = {
        question.id: (question, fmean(values))
        for question, values in judgments
        if question.image.sample.path in index_by_path and DATASET_SYSTEM not in question.systems
    }.values()
    if not scorable:
        return {}
    references = References([sample.captions for sample in samples])
    scores = references.score(
        [caption for question, _ in scorable for caption in question.captions],
        [
            index_by_path[question.image.sample.path]
            for question, _ in scorable
            for _ in question.captions
        ],
        [name for name in METRICS if name != "cider" or references.has_cider],
    )
    human_scores = np.array([mean for _, mean in scorable])
    compute_agreement = _compute_pairwise_accuracy if mode == COMPARE else _compute_kendall_tau
    return {
        name: agreement
        for name in _REPORTED_METRICS
        if name in scores
        and math.isfinite(agreement := compute_agreement(scores[name], human_scores))
    }


def _compute_kendall_tau(scores: Floats, ratings: Floats) -> float:
    return (
        float(scipy.stats.kendalltau(scores, ratings, variant="c")[0])
        if len(set(scores)) > 1 and len(set(ratings)) > 1
        else math.nan
    )


def _compute_pairwise_accuracy(scores: Floats, win_rates: Floats) -> float:
    """Over the pairs that raters did not tie. `scores` has two per pair; its tie counts 0.5."""
    signs = (np.sign(scores[::2] - scores[1::2]) * np.sign(win_rates - _TIE))[win_rates != _TIE]
    return float((signs.mean() + 1) / 2) if len(signs) else math.nan
