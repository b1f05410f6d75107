"""One caption under review: where it came from, what people did to it, and its priority."""

import math
from dataclasses import dataclass

from cutline.data.caption_source import CONFIRMED, HUMAN, MACHINE, list_source_columns
from cutline.data.dataset import Sample
from cutline.inference.review_reasons import compute_review_key
from cutline.reviewing.answers import CORRECT, REPLACE, Answer, compute_question_id
from cutline.reviewing.drafts import Draft
from cutline.reviewing.images import ReviewImage

type Priority = tuple[float, ...]

_UNFLAGGED_KEY = compute_review_key((), None, None)


def normalize_caption(text: str) -> str:
    """Unify line endings, as a browser's text area does, and strip the ends. Nothing else."""
    return text.replace("\r\n", "\n").replace("\r", "\n").strip()


def get_reference_source(sample: Sample) -> str:
    """Return who wrote the captions that `sample` has in the dataset."""
    sources = [sample.columns[name].casefold() for name in list_source_columns(sample.columns)]
    return CONFIRMED if CONFIRMED in sources else HUMAN


@dataclass(slots=True, eq=False)
class CaptionEntry:
    """One of the dataset's captions, or the one caption that the review adds to an image."""

    index: int
    image: ReviewImage
    reference: str | None
    """The dataset's caption. None for the added one, which starts as a draft."""
    random_rank: float
    drafts: tuple[Draft, ...] = ()
    """The first draft, and after a retrain also the latest."""
    history: tuple[Answer, ...] = ()
    """The answers in effect, oldest first."""
    spread_rank: float = math.inf
    """The position among the images that represent the collection best."""
    priority: Priority = ()
    """The value of `compute_priority` that the entry is queued under."""

    @property
    def text(self) -> str:
        if self.history:
            return str(self.history[-1].value)
        return self.reference or (self.drafts[-1].caption if self.drafts else "")

    @property
    def is_reviewed(self) -> bool:
        return bool(self.history) and self.history[-1].mode == CORRECT

    @property
    def proposal(self) -> str:
        """The text that the reviewer was given, or would be given now."""
        return self.reference or (self.history[-1].captions[0] if self.is_reviewed else self.text)

    @property
    def is_changed(self) -> bool:
        return normalize_caption(self.text) != normalize_caption(self.proposal)

    @property
    def review_reasons(self) -> tuple[str, ...]:
        return tuple(self.drafts[-1].review_reasons) if self.drafts else ()

    @property
    def caption_source(self) -> str:
        if self.reference is None and not self.is_reviewed:
            return MACHINE
        if self.is_changed:
            return HUMAN
        return CONFIRMED if self.reference is None else get_reference_source(self.image.sample)

    def needs_draft(self, generation: int) -> bool:
        is_current = self.drafts and self.drafts[-1].generation >= generation
        return self.reference is None and not self.is_reviewed and not is_current

    def compute_priority(self) -> Priority:
        """Sort by flag, then spread, then likely error. The dataset's own captions come last."""
        rank, *doubt = _UNFLAGGED_KEY
        if self.drafts:
            draft = self.drafts[-1]
            rank, *doubt = compute_review_key(
                draft.review_reasons, draft.error_probability, draft.confidence
            )
        is_reference = self.reference is not None
        return is_reference, rank, self.spread_rank, *doubt, self.random_rank, self.index

    def create_answer(
        self, rater: str, proposal: str, text: str, is_review: bool, batch_id: str | None = None
    ) -> Answer:
        """The image must have been read. Without `is_review`, the entry stays unreviewed."""
        content_hash = self.image.get_content_hash()
        return Answer(
            compute_question_id(CORRECT, content_hash, [proposal]),
            rater,
            CORRECT if is_review else REPLACE,
            self.image.sample.name,
            (proposal,),
            text,
            content_hash=content_hash,
            reference=self.reference,
            batch_id=batch_id,
        )
