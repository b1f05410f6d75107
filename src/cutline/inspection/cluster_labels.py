"""Labels each cluster with the column values and caption words that set it apart."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

from cutline.tokenization.words import split_words

_MAX_VALUES, _MIN_VALUE_FRACTION = 3, 0.5
_MAX_WORDS, _MIN_WORD_FRACTION = 4, 0.3
_MIN_EXCESS_FRACTION, _MAX_VALUE_LENGTH, _MAX_CAPTIONS_PER_IMAGE = 0.2, 40, 5
# A word that most other images have too is grammar or a template, in any language.
_MAX_OUTSIDE_WORD_FRACTION = 0.4


@dataclass(frozen=True)
class ClusterLabel:
    title: str
    """Empty if nothing sets the cluster apart."""
    traits: list[str]
    """The evidence for the title, with the fraction of the images that have each trait."""


def label_clusters(
    labels: Sequence[int], captions: Sequence[Sequence[str]], columns: Mapping[str, Sequence[str]]
) -> list[ClusterLabel]:
    """`labels`, `captions` and each of `columns` have one element for each image."""
    image_values = (
        [
            (name, values[index])
            for name, values in columns.items()
            if 0 < len(values[index]) <= _MAX_VALUE_LENGTH
        ]
        for index in range(len(labels))
    )
    image_words = (
        dict.fromkeys(split_words(" ".join(texts[:_MAX_CAPTIONS_PER_IMAGE]))) for texts in captions
    )
    return list(
        map(
            _create_label,
            _find_distinctive_traits(labels, image_values, _MIN_VALUE_FRACTION, 1),
            _find_distinctive_traits(
                labels, image_words, _MIN_WORD_FRACTION, _MAX_OUTSIDE_WORD_FRACTION
            ),
        )
    )


def _find_distinctive_traits[T](
    labels: Sequence[int],
    image_traits: Iterable[Collection[T]],
    min_fraction: float,
    max_outside_fraction: float,
) -> list[dict[T, float]]:
    """Return each cluster's traits with their fractions, by their excess over the other images."""
    sizes, total_counts = Counter(labels), Counter[T]()
    cluster_counts = [Counter[T]() for _ in range(max(labels) + 1)]
    for label, traits in zip(labels, image_traits, strict=True):
        cluster_counts[label].update(iter(traits))
        total_counts.update(iter(traits))
    clusters = []
    for label, counts in enumerate(cluster_counts):
        excesses = {}
        for trait, count in counts.items():
            fraction = count / sizes[label]
            outside_fraction = (total_counts[trait] - count) / max(1, len(labels) - sizes[label])
            if (
                count >= min(2, sizes[label])
                and fraction >= min_fraction
                and outside_fraction <= min(max_outside_fraction, fraction - _MIN_EXCESS_FRACTION)
            ):
                excesses[trait] = fraction - outside_fraction
        ranked = sorted(excesses, key=excesses.__getitem__, reverse=True)
        clusters.append({trait: counts[trait] / sizes[label] for trait in ranked})
    return clusters


def _create_label(
    value_fractions: Mapping[tuple[str, str], float], word_fractions: Mapping[str, float]
) -> ClusterLabel:
    values = list(value_fractions)[:_MAX_VALUES]
    covered_words = set(split_words(" ".join(value for _, value in values)))
    words = [word for word in word_fractions if word not in covered_words][:_MAX_WORDS]
    # A number or a code means nothing without its column's name.
    names = [value if value[0].isalpha() else f"{name} {value}" for name, value in values]
    traits = [f"{name} is {value} in {value_fractions[name, value]:.0%}" for name, value in values]
    traits += [f"“{word}” in {word_fractions[word]:.0%}" for word in words]
    return ClusterLabel(", ".join(dict.fromkeys([*names, *words])), traits)
