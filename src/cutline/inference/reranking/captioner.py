"""The `FeatureCaptioner` that draws a batch of samples for each image, and keeps the best."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cutline.inference.caption_search import create_caption, select_captions
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.decoding_captioner import DecodingCaptioner
from cutline.inference.generation import GenerationConfig, Hypothesis, sample_tokens
from cutline.inference.model import Caption
from cutline.inference.reranking.reranker import Reranker

_TEMPERATURES = (0.0, *[0.6] * 23)
_TOP_K = 20
_LIKELIHOOD_WEIGHT = 0.1
_SEARCH_FIELDS = ("beams", "length_penalty", "temperature")


def draw_samples(
    captioner: DecodingCaptioner, inputs: CaptionerInputs, seed: int, thread_count: int
) -> list[list[Hypothesis]]:
    """Return each image's samples that end and do not repeat themselves.

    All images get the same noise, so that a small change in the features rarely changes a sample.
    """
    constraints = captioner.constraints
    state = captioner.decoder.prefill(inputs.collate(captioner.tokenizer), thread_count)
    groups = sample_tokens(state, [[seed]] * len(inputs), _TEMPERATURES, _TOP_K, constraints)
    is_repetitive = constraints.is_repetitive or (lambda _: False)
    return [
        [sample for sample in group if sample.is_finished and not is_repetitive(sample.token_ids)]
        for group in groups
    ]


@dataclass(frozen=True)
class RerankingCaptioner:
    captioner: DecodingCaptioner
    reranker: Reranker

    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        """Reranking replaces only the default search, and only where a sample meets `config`."""
        default = GenerationConfig()
        if any(getattr(config, name) != getattr(default, name) for name in _SEARCH_FIELDS):
            return self.captioner.generate_captions(inputs, config, thread_count)
        groups = draw_samples(self.captioner, inputs, config.seed, thread_count)
        captions = self.select_samples(inputs, groups, config)
        if indices := [
            index
            for index, caption in enumerate(captions)
            if caption.truncated or 1 + len(caption.alternatives) < config.caption_count
        ]:
            searched = self.captioner.generate_captions(
                inputs.select(indices), config, thread_count
            )
            for index, caption in zip(indices, searched, strict=True):
                captions[index] = caption
        return captions

    def select_samples(
        self,
        inputs: CaptionerInputs,
        groups: Sequence[Sequence[Hypothesis]],
        config: GenerationConfig,
    ) -> list[Caption]:
        tokenizer = self.captioner.tokenizer
        templates = [[tokenizer.decode(sample.token_ids) for sample in group] for group in groups]
        captions = []
        for group, overlaps, vocabulary in zip(
            groups,
            self.reranker.compute_overlaps(inputs, templates),
            inputs.get_copy_vocabularies(tokenizer),
            strict=True,
        ):
            scores = overlaps + _LIKELIHOOD_WEIGHT * np.log([sample.confidence for sample in group])
            ranked = (group[index] for index in np.argsort(-scores, kind="stable"))
            candidates = map(create_caption, ranked, itertools.repeat(vocabulary.decode))
            captions.append(select_captions(candidates, config))
        return captions
