"""Beam search, greedy decoding and top-k sampling, for any `DecoderState`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError
from cutline.inference.text_constraints import (
    add_prefix,
    contains_phrase,
    count_words,
    normalize_text,
)
from cutline.tokenization.words import has_repetition, split_words
from cutline.utils.parameter_names import format_parameter
from cutline.utils.serialization import Key

TokenIds = NDArray[np.int64]
LogProbabilities = NDArray[np.float32]

MAX_BEAMS = 64
MAX_CAPTIONS = 32
MAX_BANNED_WORDS = 1000
REPEATED_NGRAM_PENALTY = 30.0

_EXTRA_CANDIDATES = 3  # per beam, to replace those that repeat an n-gram
_EXTRA_GUIDED_CANDIDATES = 16  # per beam, to replace the spellings of a banned word


class DecoderState(Protocol):
    """A decoder in the middle of generation for a batch. The backend keeps the large arrays."""

    def compute_top_k(self, token_ids: TokenIds, k: int) -> tuple[LogProbabilities, TokenIds]:
        """Append `token_ids` [images, beams], and return the `k` most probable next tokens.

        The log-probabilities and token ids are each [images, beams, k], in descending order.
        """

    def reorder_cache(self, image_indices: TokenIds, beam_indices: TokenIds) -> None:
        """Keep only `image_indices`, and of each the beams in `beam_indices` [images, beams]."""


@dataclass(frozen=True)
class GenerationConfig:
    """The decoding strategy. `Model.caption` documents the fields."""

    beams: int = 3
    length_penalty: float = 1.0
    temperature: float = 0.0
    top_k: int = 50
    seed: int = 0
    # These are None by default, so that they leave the fingerprint of an interrupted job alone.
    num_captions: Annotated[int | None, Key("num_captions", omit_if_none=True)] = None
    prefix: Annotated[str | None, Key("prefix", omit_if_none=True)] = None
    banned_words: Annotated[tuple[str, ...] | None, Key("banned_words", omit_if_none=True)] = None
    max_words: Annotated[int | None, Key("max_words", omit_if_none=True)] = None
    max_characters: Annotated[int | None, Key("max_characters", omit_if_none=True)] = None

    def __post_init__(self) -> None:
        for name, is_valid, expected in (
            ("beams", 1 <= self.beams <= MAX_BEAMS, f"from 1 to {MAX_BEAMS}"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 1, "1 or more"),
            ("seed", self.seed >= 0, "0 or more"),
            ("num_captions", 1 <= self.caption_count <= MAX_CAPTIONS, f"from 1 to {MAX_CAPTIONS}"),
            ("max_words", self.max_words is None or self.max_words >= 1, "1 or more"),
            (
                "max_characters",
                self.max_characters is None or self.max_characters >= 1,
                "1 or more",
            ),
        ):
            if not is_valid:
                raise CutlineError(
                    f"{format_parameter(name)} must be {expected}, not {getattr(self, name)}."
                )
        if len(banned_words := self.banned_words or ()) > MAX_BANNED_WORDS:
            raise CutlineError(
                f"{format_parameter('banned_words')} has {len(banned_words):,} entries. "
                f"The limit is {MAX_BANNED_WORDS:,}."
            )
        for word in banned_words:
            if normalize_text(word).isspace():
                raise CutlineError(
                    f"{format_parameter('banned_words', [word])} has no letter or digit."
                )
        if not self.fits_length("a"):
            limit = "max_characters" if self.max_words is None else "max_words"
            raise CutlineError(
                f"{format_parameter('prefix', self.prefix)} leaves no room for a caption within "
                f"the length limit. Raise {format_parameter(limit)}."
            )

    @property
    def caption_count(self) -> int:
        return 1 if self.num_captions is None else self.num_captions

    @property
    def has_length_limit(self) -> bool:
        return bool(self.max_words or self.max_characters)

    @property
    def needs_text(self) -> bool:
        """Whether the search has to decode its hypotheses, which `generate_tokens` cannot."""
        return bool(self.banned_words) or self.has_length_limit or self.caption_count > 1

    def has_banned_word(self, text: str) -> bool:
        return contains_phrase(text, self.banned_words or ())

    def fits_length(self, text: str) -> bool:
        """Whether `text`, with the prefix, is within `max_characters` and `max_words`."""
        text = add_prefix(text, self.prefix)
        return len(text) <= (self.max_characters or math.inf) and (
            self.max_words is None or count_words(text) <= self.max_words
        )


@dataclass(frozen=True)
class Hypothesis:
    """A generated sequence, without its BOS and EOS tokens."""

    token_ids: list[int]
    log_probability: float
    is_finished: bool
    """False if it reached the maximum length without an EOS token."""

    @property
    def length(self) -> int:
        return len(self.token_ids) + self.is_finished

    @property
    def confidence(self) -> float:
        """The geometric mean of the token probabilities."""
        return math.exp(self.log_probability / self.length)

    def compute_score(self, length_penalty: float) -> float:
        return float(self.log_probability / self.length**length_penalty)


@dataclass(frozen=True)
class DecodingConstraints:
    """The generation settings that belong to the model and not to a call."""

    bos_token_id: int
    eos_token_id: int
    vocab_size: int
    max_length: int
    no_repeat_ngram_size: int = 0
    """An n-gram of this size may not repeat within a caption. 0 disables the constraint."""
    is_repetitive: Callable[[list[int]], bool] | None = None
    """Beam search avoids the sequences for which this is true. See `create_repetition_check`."""


@runtime_checkable
class SearchingState(Protocol):
    """A `DecoderState` that can also run a whole beam search on its device."""

    def run_beam_search(
        self, config: GenerationConfig, constraints: DecodingConstraints
    ) -> list[list[Hypothesis]]: ...


class Verdict(Enum):
    ALLOWED = auto()
    BANNED = auto()
    UNDECIDED = auto()
    """The text ends with a banned word, which the next token may extend to another word."""


class SearchGuide(Protocol):
    """Judges the hypotheses of one image by their text. `token_ids` exclude BOS."""

    def judge_token(self, token_ids: list[int], token_id: int, log_probability: float) -> Verdict:
        """Decide whether `token_id`, of this `log_probability`, may follow `token_ids`."""

    def observe_token(
        self, token_ids: list[int], token_id: int, log_probability: float, total: float
    ) -> None:
        """Take note of a candidate. `total` is the log-probability of the extended sequence."""

    def list_distinct_scores(self, finished: Sequence[Hypothesis]) -> list[float]:
        """Return the scores of the distinct captions in `finished`, best first."""

    def is_too_long(self, token_ids: list[int]) -> bool:
        """Whether the text is over the length limit."""


def create_repetition_check(decode: Callable[[list[int]], str]) -> Callable[[list[int]], bool]:
    """Find repetition in the words, where token n-grams would miss other spellings and cases."""
    return lambda token_ids: has_repetition(split_words(decode(token_ids)))


def count_candidates(
    beam_count: int, constraints: DecodingConstraints, is_guided: bool = False
) -> int:
    """Return the number of next tokens that beam search considers for each beam."""
    is_constrained = bool(constraints.no_repeat_ngram_size or constraints.is_repetitive)
    extra_count = _EXTRA_CANDIDATES * is_constrained + _EXTRA_GUIDED_CANDIDATES * is_guided
    return min(beam_count + 1 + extra_count, constraints.vocab_size)


def generate_tokens(
    state: DecoderState,
    seeds: Sequence[int],
    config: GenerationConfig,
    constraints: DecodingConstraints,
) -> list[Hypothesis]:
    """Return one hypothesis per image. Per-image `seeds` make sampling independent of the batch."""
    if config.temperature == 0:
        return [best for best, *_ in run_beam_search(state, len(seeds), config, constraints)]
    seed_pairs = [(config.seed, seed) for seed in seeds]
    samples = sample_tokens(state, seed_pairs, [config.temperature], config.top_k, constraints)
    return [hypothesis for (hypothesis,) in samples]


def run_beam_search(
    state: DecoderState,
    image_count: int,
    config: GenerationConfig,
    constraints: DecodingConstraints,
    guides: Sequence[SearchGuide] = (),
) -> list[list[Hypothesis]]:
    """Return each image's finished hypotheses, best first, and then its unfinished ones."""
    if not guides and config.caption_count == 1 and isinstance(state, SearchingState):
        return state.run_beam_search(config, constraints)
    beam_count = max(config.beams, config.caption_count)
    # One more beam follows a banned word that may be the start of a longer word.
    width = beam_count + bool(guides and config.banned_words)
    k = count_candidates(beam_count, constraints, bool(guides))
    unfinished: list[list[Hypothesis]] = [[] for _ in range(image_count)]
    hypotheses: list[list[Hypothesis]] = [[] for _ in range(image_count)]
    active_images = np.arange(image_count)
    sequences = np.full((image_count, 1, 1), constraints.bos_token_id)  # [active, beams, length]
    beam_scores = np.zeros((image_count, 1))
    for length in range(1, constraints.max_length + 1):
        token_scores, token_ids = _compute_candidates(state, sequences, k, constraints)
        token_ids = token_ids.reshape(len(active_images), -1)
        scores = (beam_scores[..., None] + token_scores).reshape(token_ids.shape)
        _penalize_repetition(scores, token_ids, sequences, beam_count, constraints)
        for row, image in enumerate(active_images.tolist() if guides else ()):
            candidates = token_ids[row], token_scores[row].ravel(), scores[row]
            _apply_guide(guides[image], sequences[row], *candidates, beam_count, constraints)
        order = np.argsort(-scores, kind="stable")
        rows = np.arange(len(active_images))[:, None]
        token_ids, scores, parents = token_ids[rows, order], scores[rows, order], order // k

        is_eos = token_ids == constraints.eos_token_id
        for row, rank in np.argwhere((is_eos & np.isfinite(scores))[:, :beam_count]):
            hypotheses[active_images[row]].append(
                Hypothesis(
                    sequences[row, parents[row, rank], 1:].tolist(), float(scores[row, rank]), True
                )
            )
        selected = np.argsort(is_eos, kind="stable")[:, :width]
        parents = parents[rows, selected]
        beam_scores = np.where(is_eos[rows, selected], -np.inf, scores[rows, selected])
        sequences = np.concatenate([sequences[rows, parents], token_ids[rows, selected, None]], 2)

        is_done = np.array(
            [
                _is_guided_search_done(
                    guides[image], hypotheses[image], sequences[row], beam_scores[row], config
                )
                if guides
                else _is_search_done(hypotheses[image], beam_scores[row, 0], length, config)
                for row, image in enumerate(active_images.tolist())
            ]
        )
        for row in np.flatnonzero(is_done | (length == constraints.max_length)).tolist():
            unfinished[active_images[row]] = [
                Hypothesis(sequence[1:], score, False)
                for sequence, score in zip(
                    sequences[row].tolist(), beam_scores[row].tolist(), strict=True
                )
                if math.isfinite(score) or not guides
            ]
        kept = np.flatnonzero(~is_done)
        active_images = active_images[kept]
        sequences, beam_scores = sequences[kept], beam_scores[kept]
        if not len(active_images):
            break
        state.reorder_cache(kept, parents[kept])
    return [
        sorted(finished, key=lambda hypothesis: -hypothesis.compute_score(config.length_penalty))
        + others
        for finished, others in zip(hypotheses, unfinished, strict=True)
    ]


