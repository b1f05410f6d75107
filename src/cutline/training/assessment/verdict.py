"""The verdict on a trained model: its held-out score beside baselines, and whether it is usable."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cutline.data.dataset import TRAIN, VALIDATION, Sample
from cutline.data.names import anonymize_image_name
from cutline.evaluation.bootstrap import bootstrap_statistic, compute_interval
from cutline.evaluation.metrics.hash_index import Floats
from cutline.evaluation.metrics.references import References
from cutline.features.encoded_dataset import EncodedDataset
from cutline.features.similarity import normalize_vectors
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Caption
from cutline.models.config import ModelKind
from cutline.tokenization.words import compute_repeating_fraction, split_words
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import CheckpointManager
from cutline.training.results import METRIC_LABELS, Verdict, VerdictSample
from cutline.training.trainer import FitSummary, Trainer

_SAMPLE_COUNT, _RESAMPLE_COUNT, _MAX_NEIGHBOR_CANDIDATES = 3, 1000, 20_000
_MIN_RELIABLE_IMAGES, _MIN_BASELINE_RATIO = 10, 0.9
_MIN_SHUFFLED_LOSS_RATIO, _MIN_SHUFFLED_SCORE_RATIO = 1.01, 1.2
_MAX_EXCESS_REPEATING, _MAX_LONG_EXCESS_REPEATING, _SENTENCE_WORDS = 0.2, 0.5, 12
_MAX_TRUNCATED = 0.25
_RETRIEVAL_NOTICE = (
    "It answers only with training captions, which the model directory holds. Their names, dates "
    "and other details may belong to another image."
)
_MORE_CAPTIONS = {
    "compact": "Add captions, or use the adapter recipe for English and the retrieval recipe for "
    "other languages.",
    "adapter": "Add captions, and check that they describe what their images show.",
    "retrieval": "Add captions: this model can only choose among them.",
}


def find_nearest_captions(train: EncodedDataset, validation: EncodedDataset) -> list[str]:
    """Return, for each validation image, the first caption of the most similar training image."""
    train = train.select(range(min(len(train.samples), _MAX_NEIGHBOR_CANDIDATES)))
    keys, queries = (
        normalize_vectors(encoded.features.stack_pooled_tokens()) for encoded in (train, validation)
    )
    return [train.samples[index].captions[0] for index in (queries @ keys.T).argmax(1)]


@dataclass(frozen=True)
class HeldOutCaptions:
    """The captions that a model and two baselines gave the same validation `samples`."""

    kind: ModelKind
    samples: Sequence[Sample]
    captions: Sequence[Caption]
    untrained_captions: Sequence[str]
    nearest_captions: Sequence[str]
    fit: FitSummary
    has_input_columns: bool = False

    @property
    def shifted_captions(self) -> list[str]:
        """For each image, the model's caption of another."""
        middle = len(self.captions) // 2
        return [*self.captions[middle:], *self.captions[:middle]]

    @cached_property
    def verdict(self) -> Verdict:
        score, nearest_score, untrained_score = (
            float(self.compute_scores(captions).mean())
            for captions in (self.captions, self.nearest_captions, self.untrained_captions)
        )
        faults = [*self.list_warnings(), *self.list_fluency_faults(), *self._list_score_faults()]
        reasons = faults or list(self._list_assurances(score, nearest_score))
        return Verdict(
            usable=not faults,
            reasons=[*reasons, *[_RETRIEVAL_NOTICE] * (self.kind == "retrieval")],
            metric=self._metric,
            score=score,
            nearest_score=nearest_score,
            untrained_score=untrained_score,
            pictures=len(self.samples),
            repeating=compute_repeating_fraction(self.captions),
            samples=[
                VerdictSample(anonymize_image_name(sample.name), str(caption), sample.captions[0])
                for sample, caption in zip(
                    self.samples[:_SAMPLE_COUNT], self.captions, strict=False
                )
            ],
        )

    def list_warnings(self) -> Iterator[str]:
        """Yield the signs that the model ignores the image."""
        distinct_count, fit = len(set(self.captions)), self.fit
        reference_count = len({sample.captions for sample in self.samples})
        if reference_count >= 3 and distinct_count <= max(1, reference_count // 10):
            yield (
                f"{len(self.captions)} validation images got only {distinct_count} distinct "
                f"caption{'s' * (distinct_count > 1)}. Train for longer, or on more images."
            )
        # The columns may hold all that a caption says.
        if fit.validation_loss is None or fit.shuffled_loss is None or self.has_input_columns:
            return
        if fit.shuffled_loss < fit.validation_loss * _MIN_SHUFFLED_LOSS_RATIO:
            yield (
                "The validation loss is no higher with shuffled images, so the model ignores them. "
                "Check that the captions match their images."
            )

    def list_fluency_faults(self) -> Iterator[str]:
        references = [caption for sample in self.samples for caption in sample.captions]
        looping = max(self.fit.looping_fraction or 0, compute_repeating_fraction(self.captions))
        # A long caption has more chances to repeat a trigram, so the limit is for each sentence.
        word_count = np.mean([len(split_words(reference)) for reference in references])
        sentence_count = max(1, word_count / _SENTENCE_WORDS)
        limit = 1 - (1 - _MAX_EXCESS_REPEATING) ** sentence_count
        if looping > compute_repeating_fraction(references) + min(
            limit, _MAX_LONG_EXCESS_REPEATING
        ):
            yield (
                f"{looping:.0%} of its captions repeat themselves unless decoding forbids it, so "
                f"it has not learned their grammar. {_MORE_CAPTIONS[self.kind]}"
            )
        truncated = sum(caption.truncated for caption in self.captions) / len(self.captions)
        if truncated > _MAX_TRUNCATED:
            yield f"{truncated:.0%} of its captions never end. {_MORE_CAPTIONS[self.kind]}"

    def _list_score_faults(self) -> Iterator[str]:
        if len(self.samples) < _MIN_RELIABLE_IMAGES:
            return
        scores, label = self.compute_scores(self.captions), METRIC_LABELS[self._metric]
        for name, captions, advice in (
            (
                "the nearest training image's caption",
                self.nearest_captions,
                _MORE_CAPTIONS[self.kind],
            ),
            (
                "the untrained model",
                self.untrained_captions,
                "Lower training.rate, or add captions.",
            ),
        ):
            baseline = self.compute_scores(captions)
            if _is_significantly_negative(scores - _MIN_BASELINE_RATIO * baseline):
                yield (
                    f"It scores {scores.mean():.2f} {label}, clearly below the "
                    f"{baseline.mean():.2f} of {name}. {advice}"
                )
        shifted = self.shifted_captions
        is_varied = len({sample.captions for sample in self.samples}) > 1
        if (
            is_varied
            and scores.mean() <= _MIN_SHUFFLED_SCORE_RATIO * self.compute_scores(shifted).mean()
        ):
            yield (
                "Its captions suit other images about as well as their own. Check that the "
                "captions describe what their images show."
            )

    def _list_assurances(self, score: float, nearest_score: float) -> Iterator[str]:
        comparison = "above" if score > nearest_score else "no better than"
        yield f"On held-out images it is {comparison} copying the nearest training image's caption."
        if (count := len(self.samples)) < _MIN_RELIABLE_IMAGES:
            yield f"That is measured on only {count}, so read more of its captions."

    @cached_property
    def _references(self) -> References:
        return References([sample.captions for sample in self.samples])

    @property
    def _metric(self) -> str:
        return "cider" if self._references.has_cider else "rouge_l"

    def compute_scores(self, captions: Sequence[str]) -> Floats:
        return self._references.score(list(captions), metrics=[self._metric])[self._metric]


def fit_and_assess(
    trainer: Trainer, checkpoints: CheckpointManager | None, callbacks: Sequence[Callback]
) -> HeldOutCaptions:
    """Create and fit the model, and caption its validation images before and after."""
    trainer.create_model()
    # With no parent, this is how `caption` runs a pretrained model. It is also three times as fast.
    untrained_config = GenerationConfig() if trainer.parent else GenerationConfig(beams=1)
    untrained_captions = trainer.caption_validation_images(untrained_config)
    trainer.fit(checkpoints, callbacks)
    captions = trainer.select_decoding(trainer.caption_validation_images(GenerationConfig()))
    validation = trainer.get_frozen_features(VALIDATION).select(range(len(captions)))
    return HeldOutCaptions(
        trainer.recipe.model.kind,
        validation.samples,
        captions,
        untrained_captions,
        find_nearest_captions(trainer.get_frozen_features(TRAIN), validation),
        trainer.summarize_fit(),
        bool(trainer.data.input_columns),
    )


def _is_significantly_negative(differences: Floats) -> bool:
    means = bootstrap_statistic(
        lambda rows: np.asarray(differences[rows].mean(1)), len(differences), _RESAMPLE_COUNT
    )
    return compute_interval(means)[1] < 0
