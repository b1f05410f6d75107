"""METEOR's beam search for the best alignment, vectorized over all sentence pairs.

The search advances through the reference. At each position, each beam takes a match that starts
there, or none. Beams are ranked by most tokens covered, then fewest chunks, then least distance.
The Java implementation has two quirks, and its scores depend on both: an inexact match covers half
of its tokens, rounded down; and a match's distance is added to the choices after it, not to itself.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.evaluation.metrics.hash_index import (
    Ints,
    compute_offsets,
    expand_ranges,
    find_run_starts,
    find_unique,
)
from cutline.evaluation.metrics.meteor.matches import EXACT, Matches
from cutline.evaluation.metrics.ngrams import Pairs, Sentences

BEAM_SIZE = 40

# The columns of a beam. _CHUNK_END is the caption position at which the open chunk ends, and
# _NEXT_POSITION is the first reference position that the beam has not consumed.
_COVERAGE, _CHUNKS, _DISTANCE, _CHUNK_END, _NEXT_POSITION = range(5)


def align_matches(
    matches: Matches, captions: Sentences, references: Sentences, pairs: Pairs
) -> tuple[Ints, Ints]:
    """The indices in `matches` of every pair's best alignment, and the chunk counts [pairs]."""
    reference_lengths = references.lengths[pairs.reference_indices]
    caption_lengths = captions.lengths[pairs.caption_indices]
    reference_starts = references.positions[matches.reference.starts]
    caption_starts = captions.positions[matches.caption.starts]

    # A slot is one reference position of one pair.
    slot_offsets = compute_offsets(reference_lengths)
    slots = slot_offsets[matches.pair_indices] + reference_starts
    candidate_counts = np.bincount(slots, minlength=reference_lengths.sum())
    candidate_offsets = compute_offsets(candidate_counts)
    caption_slots = compute_offsets(caption_lengths)[matches.pair_indices] + caption_starts
    is_forced = np.zeros(len(candidate_counts), bool)
    is_forced[slots] = _find_disjoint_spans(
        slots, matches.reference.lengths
    ) & _find_disjoint_spans(caption_slots, matches.caption.lengths)

    # The extra last row, at index -1, represents taking no match.
    coverage_shift = (matches.match_types != EXACT).astype(np.int64)
    match_rows = np.zeros((len(slots) + 1, 5), np.int32)
    match_rows[:-1, _COVERAGE] = (matches.reference.lengths >> coverage_shift) + (
        matches.caption.lengths >> coverage_shift
    )
    match_rows[:-1, _DISTANCE] = np.abs(reference_starts - caption_starts)
    match_rows[:-1, _CHUNK_END] = caption_starts + matches.caption.lengths
    match_rows[:-1, _NEXT_POSITION] = reference_starts + matches.reference.lengths
    choice_starts = np.append(caption_starts, -1)
    masks = _build_token_masks(caption_starts, matches.caption.lengths, int(caption_lengths.max()))

    pair_indices = find_unique(matches.pair_indices)
    beams = np.zeros((len(pair_indices), 5), np.int32)
    used_masks = np.zeros((len(pair_indices), masks.shape[1]), np.uint64)
    chunk_counts = np.zeros(len(reference_lengths), np.int64)
    backpointers: list[tuple[NDArray[Any], NDArray[Any], Ints]] = []
    position = 0
    while len(pair_indices):
        # A final step, past the end of the reference, closes open chunks and selects the winner.
        is_active = reference_lengths[pair_indices] > position
        slot = np.where(is_active, slot_offsets[pair_indices] + position, 0)
        is_free = beams[:, _NEXT_POSITION] <= position
        option_counts = candidate_counts[slot] * (is_active & is_free)
        parents, choices = expand_ranges(
            candidate_offsets[slot], option_counts + ~(is_forced[slot] & is_active)
        )
        choices[choices == (candidate_offsets[slot] + option_counts)[parents]] = -1
        is_allowed = ~(used_masks.take(parents, 0) & masks.take(choices, 0)).any(1)
        parents, choices = parents[is_allowed], choices[is_allowed]

        children, chosen_rows = beams.take(parents, 0), match_rows.take(choices, 0)
        advances, chunk_ends = is_free[parents], children[:, _CHUNK_END]
        children[:, _COVERAGE] += chosen_rows[:, _COVERAGE]
        children[:, _CHUNKS] += advances & (chunk_ends > 0) & (chunk_ends != choice_starts[choices])
        distance_offsets = compute_offsets(chosen_rows[:, _DISTANCE].astype(np.int64))
        children[:, _DISTANCE] += (
            distance_offsets - distance_offsets[find_run_starts(parents)][parents]
        )
        np.copyto(children[:, _CHUNK_END:], chosen_rows[:, _CHUNK_END:], where=advances[:, None])

        pair_indices = pair_indices[parents]
        order = _rank_beams(pair_indices, children)
        bounds = find_run_starts(pair_indices)
        is_finished = ~is_active[parents[bounds]]
        winners = order[bounds[is_finished]]
        chunk_counts[pair_indices[winners]] = children[winners, _CHUNKS]
        beam_sizes = np.minimum(np.diff(bounds, append=len(pair_indices)), BEAM_SIZE)
        survivors = order[expand_ranges(bounds, beam_sizes * ~is_finished)[1]]
        backpointers.append(
            (
                parents[survivors].astype(np.int32),
                choices[survivors].astype(np.int32),
                parents[winners],
            )
        )
        pair_indices, beams = pair_indices[survivors], children.take(survivors, 0)
        used_masks = used_masks.take(parents[survivors], 0) | masks.take(choices[survivors], 0)
        position += 1

    best_choices, best_beams = [np.empty(0, np.int64)], np.empty(0, np.int64)
    for step_parents, step_choices, step_winners in reversed(backpointers):
        best_choices.append(step_choices[best_beams])
        best_beams = np.concatenate([step_parents[best_beams], step_winners])
    aligned = np.concatenate(best_choices)
    return aligned[aligned >= 0], chunk_counts


def _find_disjoint_spans(starts: Ints, lengths: Ints) -> NDArray[np.bool_]:
    """A mask of the spans that overlap no other span. Such a match is always taken."""
    span_indices, positions = expand_ranges(starts, lengths)
    return np.asarray(np.bincount(span_indices, np.bincount(positions)[positions]) == lengths)


def _build_token_masks(starts: Ints, lengths: Ints, max_length: int) -> NDArray[np.uint64]:
    """A bitmask of the caption tokens that each match covers, plus a last row of zeros."""
    masks = np.zeros((len(starts) + 1, max_length // 64 + 1), np.uint64)
    span_indices, positions = expand_ranges(starts, lengths)
    np.add.at(
        masks, (span_indices, positions // 64), np.uint64(1) << (positions % 64).astype(np.uint64)
    )
    return masks


def _rank_beams(pair_indices: Ints, beams: NDArray[np.int32]) -> Ints:
    coverage = beams[:, _COVERAGE]
    key = pair_indices
    for column in (coverage.max() - coverage, beams[:, _CHUNKS], beams[:, _DISTANCE]):
        key = key * (int(column.max()) + 1) + column
    return np.argsort(key, kind="stable")
