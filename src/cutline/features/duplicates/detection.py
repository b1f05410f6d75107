"""Near-duplicate search: embeddings and thumbnails propose pairs, and pixels verify them.

Look-alikes match as aligned thumbnails. Copies are look-alikes that also match at full resolution.
"""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from cutline.data.dataset import Sample
from cutline.data.images import ImageSource, load_square_pixels
from cutline.data.splits import find_connected_components, link_by_value
from cutline.errors import PictureError
from cutline.features.duplicates.alignment import Alignment, align_thumbnails
from cutline.features.image_statistics import ImageStatistics
from cutline.features.similarity import Vectors, find_nearest_pairs, normalize_vectors
from cutline.utils.parallel import parallel_map
from cutline.utils.process_pool import can_use_processes, map_image_files
from cutline.utils.progress import create_progress_bar

if TYPE_CHECKING:
    from cutline.features.duplicates.copy_check import CopyChecker, CopyErrors

type Pair = tuple[int, int]

COMPARISON_SIZE = 128

_MAX_LOOK_ALIKE_DIFFERENCE = 1.3
_MAX_CACHED_THUMBNAILS = 4096
_MAX_COPY_ERROR = 1.25
_MAX_COPY_ERROR_IF_ANNOTATIONS_MATCH = 1.6
_MAX_COPY_ERROR_IF_REFRAMED = 0.75
_THUMBNAIL_WEIGHT = 0.7
_NEIGHBOR_COUNT = 3
_MIN_CANDIDATE_COSINE = 0.68
_MIN_CANDIDATE_COUNT = 600


class ImageComparer:
    """Compares images by their index in `sources`. `sizes` is [images, 2], in pixels."""

    def __init__(self, sources: Sequence[ImageSource], sizes: NDArray[np.float32]) -> None:
        self._sources, self._sizes = sources, sizes
        self.areas = sizes.prod(1)
        self.get_thumbnail = get_thumbnail = functools.lru_cache(_MAX_CACHED_THUMBNAILS)(
            lambda index: load_square_pixels(sources[index], COMPARISON_SIZE)
        )
        self._align = functools.cache(lambda pair: align_thumbnails(*map(get_thumbnail, pair)))

    def measure_difference(self, pair: Pair) -> float:
        """Return the thumbnails' aligned difference, or infinity unless they are look-alikes."""
        difference = self.align_pair(pair).difference
        return difference if difference <= _MAX_LOOK_ALIKE_DIFFERENCE else math.inf

    def select_look_alikes(self, pairs: Sequence[Pair]) -> list[Pair]:
        """Return the `pairs` whose `measure_difference` is finite. The sources must be paths."""
        if not can_use_processes(len(pairs)):
            return list(measure_pairs(self.measure_difference, pairs))
        path_pairs = (tuple(self._sources[index] for index in sorted(pair)) for pair in pairs)
        differences = map_image_files(_compare_files, path_pairs, len(pairs))
        selected = []
        with create_progress_bar("Comparing", len(pairs), "pair") as progress_bar:
            for pair, difference in zip(pairs, differences, strict=True):
                if isinstance(difference, PictureError):
                    raise difference
                selected += [pair] * (difference <= _MAX_LOOK_ALIKE_DIFFERENCE)
                progress_bar.update()
        return selected

    def measure_difference_v1(self, pair: Pair) -> float:
        """Apply the stricter rule of split version 1, which a resumed run must reproduce."""
        difference, size = self.measure_difference(pair), int(self._sizes[list(pair)].min())
        if difference == math.inf or size <= COMPARISON_SIZE:
            return difference
        squares = (load_square_pixels(self._sources[index], min(512, size)) for index in pair)
        return difference if align_thumbnails(*squares).difference < 1.25 else math.inf

    def align_pair(self, pair: Pair) -> Alignment:
        """Align the thumbnails, from the lower index to the higher."""
        return self._align((min(pair), max(pair)))

    def is_reframed(self, pair: Pair) -> bool:
        """Equal in size but not in framing, which suggests two shots rather than a re-encoding."""
        offset = np.abs(self.align_pair(pair).warp - [1, 0]).max()
        return bool(self.areas[pair[0]] == self.areas[pair[1]] and offset > 0.005)

    def measure_errors(self, pair: Pair, limit: float) -> "CopyErrors":
        """Compare an aligned `pair` at the smaller image's resolution, stopping above `limit`."""
        (target, source), warp = sorted(pair), self.align_pair(pair).warp
        if self.areas[target] > self.areas[source]:
            target, source = source, target
            warp = np.stack([1 / warp[:, 0], -warp[:, 1] / warp[:, 0]], axis=1)
        return self._copy_checker.measure_errors(target, source, warp, limit)

    @functools.cached_property
    def _copy_checker(self) -> "CopyChecker":
        from cutline.features.duplicates.copy_check import CopyChecker  # OpenCV is slow to import

        return CopyChecker(self._sources, float(self.areas.max()))


