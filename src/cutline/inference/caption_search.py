"""From a decoder to `Caption`s that meet the text constraints of a `GenerationConfig`."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from cutline.inference.generation import (
    MAX_BEAMS,
    DecoderState,
    DecodingConstraints,
    GenerationConfig,
    Hypothesis,
    Verdict,
    generate_tokens,
    run_beam_search,
    sample_tokens,
)
from cutline.inference.model import Caption
from cutline.inference.text_constraints import (
    cut_at_clause,
    cut_at_sentence,
    find_sentence_ends,
    normalize_text,
    remove_last_word,
)

type Decode = Callable[[Sequence[int]], str]

_SAMPLES_PER_CAPTION = 3  # some samples are duplicates
_MIN_WORD_CONTINUATION = math.log(0.3)
"""Below this log-probability, a token that extends a banned word only disguises it."""
_MIN_EARLY_ENDING = math.log(0.05)


def generate_captions(
    state: DecoderState,
    seeds: Sequence[int],
    decoders: Sequence[Decode],
    config: GenerationConfig,
    constraints: DecodingConstraints,
) -> list[Caption]:
    """Return a caption for each image. `decoders` turn each image's token ids into its text."""
    if not config.needs_text:
        hypotheses = generate_tokens(state, seeds, config, constraints)
        return list(map(create_caption, hypotheses, decoders))
    guides = [_TextGuide(decode, config, constraints.eos_token_id) for decode in decoders]
    if config.temperature == 0:
        groups = run_beam_search(state, len(seeds), config, constraints, guides)
    else:
        count = config.caption_count
        temperatures = [config.temperature] * min(
            count * _SAMPLES_PER_CAPTION if count > 1 else 1, MAX_BEAMS
        )
        seed_pairs = [(config.seed, seed) for seed in seeds]
        groups = sample_tokens(state, seed_pairs, temperatures, config.top_k, constraints, guides)
    return [guide.select_best(group) for guide, group in zip(guides, groups, strict=True)]


def select_captions(candidates: Iterable[Caption], config: GenerationConfig) -> Caption:
    """Return the first of `candidates` that `config` accepts, with the next as its alternatives.

    A candidate over the length limit loses its last sentences. One whose first sentence is too
    long is cut off, and is the last choice. If every candidate has a banned word, the caption is
    empty and truncated.
    """
    selected: dict[str, Caption] = {}
    fragments = []
    for candidate in candidates:
        if not candidate or config.has_banned_word(candidate):
            continue
        if whole := _keep_whole_sentences(candidate, config):
            selected.setdefault(normalize_text(whole), whole)
            if len(selected) == config.caption_count:
                break
        else:
            fragments.append(candidate)
    for candidate in fragments:
        fragment = candidate.with_text(cut_at_clause(candidate, config.fits_length), truncated=True)
        selected.setdefault(normalize_text(fragment), fragment)
    captions = list(selected.values())[: config.caption_count]
    return _combine_captions(captions or [Caption("", truncated=True)])


def _combine_captions(captions: Sequence[Caption]) -> Caption:
    best = captions[0].with_text(captions[0])
    best.alternatives = captions[1:]
    return best


def _order_samples(first: Caption) -> Caption:
    """Put the most confident sample first. Sorting before selection would favor typical ones."""
    samples = [sample.with_text(sample) for sample in (first, *first.alternatives)]
    return _combine_captions(
        sorted(samples, key=lambda sample: (sample.truncated, -sample.confidence))
    )


def _keep_whole_sentences(caption: Caption, config: GenerationConfig) -> Caption | None:
    if not config.has_length_limit or (config.fits_length(caption) and not caption.truncated):
        return caption
    text = cut_at_sentence(caption, config.fits_length)
    return caption.with_text(text, truncated=False) if text else None


def create_caption(hypothesis: Hypothesis, decode: Decode) -> Caption:
    text = decode(hypothesis.token_ids)
    caption = Caption(text, hypothesis.confidence, not hypothesis.is_finished)
    caption.log_probability = hypothesis.log_probability
    return caption


class _TextGuide:
    """The `SearchGuide` of one image."""

    def __init__(self, decode: Decode, config: GenerationConfig, eos_token_id: int) -> None:
        self._decode, self._config, self._eos_token_id = decode, config, eos_token_id
        self._early_endings: list[Hypothesis] = []
        """Sentences within the length limit that a beam could have ended with."""
        self._distinct_scores: dict[str, float] = {}
        self._counted_count = 0

    def judge_token(self, token_ids: list[int], token_id: int, log_probability: float) -> Verdict:
        config = self._config
        if not config.banned_words:
            return Verdict.ALLOWED
        is_eos, text = token_id == self._eos_token_id, self._decode(token_ids)
        if config.has_banned_word(text) and (is_eos or log_probability < _MIN_WORD_CONTINUATION):
            return Verdict.BANNED
        if is_eos or not config.has_banned_word(text := self._decode([*token_ids, token_id])):
            return Verdict.ALLOWED
        is_complete = config.has_banned_word(remove_last_word(text))
        return Verdict.BANNED if is_complete else Verdict.UNDECIDED

    def observe_token(
        self, token_ids: list[int], token_id: int, log_probability: float, total: float
    ) -> None:
        if not self._config.has_length_limit or log_probability < _MIN_EARLY_ENDING:
            return
        is_eos = token_id == self._eos_token_id
        text = self._decode(token_ids := token_ids if is_eos else [*token_ids, token_id])
        # After a digit, a period may be a decimal point.
        is_sentence = len(text) in find_sentence_ends(text) and not text[-2:-1].isdigit()
        if (is_eos or is_sentence) and self._config.fits_length(text):
            self._early_endings.append(Hypothesis(token_ids, total, True))

    def list_distinct_scores(self, finished: Sequence[Hypothesis]) -> list[float]:
        scores = self._distinct_scores
        for hypothesis in finished[self._counted_count :]:
            caption = create_caption(hypothesis, self._decode)
            if whole := _keep_whole_sentences(caption, self._config):
                score = hypothesis.compute_score(self._config.length_penalty)
                key = normalize_text(whole)
                scores[key] = max(score, scores.get(key, score))
        self._counted_count = len(finished)
        return sorted(scores.values(), reverse=True)

    def is_too_long(self, token_ids: list[int]) -> bool:
        config = self._config
        return config.has_length_limit and not config.fits_length(self._decode(token_ids))

    def select_best(self, hypotheses: Sequence[Hypothesis]) -> Caption:
        config = self._config
        endings = sorted(
            self._early_endings, key=lambda ending: -ending.compute_score(config.length_penalty)
        )
        to_caption = functools.partial(create_caption, decode=self._decode)
        candidates = itertools.chain(hypotheses, endings)
        best = select_captions(map(to_caption, candidates), config)
        return _order_samples(best) if config.temperature else best
