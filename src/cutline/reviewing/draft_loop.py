"""Schedules the background work of a review: drafting, choosing the order, and retraining."""

import heapq
import itertools
import operator
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

from cutline.data.caption_source import HUMAN, MACHINE
from cutline.errors import CutlineError
from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.draft_store import DraftStore, Retraining
from cutline.reviewing.drafts import Draft
from cutline.reviewing.entries import CaptionEntry
from cutline.reviewing.images import ReviewImage
from cutline.reviewing.leases import LeaseTable
from cutline.reviewing.worker import Worker
from cutline.utils.progress import logger
from cutline.utils.serialization import deserialize

IDLE, DRAFTING, ENCODING, TRAINING = "idle", "drafting", "encoding", "training"
MIN_TRAINING_IMAGES = 5

_MAX_TRAINING_IMAGES, _MAX_UNCAPTIONED_ROWS = 1000, 1000
_LOOKAHEAD_COUNT = 6
_POOL_SIZE, _FIRST_POOL_SIZE, _REPRESENTATIVE_COUNT = 500, 64, 200
_ENCODING_BATCH_SIZE, _MAX_DRAFT_BATCH_SIZE, _BATCH_SECONDS = 16, 128, 3.0
_STORED_DRAFT_BATCH_SIZE = 500
_IDLE_TIMEOUT_SECONDS = 300  # then the worker frees its memory


@dataclass(frozen=True)
class LoopStatus:
    activity: str
    undrafted_count: int
    """The number of unreviewed images that the latest model has yet to caption."""
    written_count: int
    """The number of drafts since the review started."""
    retraining: Retraining | None
    error: str | None
    is_paused: bool