def _compare_files(sources: Sequence[ImageSource]) -> float:
    thumbnails = (load_square_pixels(source, COMPARISON_SIZE) for source in sources)
    return float(align_thumbnails(*thumbnails).difference)


class ImageMatches:
    """Identical files are compared once. All public indices refer to `hashed_samples`."""

    def __init__(
        self,
        hashed_samples: Sequence[tuple[Sample, str]],
        statistics: ImageStatistics,
        embeddings: Vectors,
    ) -> None:
        self._sample_count = len(hashed_samples)
        self._identical_links = link_by_value(content_hash for _, content_hash in hashed_samples)
        repeated = {index for _, index in self._identical_links}
        self._unique_indices = indices = sorted(set(range(self._sample_count)) - repeated)
        self._samples = [hashed_samples[index][0] for index in indices]
        self._vectors = embeddings[indices], statistics.thumbnails[indices]
        self._comparer = ImageComparer(
            [sample.path for sample in self._samples], statistics.sizes[indices]
        )

    @functools.cached_property
    def copy_groups(self) -> list[list[int]]:
        """Images that are identical, or differ only by resizing, compression or a light crop."""
        annotations = [
            sample.captions and (frozenset(sample.captions), frozenset(sample.columns.items()))
            for sample in self._samples
        ]
        return self._collect_groups(link_copies(self._differences, self._comparer, annotations))

    @functools.cached_property
    def look_alike_groups(self) -> list[list[int]]:
        """Images that belong in one split: copies, and those that differ only in fine detail."""
        links = limit_links(len(self._samples), self._differences)
        groups = self._collect_groups(links)
        if len(links) == len(self._differences):
            return groups
        # A link that was cut may have joined two copies.
        pairs = [(group[0], index) for group in groups + self.copy_groups for index in group]
        return collect_groups(self._sample_count, pairs)

    def find_groups_v1(self) -> list[list[int]]:
        """Return the groups of split version 1."""
        return self._collect_groups(
            find_look_alikes(*self._vectors, self._comparer.measure_difference_v1)
        )

    @functools.cached_property
    def _differences(self) -> dict[Pair, float]:
        return find_look_alikes(*self._vectors, self._comparer.measure_difference)

    def _collect_groups(self, links: Iterable[Pair]) -> list[list[int]]:
        sample_links = [
            (self._unique_indices[first], self._unique_indices[second]) for first, second in links
        ]
        return collect_groups(self._sample_count, [*self._identical_links, *sample_links])


def find_look_alikes(
    embeddings: Vectors, thumbnails: Vectors, measure_difference: Callable[[Pair], float]
) -> dict[Pair, float]:
    """Return the nearest-neighbor pairs for which `measure_difference` is finite."""
    vectors = _build_search_vectors(embeddings, thumbnails)
    differences: dict[Pair, float] = {}
    indices = np.arange(len(vectors))
    while len(indices) > 1:
        pairs, cosines = find_nearest_pairs(
            vectors if len(indices) == len(vectors) else vectors[indices], _NEIGHBOR_COUNT
        )
        count = max(_MIN_CANDIDATE_COUNT, np.count_nonzero(cosines > _MIN_CANDIDATE_COSINE))
        candidates = indices[pairs[np.sort(np.argsort(-cosines)[:count])]]
        if not (matches := measure_pairs(measure_difference, map(tuple, candidates.tolist()))):
            break
        differences |= matches
        # Many copies of one image fill each other's neighbor lists and form several components.
        # The next round searches among one representative of each such component.
        indices = np.flatnonzero(
            np.bincount(find_connected_components(len(vectors), differences)) > _NEIGHBOR_COUNT
        )
    return differences


