"""The images under review. They are hashed on first use, so that a large collection opens fast."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from cutline.data.dataset import Dataset, Sample
from cutline.data.image_hashing import (
    create_skipped_sample,
    download_missing_images,
    log_skipped_samples,
)
from cutline.data.images import hash_image_file
from cutline.errors import PictureError
from cutline.reviewing.answers import UNDO, Answer, compute_question_id
from cutline.utils.parallel import parallel_map

_HASH_BATCH_SIZE = 64


@dataclass(slots=True, eq=False)
class ReviewImage:
    index: int
    sample: Sample
    content_hash: str | None = None
    """None until `ImageCollection.read_images` has read the file."""
    is_unreadable: bool = False

    def get_content_hash(self) -> str:
        if self.content_hash is None:
            raise PictureError(self.sample.name, "the file is missing or cannot be read")
        return self.content_hash


type MatchedAnswer = tuple[Answer, Sequence[ReviewImage]]


class ImageCollection:
    def __init__(self, dataset: Dataset, allow_private: bool) -> None:
        self.dataset, self._allow_private = dataset, allow_private
        self.items = list(map(ReviewImage, range(len(dataset)), dataset.items))

    def __iter__(self) -> Iterator[ReviewImage]:
        return iter(self.items)

    def read_images(self, images: Iterable[ReviewImage]) -> None:
        """Download and hash those not read yet. An unreadable one is marked, and logged once."""
        unread = [
            image
            for image in dict.fromkeys(images)
            if image.content_hash is None and not image.is_unreadable
        ]
        samples, skipped = download_missing_images(
            [image.sample for image in unread], self._allow_private
        )
        available_ids = set(map(id, samples))

        def hash_batch(batch: Sequence[ReviewImage]) -> None:
            for image in batch:
                if id(image.sample) in available_ids:
                    try:
                        image.content_hash = hash_image_file(image.sample.path)
                    except PictureError as error:
                        skipped.append(create_skipped_sample(image.sample, error))
                image.is_unreadable = image.content_hash is None

        list(parallel_map(hash_batch, itertools.batched(unread, _HASH_BATCH_SIZE)))
        log_skipped_samples(skipped)

    def match_answers(
        self, answers: Sequence[Answer], list_question_ids: Callable[[ReviewImage], Iterable[str]]
    ) -> list[MatchedAnswer]:
        """Pair each answer with its images, of which there are none if it is about other content.

        An answer belongs to the image that it names, if the content is the same. Otherwise, and if
        it has no content hash, it belongs to every image with that content. Only then are all the
        images read. `list_question_ids` gives the current questions about an image.
        """
        names, by_name = {answer.file_name for answer in answers}, defaultdict(list)
        for image in self.items if names else ():
            if image.sample.name in names:
                by_name[image.sample.name].append(image)
        self.read_images(image for images in by_name.values() for image in images)
        matches = [
            [image for image in by_name[answer.file_name] if _is_about(answer, image)]
            for answer in answers
        ]
        if any(
            not (named and answer.content_hash) and answer.mode != UNDO
            for answer, named in zip(answers, matches, strict=True)
        ):
            matches = self._match_by_content(answers, matches, list_question_ids)
        return list(zip(answers, matches, strict=True))

    def _match_by_content(
        self,
        answers: Sequence[Answer],
        named_matches: Sequence[list[ReviewImage]],
        list_question_ids: Callable[[ReviewImage], Iterable[str]],
    ) -> list[list[ReviewImage]]:
        self.read_images(self.items)
        by_hash: dict[str | None, list[ReviewImage]] = defaultdict(list)
        hashes_by_question: dict[str, str] = {}
        for image in self.items:
            if image.content_hash:
                by_hash[image.content_hash].append(image)
                hashes_by_question |= dict.fromkeys(list_question_ids(image), image.content_hash)

        def find_images(answer: Answer, named: list[ReviewImage]) -> list[ReviewImage]:
            if answer.content_hash:
                return named or by_hash[answer.content_hash]
            return by_hash[
                named[0].content_hash if named else hashes_by_question.get(answer.question_id)
            ]

        return list(map(find_images, answers, named_matches))


def _is_about(answer: Answer, image: ReviewImage) -> bool:
    if answer.content_hash or not image.content_hash:
        return bool(answer.content_hash) and answer.content_hash == image.content_hash
    return answer.question_id == compute_question_id(
        answer.mode, image.content_hash, answer.captions
    )
