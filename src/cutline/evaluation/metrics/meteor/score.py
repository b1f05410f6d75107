"""METEOR's sufficient statistics from an alignment, and its score from those statistics."""

from collections.abc import Sequence

import numpy as np

from cutline.evaluation.metrics.hash_index import Floats, Ints, sum_by_group
from cutline.evaluation.metrics.meteor.alignment import align_matches
from cutline.evaluation.metrics.meteor.matches import Matcher
from cutline.evaluation.metrics.meteor.normalization import normalize_line
from cutline.evaluation.metrics.meteor.tables import load_tables
from cutline.evaluation.metrics.ngrams import Pairs, Sentences

_MATCH_TYPE_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6, 0.6])
_ALPHA, _BETA, _GAMMA, _DELTA = 0.85, 0.2, 0.6, 0.75


class MeteorReferences:
    """The references, normalized and indexed for METEOR."""

    def __init__(self, lines: Sequence[str], image_indices: Ints) -> None:
        self._sentences = Sentences(list(map(normalize_line, lines)))
        self._matcher = Matcher(self._sentences, image_indices)
        self._token_weights = _sum_token_weights(self._sentences)

    def compute_statistics(self, lines: Sequence[str], pairs: Pairs) -> Floats:
        """Each caption's statistics against its best-scoring reference, [captions, 6]."""
        captions, references = Sentences(list(map(normalize_line, lines))), self._sentences
        matches = self._matcher.find_matches(captions, pairs)
        aligned, chunk_counts = align_matches(matches, captions, references, pairs)

        columns, matched_counts = [], np.zeros(len(pairs))
        pair_indices = matches.pair_indices[aligned]
        type_weights = _MATCH_TYPE_WEIGHTS[matches.match_types[aligned]]
        for (cumulative_weights, sentence_weights), spans, sentence_indices in (
            (_sum_token_weights(captions), matches.caption[aligned], pairs.caption_indices),
            (self._token_weights, matches.reference[aligned], pairs.reference_indices),
        ):
            weights = (
                cumulative_weights[spans.starts + spans.lengths] - cumulative_weights[spans.starts]
            )
            columns += [
                sum_by_group(pair_indices, weights * type_weights, len(pairs)),
                sentence_weights[sentence_indices],
            ]
            matched_counts += sum_by_group(pair_indices, spans.lengths, len(pairs))
        token_counts = (
            captions.lengths[pairs.caption_indices] + references.lengths[pairs.reference_indices]
        )
        is_perfect = (matched_counts == token_counts) & (chunk_counts == 1)
        rows = np.column_stack([*columns, matched_counts / 2, chunk_counts * ~is_perfect])
        # Rounding makes the first of two equal references win, whatever the summation order.
        return rows[
            np.lexsort((-compute_meteor(rows).round(12), pairs.caption_indices))[pairs.starts]
        ]


def compute_meteor(statistics: Floats) -> Floats:
    """METEOR from sufficient statistics: [..., 6] -> [...]."""
    (
        caption_matched,
        caption_total,
        reference_matched,
        reference_total,
        matched_count,
        chunk_count,
    ) = np.moveaxis(statistics, -1, 0)
    with np.errstate(divide="ignore", invalid="ignore"):
        f_mean = 1 / (
            (1 - _ALPHA) * caption_total / caption_matched
            + _ALPHA * reference_total / reference_matched
        )
        fragmentation_penalty = _GAMMA * (chunk_count / matched_count) ** _BETA
        return np.asarray(np.nan_to_num(f_mean * (1 - fragmentation_penalty)))


def _sum_token_weights(sentences: Sentences) -> tuple[Floats, Floats]:
    """The cumulative weight [tokens + 1], and each sentence's total. Function words weigh less."""
    function_words = load_tables().function_words
    weights = np.array(
        [1 - _DELTA if word in function_words else _DELTA for word in sentences.vocabulary]
    )[sentences.token_ids]
    totals = sum_by_group(sentences.sentence_indices, weights, len(sentences.lengths))
    return np.append(0, np.cumsum(weights)), totals