def link_copies(
    look_alikes: Iterable[Pair], comparer: ImageComparer, annotations: Sequence[Hashable]
) -> list[Pair]:
    """Return (original, copy) pairs, where the original is the largest image of its group.

    Equal, non-empty `annotations` allow a slightly larger error. Each copy is verified against
    its original, so a blurred thumbnail that matches two distinct images does not join them.
    """

    def match_annotations(pair: Pair) -> bool:
        return bool(annotations[pair[0]]) and annotations[pair[0]] == annotations[pair[1]]

    @functools.cache
    def measure_error(pair: Pair) -> float:
        if comparer.measure_difference(pair) == math.inf:
            return math.inf
        limit = _MAX_COPY_ERROR
        if match_annotations(pair):
            limit = _MAX_COPY_ERROR_IF_ANNOTATIONS_MATCH
        elif comparer.is_reframed(pair):
            limit = _MAX_COPY_ERROR_IF_REFRAMED
        return error if (error := max(comparer.measure_errors(pair, limit))) <= limit else math.inf

    candidates = set(look_alikes)
    for group in collect_groups(len(annotations), candidates):
        if len(group) > _NEIGHBOR_COUNT:
            proposed = [
                *_propose_by_thumbnail(group, comparer),
                *link_by_value(annotations[index] for index in group),
            ]
            candidates |= {(group[first], group[second]) for first, second in proposed}
    labels = find_connected_components(len(annotations), candidates)
    ordered = sorted(candidates, key=lambda pair: (labels[pair[0]], pair))  # for cache locality
    links = []
    for group in collect_groups(len(annotations), measure_pairs(measure_error, ordered)):
        originals: list[int] = []
        for index in sorted(group, key=lambda index: -comparer.areas[index]):
            matches = [
                original
                for original in originals
                if measure_error((min(original, index), max(original, index))) < math.inf
            ]
            if len(matches) > 1:
                matches = [original for original in matches if match_annotations((original, index))]
            if matches:
                links.append((matches[0], index))
            else:
                originals.append(index)
    return links


def measure_pairs(measure: Callable[[Pair], float], pairs: Iterable[Pair]) -> dict[Pair, float]:
    """Run `measure` on threads, and return the `pairs` whose value is finite."""
    values: dict[Pair, float] = {}
    batches = list(itertools.batched(pairs, 32))
    with create_progress_bar("Comparing", len(batches), "batch") as progress_bar:
        for results in parallel_map(
            lambda batch: [(pair, measure(pair)) for pair in batch], batches
        ):
            values |= {pair: value for pair, value in results if value < math.inf}
            progress_bar.update()
    return values


def collect_groups(image_count: int, links: Iterable[Pair]) -> list[list[int]]:
    """Return the connected components with two or more members, each in ascending order."""
    members = defaultdict(list)
    for index, label in enumerate(find_connected_components(image_count, links)):
        members[label].append(index)
    return [group for group in members.values() if len(group) > 1]


def limit_links(image_count: int, differences: Mapping[Pair, float]) -> list[Pair]:
    """Return the look-alike pairs that a split must keep together.

    A component with over a third of the images is the dataset's template, and keeping it whole
    would leave a split empty. Its closest pairs are linked first, into groups of up to a tenth.
    """
    labels = find_connected_components(image_count, differences)
    component_sizes = np.bincount(labels)
    groups = {index: [index] for index in range(image_count)}
    links = []
    for first, second in sorted(differences, key=differences.__getitem__):
        if component_sizes[labels[first]] > max(4, image_count / 3):
            smaller, larger = sorted((groups[first], groups[second]), key=len)
            if smaller is larger or len(smaller) + len(larger) > max(4, image_count / 10):
                continue
            larger += smaller
            groups |= dict.fromkeys(smaller, larger)
        links.append((first, second))
    return links


def _propose_by_thumbnail(group: Sequence[int], comparer: ImageComparer) -> list[Pair]:
    """Pair each member with its nearest, as positions in `group`.

    This uses the green channel at 64x64, as the 6x6 thumbnails cannot rank look-alikes.
    """
    vectors = np.empty((len(group), (COMPARISON_SIZE // 2) ** 2), np.float32)
    for vector, thumbnail in zip(vectors, parallel_map(comparer.get_thumbnail, group), strict=True):
        vector[:] = sum(
            thumbnail[y::2, x::2, 1].ravel().astype(np.float32) for y in (0, 1) for x in (0, 1)
        )
    vectors -= vectors.mean(0)
    return list(map(tuple, find_nearest_pairs(normalize_vectors(vectors), 1)[0].tolist()))


def _build_search_vectors(embeddings: Vectors, thumbnails: Vectors) -> Vectors:
    """Concatenate both into unit vectors, centered: the dataset's mean says nothing of a pair."""
    thumbnails = thumbnails - thumbnails.mean(0)
    thumbnails -= thumbnails.mean(1, keepdims=True) / 2
    embeddings = normalize_vectors(embeddings)
    embeddings -= embeddings.mean(0)
    embeddings = normalize_vectors(embeddings)
    embeddings *= (1 - _THUMBNAIL_WEIGHT) ** 0.5
    return np.hstack([embeddings, normalize_vectors(thumbnails) * _THUMBNAIL_WEIGHT**0.5])
