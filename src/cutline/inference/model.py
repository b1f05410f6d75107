"""`Model`, the captioning interface of every kind of model."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, overload

from cutline.data.images import ImageSource, is_single_image, list_images
from cutline.data.input_columns import ColumnValues, list_rows, select_input_values
from cutline.errors import PictureError
from cutline.inference.generation import GenerationConfig
from cutline.inference.review_reasons import REPEATS, TRUNCATED, repeats_itself, sort_reasons
from cutline.inference.text_constraints import add_prefix
from cutline.models.model_directory import ModelDirectory
from cutline.utils.devices import DeviceConfig
from cutline.utils.parallel import parallel_map_batches


class Caption(str):
    """The text of a caption: a `str` with more attributes."""

    confidence: float
    """The geometric mean of the token probabilities, from 0 to 1."""
    truncated: bool
    """Whether generation stopped at the model's maximum length."""
    log_probability: float | None = None
    """The sum of the tokens' log-probabilities, if the model generates tokens."""
    alternatives: Sequence["Caption"] = ()
    """The other distinct captions, best first, if more than one was requested."""
    review_reasons: Sequence[str] = ()
    """Why a person should check the caption, most urgent first."""
    error_probability: float | None = None
    """The probability that the caption is wrong, if the model was calibrated in training."""

    def __new__(cls, text: str, confidence: float = 0.0, truncated: bool = False) -> Self:
        caption = super().__new__(cls, text)
        caption.confidence, caption.truncated = confidence, truncated
        return caption

    @property
    def needs_review(self) -> bool:
        """Whether there are any `review_reasons`."""
        return bool(self.review_reasons)

    def with_text(self, text: str, truncated: bool | None = None) -> Self:
        """Copy the caption with other text.

        Args:
            text: The text of the copy.
            truncated: Whether that text is cut off. By default, as in this caption.

        Returns:
            A caption with the same scores and review reasons, and no alternatives.
        """
        caption = type(self)(text)
        vars(caption).update(vars(self), alternatives=())
        caption.truncated = self.truncated if truncated is None else truncated
        return caption


@dataclass(frozen=True)
class ImageWithColumns[Source]:
    image: Source
    columns: Mapping[str, str]
    """The values in the image's row, under the model's names for the columns."""


type CaptionInput[Source] = Source | ImageWithColumns[Source]


def split_input[Source: ImageSource](
    value: CaptionInput[Source],
) -> tuple[Source, Mapping[str, str]]:
    return (value.image, value.columns) if isinstance(value, ImageWithColumns) else (value, {})


