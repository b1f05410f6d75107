"""The state of every caption under review. A change is on disk before it takes effect."""

import bisect
import itertools
import math
import operator
import random
import threading
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from cutline.reviewing.answers import CORRECT, REPLACE, UNDO, Answer, AnswerFile
from cutline.reviewing.drafts import Draft
from cutline.reviewing.entries import CaptionEntry, get_reference_source, normalize_caption
from cutline.reviewing.images import MatchedAnswer, ReviewImage
from cutline.reviewing.questions import QuestionSet

ACCEPT = "accept"

_RECENT_DRAFT_COUNT = 20

_get_priority = operator.attrgetter("priority")


class ConflictError(Exception):
    """The entry changed after the page loaded it."""


@dataclass(frozen=True)
class Change:
    entry: CaptionEntry
    before: str
    after: str


@dataclass(frozen=True)
class Batch:
    """The entries that one bulk action changed."""

    id: str
    rater: str
    entries: list[CaptionEntry] = field(default_factory=list)

    @property
    def action(self) -> str:
        """`accept` or `replace`."""
        return self.id.partition("-")[0]


class CorrectionSet:
    """Thread-safe. A correction belongs to its image, so it outlasts any change of the drafts."""

    def __init__(
        self, questions: QuestionSet, answer_file: AnswerFile, answers: Iterable[MatchedAnswer]
    ) -> None:
        self.images, self._answer_file = questions.images, answer_file
        self.entries: list[CaptionEntry] = []
        self._entries_by_image: dict[ReviewImage, tuple[CaptionEntry, ...]] = {}
        self.last_answer: Answer | None = None
        self.unmatched_count = 0
        """The number of stored corrections that are about other images or captions."""
        self._lock, self._rng = threading.RLock(), random.Random(0)
        self._batches: dict[str, Batch] = {}
        self._individually_reviewed: dict[CaptionEntry, None] = {}
        """An ordered set, by the time of the first review that was not a bulk action."""
        self._predictions = predictions = questions.first_predictions
        for image in self.images if CORRECT in questions.modes else ():
            if predictions is None:
                for reference in dict.fromkeys(image.sample.captions or [None]):
                    self._add_entry(image, reference)
            elif draft := predictions.get(image.sample.path):
                self._add_entry(image, None).drafts = (draft,)
        self._replay_answers([pair for pair in answers if pair[0].mode in (CORRECT, REPLACE, UNDO)])
        for entry in self.entries:
            entry.priority = entry.compute_priority()
        self._pending = sorted(filter(_is_pending, self.entries), key=_get_priority)

    def list_captions(
        self, image: ReviewImage, excluded: CaptionEntry | None = None
    ) -> list[tuple[str, str]]:
        """Return the current text and source of each caption of `image`, the added one last."""
        entries = {entry.reference: entry for entry in self._entries_by_image.get(image, ())}
        return [
            (entry.text, entry.caption_source)
            if (entry := entries.get(reference))
            else (reference or "", get_reference_source(image.sample))
            for reference in (*image.sample.captions, None)
            if (reference or (None in entries and entries[None].text))
            and not (excluded and excluded.reference == reference)
        ]

    def list_pending(self) -> list[CaptionEntry]:
        """Return the unreviewed entries in order of priority."""
        return list(self._pending)

    def count_pending(self) -> int:
        return len(self._pending)

    def find_pending(
        self, predicate: Callable[[CaptionEntry], bool], count: int, depth: int | None = None
    ) -> list[CaptionEntry]:
        """Return the first `count` readable entries that match, of the first `depth` pending."""
        while entries := list(itertools.islice(filter(predicate, self._pending[:depth]), count)):
            if readable := self.select_readable(entries):
                return readable
        return []

    def select_readable(self, entries: Sequence[CaptionEntry]) -> list[CaptionEntry]:
        """Read the images of `entries`. An entry whose image is unreadable leaves the queue."""
        self.images.read_images(entry.image for entry in entries)
        with self._lock:
            self._requeue([entry for entry in entries if entry.image.is_unreadable])
        return [entry for entry in entries if entry.image.content_hash]

    def list_answered(self, rater: str) -> list[CaptionEntry]:
        with self._lock:
            return [
                entry
                for entry in self._individually_reviewed
                if any(answer.rater == rater for answer in entry.history)
            ]

    def list_recently_reviewed(self, count: int | None) -> list[CaptionEntry]:
        """Return those reviewed one at a time, and then those accepted in bulk, latest first."""
        with self._lock:
            entries = itertools.chain(
                reversed(self._individually_reviewed),
                *(batch.entries for batch in reversed(self._batches.values())),
            )
            reviewed = (entry for entry in entries if entry.is_reviewed)
            return list(dict.fromkeys(itertools.islice(reviewed, count)))

    def count_recent_acceptances(self) -> tuple[int, int]:
        """Return how many of the latest drafts were accepted unchanged, and of how many.

        Bulk actions do not count, since people select only the good drafts for them.
        """
        with self._lock:
            drafted = (
                entry
                for entry in reversed(self._individually_reviewed)
                if entry.reference is None and entry.proposal
            )
            recent = list(itertools.islice(drafted, _RECENT_DRAFT_COUNT))
            return sum(not entry.is_changed for entry in recent), len(recent)

    def find_last_batch(self, rater: str) -> Batch | None:
        with self._lock:
            batches = reversed(self._batches.values())
            return next((batch for batch in batches if batch.rater == rater), None)

    def save_caption(
        self, entry: CaptionEntry, rater: str, proposal: str, text: str, previous_text: str
    ) -> None:
        """Record that `rater` was given `proposal` and saved `text`.

        `previous_text` is the entry's text when the page loaded it. Raises ConflictError if a
        person has changed it since.
        """
        self.select_readable([entry])
        text = normalize_caption(text)
        with self._lock:
            if entry.history and entry.text not in (previous_text, text):
                raise ConflictError
            self._commit([(entry, entry.create_answer(rater, proposal, text, is_review=True))])

    def accept_captions(self, shown: Mapping[CaptionEntry, str], rater: str) -> int:
        """Confirm the text that was `shown` for each unreviewed entry. Return their number."""
        entries, batch_id = self.select_readable(list(shown)), _create_batch_id(ACCEPT)
        with self._lock:
            return self._commit(
                [
                    (entry, entry.create_answer(rater, shown[entry], text, True, batch_id))
                    for entry in entries
                    if (text := normalize_caption(shown[entry]))
                    and not entry.is_reviewed
                    and (not entry.history or entry.text == shown[entry])
                ]
            )

    def apply_changes(self, changes: Sequence[Change], rater: str) -> int:
        """Apply those whose entries still have the text `before`. Return their number."""
        self.select_readable([change.entry for change in changes])
        batch_id = _create_batch_id(REPLACE)
        with self._lock:
            return self._commit(
                [
                    (
                        entry,
                        entry.create_answer(
                            rater, entry.proposal, change.after, entry.is_reviewed, batch_id
                        ),
                    )
                    for change in changes
                    if (entry := change.entry).image.content_hash and entry.text == change.before
                ]
            )

    def undo_batch(self, batch_id: str, rater: str) -> None:
        """Withdraw a bulk action. An entry that was edited since keeps that edit."""
        with self._lock:
            if batch_id in self._batches:
                self._answer_file.append([Answer("", rater, UNDO, "", (), batch_id)])
                self._requeue(self._withdraw_batch(batch_id))

    def set_drafts(self, drafts: Iterable[tuple[CaptionEntry, Draft]]) -> None:
        with self._lock:
            entries = []
            for entry, draft in drafts:
                earlier = [old for old in entry.drafts[:1] if old.generation < draft.generation]
                entry.drafts = (*earlier, draft)
                entries.append(entry)
            self._requeue(entries)

    def set_spread(self, representatives: Sequence[CaptionEntry]) -> None:
        with self._lock:
            previous = [entry for entry in self.entries if entry.spread_rank < math.inf]
            for entry in previous:
                entry.spread_rank = math.inf
            for rank, entry in enumerate(representatives):
                entry.spread_rank = rank
            self._requeue([*previous, *representatives])

    def _add_entry(self, image: ReviewImage, reference: str | None) -> CaptionEntry:
        entry = CaptionEntry(len(self.entries), image, reference, self._rng.random())
        self.entries.append(entry)
        self._entries_by_image[image] = (*self._entries_by_image.get(image, ()), entry)
        return entry

    def _replay_answers(self, answers: Sequence[MatchedAnswer]) -> None:
        by_key = {(entry.image, entry.reference): entry for entry in self.entries if answers}
        unmatched_ids = set()
        for answer, images in answers:
            if answer.mode == UNDO:
                self._withdraw_batch(str(answer.value))
            elif not images:
                unmatched_ids.add(answer.question_id)
            for image in images:
                key = image, self._find_reference(answer, image)
                if key[1] is not None and key[1] not in image.sample.captions:
                    unmatched_ids.add(answer.question_id)
                else:
                    by_key[key] = by_key.get(key) or self._add_entry(*key)
                    self._apply_answer(by_key[key], answer)
        self.unmatched_count = len(unmatched_ids)

    def _find_reference(self, answer: Answer, image: ReviewImage) -> str | None:
        """An answer without a content hash does not say whether its caption was a draft."""
        if answer.content_hash:
            return answer.reference
        [caption], prediction = answer.captions, (self._predictions or {}).get(image.sample.path)
        is_prediction = prediction is not None and prediction.caption == caption
        return caption if caption in image.sample.captions and not is_prediction else None

    def _commit(self, pairs: Sequence[tuple[CaptionEntry, Answer]]) -> int:
        if pairs:
            self._answer_file.append(answer for _, answer in pairs)
        for entry, answer in pairs:
            self._apply_answer(entry, answer)
        self._requeue([entry for entry, _ in pairs])
        return len(pairs)

    def _apply_answer(self, entry: CaptionEntry, answer: Answer) -> None:
        entry.history, self.last_answer = (*entry.history, answer), answer
        if batch_id := answer.batch_id:
            self._batches.setdefault(batch_id, Batch(batch_id, answer.rater)).entries.append(entry)
        else:
            self._individually_reviewed[entry] = None

    def _withdraw_batch(self, batch_id: str) -> list[CaptionEntry]:
        entries = batch.entries if (batch := self._batches.pop(batch_id, None)) else []
        for entry in entries:
            entry.history = tuple(answer for answer in entry.history if answer.batch_id != batch_id)
        return entries

    def _requeue(self, entries: Iterable[CaptionEntry]) -> None:
        for entry in entries:
            index = bisect.bisect_left(self._pending, entry.priority, key=_get_priority)
            if index < len(self._pending) and self._pending[index] is entry:
                del self._pending[index]
            entry.priority = entry.compute_priority()
            if _is_pending(entry):
                bisect.insort(self._pending, entry, key=_get_priority)


def _is_pending(entry: CaptionEntry) -> bool:
    return not entry.is_reviewed and not entry.image.is_unreadable


def _create_batch_id(action: str) -> str:
    return f"{action}-{uuid.uuid4().hex[:12]}"
