"""ROUGE-L: the F-measure of the longest common subsequence (LCS) of a caption and a reference."""

from collections.abc import Sequence

_BETA = 1.2


def compute_rouge_l(caption: str, references: Sequence[str]) -> float:
    """Combine the maximum precision and the maximum recall over the tokenized `references`."""
    tokens = caption.split(" ") if caption else []
    position_masks: dict[str, int] = {}
    for position, token in enumerate(tokens):
        position_masks[token] = position_masks.get(token, 0) | 1 << position
    full_mask = (1 << len(tokens)) - 1
    precision = recall = 0.0
    for reference in references:
        reference_tokens = reference.split(" ")
        # Bit-parallel LCS: one integer holds a row of the dynamic programming table (Hyyrö, 2004).
        row = full_mask
        for mask in filter(None, map(position_masks.get, reference_tokens)):
            matches = row & mask
            row = (row + matches) | (row - matches)
        if lcs_length := len(tokens) - (row & full_mask).bit_count():
            precision = max(precision, lcs_length / len(tokens))
            recall = max(recall, lcs_length / len(reference_tokens))
    return recall and (1 + _BETA**2) * precision * recall / (recall + _BETA**2 * precision)