@dataclass(eq=False, repr=False)
class Model:
    """A captioning model, as returned by `cutline.load`. It is thread-safe."""

    device_config: DeviceConfig
    """The device and precision that the model runs in."""
    fingerprint: str
    """A hash that changes whenever the model's captions might."""
    _default_generation: GenerationConfig
    directory: ModelDirectory | None = None
    """The model's files. None for a pretrained model."""
    _prompt_columns: Sequence[str] = ()

    @property
    def caption_column(self) -> str | None:
        """The column of the training table that held the captions."""
        return self.directory.config.caption_column if self.directory else None

    @property
    def input_columns(self) -> Sequence[str]:
        """The columns that the model, or its prompt, needs from each image's row."""
        return self.directory.config.input_columns if self.directory else self._prompt_columns

    @property
    def checked_columns(self) -> Sequence[str]:
        """The columns that a caption is checked against, if its row has them."""
        return self.directory.config.checked_columns if self.directory else ()

    @overload
    def caption(  # type: ignore[overload-overlap]
        self,
        pictures: ImageSource,
        *,
        columns: ColumnValues | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        num_captions: int = 1,
        prefix: str | None = None,
        banned_words: Sequence[str] = (),
        max_words: int | None = None,
        max_characters: int | None = None,
    ) -> Caption: ...
    @overload
    def caption(
        self,
        pictures: Iterable[ImageSource],
        *,
        columns: ColumnValues | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        num_captions: int = 1,
        prefix: str | None = None,
        banned_words: Sequence[str] = (),
        max_words: int | None = None,
        max_characters: int | None = None,
    ) -> list[Caption]: ...
    def caption(
        self,
        pictures: ImageSource | Iterable[ImageSource],
        *,
        columns: ColumnValues | None = None,
        beams: int | None = None,
        length_penalty: float | None = None,
        temperature: float | None = None,
        top_k: int | None = None,
        seed: int | None = None,
        num_captions: int = 1,
        prefix: str | None = None,
        banned_words: Sequence[str] = (),
        max_words: int | None = None,
        max_characters: int | None = None,
    ) -> Caption | list[Caption]:
        """Caption one image, or several.

        Args:
            pictures: An image in any form that `load_picture` accepts, or an iterable of them.
            columns: The values of `input_columns`: a mapping for all the images, or a DataFrame
                or a list of mappings with a row for each.
            beams: The beam size, from 1 (greedy) to 64. Defaults to 3, or to 1 for a
                pretrained model.
            length_penalty: Beam search ranks captions by log-probability divided by length to
                this power, so a higher value favors longer captions. Defaults to 1.
            temperature: Above 0, sample at this temperature instead of searching. Defaults to 0.
            top_k: Sample from this many most probable tokens. Defaults to 50.
            seed: The seed for sampling. Defaults to 0.
            num_captions: The number of distinct captions, up to 32. All but the best are in its
                `alternatives`.
            prefix: Text that starts each caption, such as a trigger word.
            banned_words: Words or phrases that no caption may hold, in any letter case.
            max_words: The most words in a caption, which ends on a whole sentence if it can.
            max_characters: The same limit, in characters.

        Returns:
            A `Caption` for one image, or a list of them, in order, for an iterable.

        Raises:
            PictureError: An image cannot be read.
            CutlineError: A generation parameter is out of range, or a column is missing.
        """
        config = self.create_generation_config(
            beams=beams,
            length_penalty=length_penalty,
            temperature=temperature,
            top_k=top_k,
            seed=seed,
            num_captions=num_captions,
            prefix=prefix,
            banned_words=banned_words,
            max_words=max_words,
            max_characters=max_characters,
        )
        images, captions = list_images(pictures), []
        rows = [
            select_input_values("columns", row, self.input_columns, self.checked_columns)
            for row in list_rows(columns, len(images))
        ]
        inputs = list(map(ImageWithColumns, images, rows))
        results = self.stream_captions(inputs, len(inputs), config)
        for value, result in zip(inputs, results, strict=True):
            if isinstance(result, PictureError):
                raise result
            captions.append(self.finalize_caption(result, config, value.columns))
        return captions[0] if is_single_image(pictures) else captions

    def create_generation_config(self, **overrides: Any) -> GenerationConfig:
        """Return the model's default `GenerationConfig` with the `overrides` that are not None."""
        fields = {name: value for name, value in overrides.items() if value is not None}
        if fields.get("num_captions") == 1:
            del fields["num_captions"]
        if prefix := fields.pop("prefix", "").lstrip():
            # Undecodable bytes in a command-line argument arrive as lone surrogates.
            fields["prefix"] = prefix.encode(errors="replace").decode()
        words = fields.pop("banned_words", ())
        entries = ",".join([words] if isinstance(words, str) else words).split(",")
        if banned_words := tuple(filter(None, map(str.strip, entries))):
            fields["banned_words"] = banned_words
        return replace(self._default_generation, **fields)

    def finalize_caption(
        self, caption: Caption, config: GenerationConfig, columns: Mapping[str, str]
    ) -> Caption:
        """Add the prefix, and the review reasons that the text shows, to a generated caption."""
        may_repeat = self.directory is not None and not self.directory.config.blocks_repetition
        final = caption.with_text(add_prefix(str(caption), config.prefix))
        final.review_reasons = sort_reasons(
            [
                *caption.review_reasons,
                *([REPEATS] if repeats_itself(caption, columns.values(), may_repeat) else []),
                *([TRUNCATED] if caption.truncated else []),
            ]
        )
        final.alternatives = [
            self.finalize_caption(other, config, columns) for other in caption.alternatives
        ]
        return final

    def stream_captions(
        self,
        images: Iterable[CaptionInput[ImageSource]],
        image_count: int,
        config: GenerationConfig,
    ) -> Iterator[Caption | PictureError]:
        """Yield each image's caption or error in order, using all cores.

        `image_count` only determines the batch size, so it may be an estimate.
        """
        return parallel_map_batches(
            images,
            image_count,
            lambda batch, thread_count: self.caption_batch(batch, config, thread_count),
        )

    def stream_cached_captions(
        self, paths: Sequence[CaptionInput[Path]], config: GenerationConfig
    ) -> Iterator[Caption | PictureError]:
        """Like `stream_captions`, but read and fill the feature cache if the model can."""
        return self.stream_captions(paths, len(paths), config)

    def caption_batch(
        self,
        images: Sequence[CaptionInput[ImageSource]],
        config: GenerationConfig,
        thread_count: int,
    ) -> list[Caption | PictureError]:
        """Caption `images` as one batch, in the calling thread."""
        raise NotImplementedError