class DraftLoop:
    """As a context manager, it calls `run_step` on a thread."""

    def __init__(
        self,
        corrections: CorrectionSet,
        leases: LeaseTable,
        store: DraftStore,
        worker: Worker,
        *,
        model: str | None,
        uses_spread: bool,
    ) -> None:
        """`model` drafts until the first retrain. `uses_spread` puts typical images first."""
        self._corrections, self._leases, self._worker = corrections, leases, worker
        self._store, self._initial_model, self._uses_spread = store, model, uses_spread
        self._retraining = store.read_retraining()
        self._activity, self._batch_size = DRAFTING, 1
        self._undrafted_count = self._written_count = 0
        self._error: str | None = None
        self._is_retrain_requested = self._is_paused = self._is_stopped = False
        self._encoded_images: set[ReviewImage] = set()
        self._ranked_count = 0
        """The number of pool images that the current spread was selected from."""
        self._pool: list[CaptionEntry] = []
        self._wake_event = threading.Event()
        self._thread = threading.Thread(target=self._run, name="drafts", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._is_stopped = True
        while self._thread.is_alive():
            self.wake()
            self._worker.stop()
            self._thread.join(0.1)
        self._worker.stop()

    @property
    def generation(self) -> int:
        return self._retraining.generation if self._retraining else 0

    def get_status(self) -> LoopStatus:
        activity = TRAINING if self._is_retrain_requested else self._activity
        return LoopStatus(
            activity,
            self._undrafted_count,
            self._written_count,
            self._retraining,
            self._error,
            self._is_paused,
        )

    def wake(self) -> None:
        """Look for work, because the queue has changed."""
        self._wake_event.set()

    def resume(self) -> None:
        self._error, self._is_paused = None, False
        self.wake()

    def request_retrain(self) -> None:
        if (count := len(self._select_training_images())) < MIN_TRAINING_IMAGES:
            raise CutlineError(
                f"Review {MIN_TRAINING_IMAGES - count} more first, so that there is enough to "
                "learn from."
            )
        self._is_retrain_requested = True
        self.resume()

    def load_stored_state(self) -> None:
        entries = self._corrections.entries
        drafts = self._store.read_drafts(entries, self.generation)
        for batch in itertools.batched(drafts, _STORED_DRAFT_BATCH_SIZE):
            self._corrections.set_drafts(batch)
        if self._uses_spread:
            self._pool = heapq.nsmallest(
                _POOL_SIZE,
                (entry for entry in entries if entry.reference is None and not entry.is_reviewed),
                operator.attrgetter("random_rank"),
            )

    def run_step(self) -> bool:
        """Do the most urgent piece of work. Return False if there is none."""
        generation = self.generation

        def needs_draft(entry: CaptionEntry) -> bool:
            return entry.needs_draft(generation)

        if self._is_retrain_requested:
            self._retrain()
            return True
        self._undrafted_count = sum(map(needs_draft, self._corrections.list_pending()))
        displayed = [lease.entry for lease in self._leases.list_leases()]
        return (
            self._draft_entries(list(filter(needs_draft, displayed)))
            or self._draft_entries(self._find_entries(needs_draft, _LOOKAHEAD_COUNT))
            or self._rank_pool()
            or self._encode_images()
            or self._draft_entries(self._find_entries(needs_draft))
        )

    def _run(self) -> None:
        self.load_stored_state()
        while not self._is_stopped:
            self._wake_event.clear()
            try:
                if not self._is_paused and self.run_step():
                    continue
            except (CutlineError, OSError) as error:
                self._is_paused = True
                self._report_error(f"Drafting stopped. {error}")
            self._activity = IDLE
            if not self._wake_event.wait(_IDLE_TIMEOUT_SECONDS):
                self._worker.stop()
                self._wake_event.wait()

    def _report_error(self, message: str) -> None:
        if not self._is_stopped:
            self._error = message
            logger.warning("%s", message)

    def _call_worker(self, activity: str, method: str, **arguments: Any) -> Any:
        self._activity = activity
        self._store.create_directory()
        return self._worker.call(method, **arguments)

    def _find_entries(
        self, predicate: Callable[[CaptionEntry], bool], depth: int | None = None
    ) -> list[CaptionEntry]:
        return self._corrections.find_pending(predicate, self._batch_size, depth)

    def _draft_entries(self, entries: Sequence[CaptionEntry]) -> bool:
        if not entries:
            return False
        start_time = time.monotonic()
        rows = self._call_worker(
            DRAFTING,
            "draft_captions",
            model=str(self._store.model_directory) if self._retraining else self._initial_model,
            rows=[self._create_row(entry.image) for entry in entries],
        )
        # A batch lasts a few seconds, so that an image that someone opens never waits for long.
        affordable_size = _BATCH_SECONDS * len(entries) / (time.monotonic() - start_time + 1e-3)
        self._batch_size = max(1, min(int(affordable_size), _MAX_DRAFT_BATCH_SIZE))
        drafts = [
            (entry, deserialize(Draft, row | {"generation": self.generation}))
            for entry, row in zip(entries, rows, strict=True)
        ]
        self._corrections.set_drafts(drafts)
        self._written_count += len(drafts)
        self._store.append_drafts(drafts)
        return True

    def _encode_images(self) -> bool:
        """Cache the features of the reviewed images for a retrain, and of the pool to rank it."""
        reviewed = self._corrections.list_recently_reviewed(_MAX_TRAINING_IMAGES)
        if not self._pool and len(reviewed) < MIN_TRAINING_IMAGES:
            return False
        missing = [
            entry
            for entry in dict.fromkeys([*reviewed, *self._pool])
            if entry.image not in self._encoded_images
        ]
        if batch := missing[:_ENCODING_BATCH_SIZE]:
            readable = self._corrections.select_readable(batch)
            paths = [str(entry.image.sample.path) for entry in readable]
            self._call_worker(ENCODING, "encode_images", paths=paths)
            self._encoded_images.update(entry.image for entry in batch)
        return bool(batch)

    def _rank_pool(self) -> bool:
        """Select the spread whenever the encoded part of the pool has doubled, or is complete."""
        encoded = [entry for entry in self._pool if entry.image in self._encoded_images]
        threshold = min(len(self._pool), max(_FIRST_POOL_SIZE, 2 * self._ranked_count))
        if len(encoded) < threshold or len(encoded) == self._ranked_count:
            return False
        candidates = [entry for entry in encoded if not entry.is_reviewed]
        reviewed = self._corrections.list_recently_reviewed(_MAX_TRAINING_IMAGES)
        indices = self._call_worker(
            ENCODING,
            "select_images",
            candidates=[str(entry.image.sample.path) for entry in candidates],
            captioned=[
                str(entry.image.sample.path)
                for entry in reviewed
                if entry.image in self._encoded_images
            ],
            count=_REPRESENTATIVE_COUNT,
        )
        self._corrections.set_spread([candidates[index] for index in indices])
        self._ranked_count = len(encoded)
        return True

    def _select_training_images(self) -> dict[ReviewImage, list[str]]:
        """Return the checked captions by image. If they are too many, corrections come first."""
        corrections = self._corrections
        reviewed = corrections.list_recently_reviewed(None)
        reviewed.sort(key=lambda entry: entry.caption_source != HUMAN)
        referenced = (image for image in corrections.images if image.sample.captions)
        images: dict[ReviewImage, list[str]] = {}
        for image in itertools.chain((entry.image for entry in reviewed), referenced):
            if len(images) == _MAX_TRAINING_IMAGES:
                break
            captions = corrections.list_captions(image)
            images[image] = [text for text, source in captions if source != MACHINE]
        return images

    def _retrain(self) -> None:
        images = self._select_training_images()
        uncaptioned = [
            entry.image for entry in self._corrections.list_pending() if entry.image not in images
        ]
        self._corrections.images.read_images(images)
        try:
            outcome = self._call_worker(
                TRAINING,
                "train_model",
                rows=[
                    self._create_row(image) | {"captions": images.get(image, [])}
                    for image in [*images, *uncaptioned[:_MAX_UNCAPTIONED_ROWS]]
                ],
                output=str(self._store.model_directory),
            )
            retraining = Retraining(self.generation + 1, image_count=len(images), **outcome)
            entries = self._corrections.entries
            self._store.write_retraining(
                retraining, ((entry, draft) for entry in entries for draft in entry.drafts)
            )
            self._retraining, self._activity, self._batch_size = retraining, DRAFTING, 1
            self._undrafted_count = len(uncaptioned)
        except (CutlineError, OSError) as error:
            self._report_error(f"Retraining failed, so the drafts are unchanged. {error}")
        self._is_retrain_requested = False

    def _create_row(self, image: ReviewImage) -> dict[str, Any]:
        sample = image.sample
        return {"path": str(sample.path), "columns": {**self._empty_columns, **sample.columns}}

    @cached_property
    def _empty_columns(self) -> dict[str, str]:
        """A row that lacks one of the dataset's columns has an empty cell there."""
        return dict.fromkeys(self._corrections.images.dataset.columns, "")
