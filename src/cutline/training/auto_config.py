"""Data-dependent configuration: the recipe's size tier, and whether and how to use OCR."""

import functools
import itertools
import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from cutline.data.dataset import HashedSamples
from cutline.data.images import load_picture
from cutline.errors import CutlineError
from cutline.models.model_directory import ModelDirectory
from cutline.ocr.caption_overlap import count_quoted_images, find_quoted_lines
from cutline.ocr.line_filter import OcrLineFilter
from cutline.ocr.reader import OcrReader
from cutline.ocr.result import OcrResult
from cutline.training.config import Recipe
from cutline.training.recipe_choice import (
    RecipeChoice,
    choose_recipe,
    follows_template,
    suits_self_critical,
)
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.settings import Overrides
from cutline.training.training_data import TrainingData
from cutline.utils.parallel import catch_image_errors, parallel_map
from cutline.utils.progress import logger

_PROBE_IMAGE_COUNT, _LINE_FILTER_IMAGE_COUNT = 32, 200
_MIN_QUOTED_FRACTION = 0.2
_OCR_IMAGE_SIZES = (480, 640, 800, 960)


class RecipeResolver:
    """Resolves `layers` for `data`. It probes the images at most once, however often it is used."""

    def __init__(
        self, layers: RecipeLayers, data: TrainingData, parent: ModelDirectory | None = None
    ) -> None:
        self._layers, self._data, self._parent = layers, data, parent
        # The samples are sorted by content hash, so the first few are a random sample.
        self._probe_samples = data.fitted_samples[:_PROBE_IMAGE_COUNT]
        self._is_text_quoted = functools.cache(self._detect_quoted_text)

    def resolve(self, overrides: Overrides = (), choice: RecipeChoice | None = None) -> Recipe:
        """Return the recipe with `overrides` applied and `text.read` set to always or never."""
        caption_count = sum(map(len, self._data.expected_train_captions))
        layers = self._layers.with_overrides(overrides)
        layers = layers.with_chosen_kind(choice.kind, choice.variant) if choice else layers
        if self._data.input_columns and layers.resolve(caption_count).model.kind == "compact":
            layers = replace(layers, uses_column_tiers=True)
        recipe = layers.resolve(caption_count)
        if layers.has_template_tiers and follows_template(self._data.expected_train_captions):
            layers = replace(layers, uses_template_tiers=True)
            recipe = layers.resolve(caption_count)
        for column in (*recipe.self_critical.facts, *recipe.invariance.columns):
            self._data.dataset.get_column(column)  # raises if it is missing
        if image_size := self._select_ocr_image_size(recipe):
            return layers.resolve(caption_count, use_ocr=True).with_updates(
                text={"read": "always", "size": image_size}
            )
        return recipe.with_updates(text={"read": "never"})

    def choose_recipe(self, device: str) -> RecipeChoice:
        """Choose the kind of model. `layers` must be those of the compact recipe."""
        recipe = self._layers.resolve(math.inf)
        choice = choose_recipe(
            [self._data.list_templates(sample) for sample, _ in self._data.fitted_samples],
            device,
            recipe.adapter.name,
            lambda: bool(self._select_ocr_image_size(recipe)),
        )
        if (
            choice.kind == "compact"
            and suits_self_critical(self._data.expected_train_captions)
            and not self._data.input_columns
            and "model.refit" not in self._layers.overridden_keys
            and not self._select_ocr_image_size(recipe)
        ):
            reason = f"{choice.reason}. Several captions an image make CIDEr a reliable reward"
            return RecipeChoice("compact", reason, "compact-scst")
        return choice

    def _select_ocr_image_size(self, recipe: Recipe) -> int:
        """Return 0 if the model is not to use OCR."""
        if self._parent:
            return self._parent.config.ocr_image_size
        if recipe.model.kind != "compact":
            return 0
        mode, has_pretrained_tokenizer = (
            recipe.text.read,
            recipe.decoder.name or recipe.vocabulary.name,
        )
        if has_pretrained_tokenizer and mode == "always":
            raise CutlineError(
                "text.read='always' requires a tokenizer trained on the captions. "
                "Set text.read=never, or leave decoder.name and vocabulary.name empty."
            )
        if has_pretrained_tokenizer or mode == "never":
            return 0
        image_size = recipe.text.size or self._native_ocr_image_size
        is_used = mode == "always" or self._is_text_quoted(image_size, recipe.text.recognizer)
        return image_size if is_used else 0

    @functools.cached_property
    def _native_ocr_image_size(self) -> int:
        """The size nearest the median image's: upscaling finds no more text, and costs by area."""

        sizes = parallel_map(
            catch_image_errors(lambda path: max(load_picture(path, _OCR_IMAGE_SIZES[-1]).size)),
            [sample.path for sample, _ in self._probe_samples],
        )
        median_size = statistics.median([size for size in sizes if isinstance(size, int)] or [0])
        return min(_OCR_IMAGE_SIZES, key=lambda size: abs(size - median_size))

    def _detect_quoted_text(self, image_size: int, recognizer: str) -> bool:
        """Return whether enough captions quote the text in their images."""
        reader = OcrReader.from_package(image_size, recognizer)
        results, captions = _read_all_lines(reader, self._probe_samples)
        if is_quoted := count_quoted_images(results, captions) >= max(
            2, _MIN_QUOTED_FRACTION * len(results)
        ):
            logger.info("The captions quote text in their images, so the model will use OCR.")
        elif sum(bool(result.lines) for result in results) > len(results) / 2:
            reader.warn_about_alphabet(itertools.chain.from_iterable(captions))
        return is_quoted


def create_ocr_reader(
    recipe: Recipe, parent: ModelDirectory | None, train_samples: HashedSamples, device: str
) -> OcrReader:
    """Return a reader whose line filter skips the lines that the training captions never quote."""
    reader = parent and OcrReader.from_model(parent, device)
    reader = reader or OcrReader.from_package(recipe.text.size, recipe.text.recognizer, device)
    reader.warn_about_alphabet(text for sample, _ in train_samples for text in sample.captions)
    if recipe.text.lines == "all":
        return replace(reader, line_filter=OcrLineFilter.create_unfiltered())
    if not recipe.training.epochs:
        return reader
    results, captions = _read_all_lines(reader, train_samples[:_LINE_FILTER_IMAGE_COUNT])
    return replace(
        reader, line_filter=OcrLineFilter.fit(results, find_quoted_lines(results, captions))
    )


def _read_all_lines(
    reader: OcrReader, samples: HashedSamples
) -> tuple[list[OcrResult], list[Sequence[str]]]:
    """Run OCR with no line filter. Return the result and the captions of each readable image."""
    reader = replace(reader, line_filter=OcrLineFilter.create_unfiltered())
    get_result = reader.read_cached({content_hash: sample.path for sample, content_hash in samples})
    pairs = [
        (result, sample.captions)
        for sample, content_hash in samples
        if isinstance(result := get_result(content_hash), OcrResult)
    ]
    return [result for result, _ in pairs], [captions for _, captions in pairs]
