"""A model with no weights, whose captions quote the image's width and its row."""

from pathlib import Path
from types import SimpleNamespace

from cutline import Caption, Model, load_picture
from cutline.inference.caption_search import select_captions
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import split_input
from cutline.utils.devices import DeviceConfig

NOUNS = ("shoe", "boot", "sandal")


class StubModel(Model):
    def __init__(self, input_columns=("brand",), caption_column="title", checked_columns=()):
        config = SimpleNamespace(
            input_columns=input_columns,
            checked_columns=checked_columns,
            caption_column=caption_column,
            blocks_repetition=True,
        )
        directory = SimpleNamespace(
            path=Path("stub-model"),
            config=config,
            get_split_hashes=lambda split: (),
            training_caption_hashes=(),
        )
        super().__init__(DeviceConfig("cpu", "float"), "stub", GenerationConfig(), directory)
        self.rows = []

    def caption_batch(self, images, config, thread_count):
        return [self._caption_image(*split_input(value), config) for value in images]

    def _caption_image(self, image, columns, config):
        self.rows.append(dict(columns))
        values = [columns[name] for name in self.input_columns if columns[name]]
        width = load_picture(image).width
        candidates = []
        for rank, noun in enumerate(NOUNS, 1):
            candidates.append(caption := Caption(" ".join([*values, noun, str(width)]), 0.5 / rank))
            if columns.get("colour") == "red":
                caption.review_reasons = ["likely_wrong", "contradicts_column: colour"]
                caption.error_probability = 0.75
        return select_captions(candidates, config)
