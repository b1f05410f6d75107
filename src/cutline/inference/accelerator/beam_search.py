"""Beam search in tensors of fixed shape, with no copy to the host for each token.

It gives the hypotheses of `generation.run_beam_search`, except that it cannot judge their text.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.inference.generation import (
    REPEATED_NGRAM_PENALTY,
    DecodingConstraints,
    GenerationConfig,
    Hypothesis,
    count_candidates,
)
from cutline.inference.torch_backend import StepwiseDecoder
from cutline.models.decoder_state import (
    DecoderCache,
    DecoderContext,
    DecoderInputs,
    copy_arrays,
    map_arrays,
)
from cutline.models.pointer_generator import MATCH_HISTORY_LENGTH, fold_match_history
from cutline.models.static_cache import StaticCache
from cutline.utils.cuda_graphs import ReplayedCall

_STEPS_PER_STOP_CHECK = 4  # a check waits for the device


class DeviceBeamSearch:
    """The buffers and graphs for inputs of one shape. Every update is in place."""

    def __init__(
        self,
        decoder: StepwiseDecoder,
        inputs: DecoderInputs[Tensor],
        config: GenerationConfig,
        constraints: DecodingConstraints,
    ) -> None:
        """`inputs` is an example on the device."""
        self._config, self._constraints = config, constraints
        self._k = count_candidates(config.beams, constraints)
        self._inputs: DecoderInputs[Tensor] = map_arrays(Tensor.clone, inputs)
        image_count, device = len(inputs.features), inputs.features.device
        beams, max_length = (image_count, config.beams), constraints.max_length
        self._context: DecoderContext[Tensor] = map_arrays(
            lambda row: row.new_empty(image_count, *row.shape[1:]),
            decoder.prefill_cache(map_arrays(lambda rows: rows[:1], inputs)),
        )
        self._cache = StaticCache(
            self._context.layers, inputs.prompt is not None, config.beams, max_length
        )
        self._prefill_call = ReplayedCall[None](device)
        self._step_call = ReplayedCall[None](device)
        with device:
            self._matches = None
            if ocr := self._context.ocr:
                self._matches = torch.empty(*beams, MATCH_HISTORY_LENGTH, ocr.embeddings.shape[1])
            # With a static cache, `decode_step` uses its position only to index the OCR matches.
            self._match_position = torch.full((1,), MATCH_HISTORY_LENGTH)
            # Right-aligned and padded with -1, so that the last n-gram has a fixed index.
            self._sequences = torch.empty(*beams, max_length + 1, dtype=torch.int64)
            self._beam_scores = torch.empty(beams)
            self._best_scores = torch.empty(image_count)
            self._finished_counts = torch.empty(image_count, dtype=torch.int64)
            self._is_done = torch.empty(image_count, dtype=torch.bool)
            # For each step: the beams' tokens, their parents, and the parents of finished ones.
            self._links = torch.empty(max_length, 3, *beams, dtype=torch.int64)
            # For each step: the scores of the beams, and of the finished hypotheses or -inf.
            self._scores = torch.empty(max_length, 2, *beams)

    def run(self, decoder: StepwiseDecoder, inputs: DecoderInputs[Tensor]) -> tuple[Tensor, Tensor]:
        """Return the arguments of `list_hypotheses`, on the device."""
        copy_arrays(self._inputs, inputs)
        self._prefill_call.run(lambda: self._prefill(decoder))
        for length in range(1, self._constraints.max_length + 1):
            self._step_call.run(lambda: self._run_step(decoder))
            if length % _STEPS_PER_STOP_CHECK == 0 and self._is_done.all():
                break
        return self._links[:length], self._scores[:length]

    def _prefill(self, decoder: StepwiseDecoder) -> None:
        copy_arrays(self._context, decoder.prefill_cache(self._inputs))
        self._cache.reset(self._context.layers)
        if self._matches is not None:
            self._matches.zero_()
        self._sequences.fill_(-1)
        self._sequences[..., -1].fill_(self._constraints.bos_token_id)
        self._beam_scores.fill_(-torch.inf)
        self._beam_scores[:, 0].zero_()  # the beams are equal at first, so only one competes
        self._best_scores.fill_(-torch.inf)
        self._finished_counts.zero_()
        self._is_done.zero_()

    def _run_step(self, decoder: StepwiseDecoder) -> None:
        beam_count, position = self._config.beams, self._cache.position
        log_probabilities, cache = decoder.decode_step(
            self._sequences[..., -1],
            self._match_position,
            self._context,
            DecoderCache[Any](self._cache, self._matches),
        )
        token_scores, token_ids = self._compute_candidates(log_probabilities)
        scores = (self._beam_scores[..., None] + token_scores).flatten(1)  # [images, beams * k]
        scores, order = scores.sort(dim=1, descending=True, stable=True)
        token_ids, parents = token_ids.flatten(1).gather(1, order), order // self._k

        is_eos = token_ids == self._constraints.eos_token_id
        finished_scores = scores.masked_fill(~is_eos | self._is_done[:, None], -torch.inf)
        finished_scores, finished_parents = finished_scores[:, :beam_count], parents[:, :beam_count]
        selected = is_eos.int().argsort(dim=1, stable=True)[:, :beam_count]
        token_ids, parents = token_ids.gather(1, selected), parents.gather(1, selected)
        self._beam_scores.copy_(scores.masked_fill(is_eos, -torch.inf).gather(1, selected))
        running_scores = self._beam_scores.masked_fill(self._is_done[:, None], -torch.inf)
        links = torch.stack([token_ids, parents, finished_parents])
        self._links.index_copy_(0, position, links[None])
        self._scores.index_copy_(0, position, torch.stack([running_scores, finished_scores])[None])
        self._update_is_done(finished_scores)

        prefixes = self._sequences[..., 1:].take_along_dim(parents[..., None], 1)
        self._sequences.copy_(torch.cat([prefixes, token_ids[..., None]], 2))
        if self._matches is not None and cache.ocr_matches is not None:
            matches = fold_match_history(cache.ocr_matches)
            self._matches.copy_(matches.take_along_dim(parents[..., None, None], 1))
        self._cache.advance(parents)

    def _compute_candidates(self, log_probabilities: Tensor) -> tuple[Tensor, Tensor]:
        """Return the top k next tokens, penalizing empty captions and repeated n-grams."""
        scores, token_ids = log_probabilities.topk(self._k)
        position, size = self._cache.position, self._constraints.no_repeat_ngram_size
        is_empty = (token_ids == self._constraints.eos_token_id) & (position == 0)
        scores = scores.masked_fill(is_empty, -torch.inf)
        if 0 < size < self._constraints.max_length:
            ngrams = self._sequences.unfold(2, size, 1)  # [images, beams, n-grams, size]
            has_prefix = (ngrams[..., :-1] == ngrams[:, :, -1:, 1:]).all(-1)[:, :, None]
            is_repeat = (has_prefix & (ngrams[:, :, None, :, -1] == token_ids[..., None])).any(-1)
            scores = scores - REPEATED_NGRAM_PENALTY * (is_repeat & (position >= size))
        return scores, token_ids

    def _update_is_done(self, finished_scores: Tensor) -> None:
        """An image is done if enough hypotheses have finished and no beam outscores the best."""
        divisor = (self._cache.position + 1.0) ** self._config.length_penalty
        self._best_scores.copy_(self._best_scores.maximum(finished_scores.amax(1) / divisor))
        self._finished_counts.add_(finished_scores.isfinite().sum(1))
        is_done = self._finished_counts >= self._config.beams
        if self._config.beams > 1:
            is_done &= self._best_scores >= self._beam_scores[:, 0] / divisor
        self._is_done.logical_or_(is_done)


def list_hypotheses(links: Tensor, scores: Tensor, length_penalty: float) -> list[list[Hypothesis]]:
    """Return each image's finished hypotheses, best first, and then its last running beams."""
    return [
        _trace_hypotheses(image_links.tolist(), image_scores, length_penalty)
        for image_links, image_scores in zip(
            links.numpy().transpose(2, 1, 0, 3), scores.numpy().transpose(2, 1, 0, 3), strict=True
        )
    ]


def _trace_hypotheses(
    links: list[list[list[int]]], scores: NDArray[np.float32], length_penalty: float
) -> list[Hypothesis]:
    """`links` is [3, steps, beams] and `scores` is [2, steps, beams], for one image."""
    (token_ids, parents, finished_parents), (running_scores, finished_scores) = links, scores

    def trace_tokens(length: int, beam: int) -> list[int]:
        sequence = []
        for step in reversed(range(length)):
            sequence.append(token_ids[step][beam])
            beam = parents[step][beam]
        return sequence[::-1]

    finished = [
        Hypothesis(
            trace_tokens(step, finished_parents[step][rank]),
            float(finished_scores[step, rank]),
            True,
        )
        for step, rank in np.argwhere(np.isfinite(finished_scores)).tolist()
    ]
    length = max(1, int(np.isfinite(running_scores[:, 0]).sum()))
    running = [
        Hypothesis(trace_tokens(length, beam), score, False)
        for beam, score in enumerate(running_scores[length - 1].tolist())
    ]
    finished.sort(key=lambda hypothesis: -hypothesis.compute_score(length_penalty))
    return finished + running