def _apply_guide(
    guide: SearchGuide,
    sequences: TokenIds,
    token_ids: TokenIds,
    token_scores: LogProbabilities,
    scores: NDArray[np.float64],
    beam_count: int,
    constraints: DecodingConstraints,
) -> None:
    """Keep the best allowed candidates of one image [beams * k], and one undecided, in place."""
    k, prefixes = len(token_ids) // len(sequences), sequences[:, 1:].tolist()
    order = np.argsort(-scores, kind="stable")[: np.isfinite(scores).sum()].tolist()
    kept: list[int] = []
    vacancies = {Verdict.ALLOWED: beam_count, Verdict.UNDECIDED: 1, Verdict.BANNED: 0}
    for index in order:
        candidate = prefixes[index // k], int(token_ids[index]), float(token_scores[index])
        guide.observe_token(*candidate, float(scores[index]))
        if vacancies[Verdict.ALLOWED] and vacancies[verdict := guide.judge_token(*candidate)]:
            kept.append(index)
            vacancies[verdict] -= candidate[1] != constraints.eos_token_id
    if not kept:  # every candidate is banned, so each beam ends here
        token_ids[order], kept = constraints.eos_token_id, order
    scores[np.delete(np.arange(len(scores)), kept)] = -np.inf


def _penalize_repetition(
    scores: NDArray[np.float64],
    token_ids: TokenIds,
    sequences: TokenIds,
    beam_count: int,
    constraints: DecodingConstraints,
) -> None:
    """Lower `scores` [images, beams * k] in place, checking only the candidates that could win."""
    if constraints.is_repetitive is None:
        return
    k = token_ids.shape[1] // sequences.shape[1]
    orders = np.argsort(-scores, kind="stable").tolist()
    for row, (order, prefixes) in enumerate(zip(orders, sequences[..., 1:].tolist(), strict=True)):
        accepted_count = 0
        for column in order:
            if (token_id := int(token_ids[row, column])) == constraints.eos_token_id:
                continue
            if constraints.is_repetitive([*prefixes[column // k], token_id]):
                scores[row, column] -= REPEATED_NGRAM_PENALTY
            elif (accepted_count := accepted_count + 1) == beam_count:
                break


def sample_tokens(
    state: DecoderState,
    seeds: Sequence[Sequence[int]],
    temperatures: Sequence[float],
    top_k: int,
    constraints: DecodingConstraints,
    guides: Sequence[SearchGuide] = (),
) -> list[list[Hypothesis]]:
    """Return, for each image, one sample per temperature (Gumbel-max). Temperature 0 is greedy.

    Samples with the same prefix share a beam of `state`, and a finished sample has none.
    """
    k, sample_count = min(max(top_k, 2), constraints.vocab_size), len(temperatures)
    noise_scales = np.array(temperatures)[:, None] * (top_k > 1)
    rngs = [np.random.default_rng(seed) for seed in seeds]
    hypotheses: list[dict[int, Hypothesis]] = [{} for _ in seeds]
    active_images = np.arange(len(seeds))
    sequences = np.full((len(seeds), 1, 1), constraints.bos_token_id)  # [active, beams, length]
    scores = np.zeros((len(seeds), sample_count))
    beams = np.zeros(scores.shape, np.int64)  # the beam of each sample
    is_running = np.ones(scores.shape, bool)
    for length in range(1, constraints.max_length + 1):
        rows = np.arange(len(active_images))[:, None]
        token_scores, token_ids = _compute_candidates(state, sequences, k, constraints)
        token_scores, token_ids = token_scores[rows, beams], token_ids[rows, beams]
        sequences = sequences[rows, beams]  # like those two, now [active, samples, ...]
        noise = np.stack([rngs[image].gumbel(size=(sample_count, k)) for image in active_images])
        noisy_scores = token_scores + noise_scales * noise
        choices = noisy_scores.argmax(-1, keepdims=True)
        next_ids = np.take_along_axis(token_ids, choices, -1)
        for row, sample in np.argwhere(is_running).tolist() if guides else ():
            guide, prefix = guides[active_images[row]], sequences[row, sample, 1:].tolist()
            next_ids[row, sample] = constraints.eos_token_id  # if every candidate is banned
            for choice in np.argsort(-noisy_scores[row, sample], kind="stable"):
                if guide.judge_token(prefix, token_ids[row, sample, choice], 0) is Verdict.ALLOWED:
                    choices[row, sample] = choice
                    next_ids[row, sample] = token_ids[row, sample, choice]
                    break
        sequences = np.concatenate([sequences, next_ids], axis=2)
        scores += np.take_along_axis(token_scores, choices, -1)[..., 0]
        is_eos = sequences[..., -1] == constraints.eos_token_id
        is_ending = is_running & (is_eos | (length == constraints.max_length))
        for row, sample in np.argwhere(is_ending).tolist():
            is_finished = bool(is_eos[row, sample])
            hypotheses[active_images[row]][sample] = Hypothesis(
                sequences[row, sample, 1 : length + 1 - is_finished].tolist(),
                float(scores[row, sample]),
                is_finished,
            )
        is_running &= ~is_eos
        kept = np.flatnonzero(is_running.any(1))
        active_images, scores, is_running = active_images[kept], scores[kept], is_running[kept]
        if not len(active_images):
            break
        first_samples, next_beams = _assign_beams((beams * k + choices[..., 0])[kept], is_running)
        state.reorder_cache(kept, beams[kept[:, None], first_samples])
        sequences, beams = sequences[kept[:, None], first_samples], next_beams
    return [[samples[index] for index in range(sample_count)] for samples in hypotheses]


def _assign_beams(keys: TokenIds, is_running: NDArray[np.bool_]) -> tuple[TokenIds, TokenIds]:
    """Give one beam to each distinct value in `keys` [images, samples] that `is_running`.

    Returns a sample of each beam [images, beams], padded with any, and each sample's beam.
    """
    keys = np.where(is_running, keys, np.take_along_axis(keys, is_running.argmax(1)[:, None], 1))
    is_equal = (keys[:, :, None] == keys[:, None]) & is_running[:, None]
    first_equal = is_equal.argmax(2)
    is_first = first_equal == np.arange(keys.shape[1])
    first_samples = np.argsort(~is_first, kind="stable")[:, : is_first.sum(1).max()]
    return first_samples, np.take_along_axis(is_first.cumsum(1) - 1, first_equal, 1)


def _compute_candidates(
    state: DecoderState, sequences: TokenIds, k: int, constraints: DecodingConstraints
) -> tuple[LogProbabilities, TokenIds]:
    """Return the top `k` next tokens, penalizing empty captions and repeated n-grams."""
    scores, token_ids = state.compute_top_k(sequences[:, :, -1], k)
    if sequences.shape[2] == 1:
        scores = np.where(token_ids == constraints.eos_token_id, -np.inf, scores)
    if 0 < (size := constraints.no_repeat_ngram_size) < sequences.shape[2]:
        scores = scores - REPEATED_NGRAM_PENALTY * _find_repeats(sequences, token_ids, size)
    return scores, token_ids


def _find_repeats(sequences: TokenIds, token_ids: TokenIds, ngram_size: int) -> NDArray[np.bool_]:
    """Mark the `token_ids` [images, beams, k] that complete an n-gram already in `sequences`."""
    ngrams = np.lib.stride_tricks.sliding_window_view(sequences, ngram_size, axis=2)
    suffixes = sequences[:, :, None, sequences.shape[2] - ngram_size + 1 :]
    matches_prefix = (ngrams[..., :-1] == suffixes).all(-1)[:, :, None]
    return np.asarray(
        (matches_prefix & (ngrams[:, :, None, :, -1] == token_ids[..., None])).any(-1)
    )


def _is_guided_search_done(
    guide: SearchGuide,
    finished: list[Hypothesis],
    sequences: TokenIds,
    beam_scores: NDArray[np.float64],
    config: GenerationConfig,
) -> bool:
    """Whether no beam can give a caption, or displace one of the best `config.caption_count`."""
    if all(map(guide.is_too_long, sequences[np.isfinite(beam_scores), 1:].tolist())):
        return True
    scores, count = guide.list_distinct_scores(finished), config.caption_count
    if len(finished) < config.beams or len(scores) < count:
        return False
    best_running_score = beam_scores[0] / (sequences.shape[1] - 1) ** config.length_penalty
    return config.beams == count == 1 or bool(scores[count - 1] >= best_running_score)


def _is_search_done(
    finished: list[Hypothesis], best_beam_score: float, length: int, config: GenerationConfig
) -> bool:
    """Whether `config.beams` hypotheses have finished and no running beam outscores the best."""
    if len(finished) < config.beams:
        return False
    best_score = max(hypothesis.compute_score(config.length_penalty) for hypothesis in finished)
    return config.beams == 1 or bool(best_score >= best_beam_score / length**config.length_penalty)
