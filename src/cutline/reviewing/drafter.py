"""The model work of a review. Arguments and results are JSON values, as it runs in a subprocess."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from cutline.data.dataset import TRAIN, VALIDATION, Dataset, Sample
from cutline.data.image_hashing import hash_images
from cutline.data.input_columns import select_input_values
from cutline.errors import PictureError
from cutline.features.encoded_dataset import EncodedDataset, encode_samples
from cutline.features.extractor import FeatureExtractor, load_feature_extractor
from cutline.inference.loading import load
from cutline.inference.model import ImageWithColumns, Model
from cutline.reviewing.drafts import Draft
from cutline.reviewing.selection import select_representatives
from cutline.training.auto_config import RecipeResolver
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.train import train
from cutline.training.training_data import TrainingData
from cutline.utils.devices import DeviceConfig
from cutline.utils.serialization import serialize

type Row = Mapping[str, Any]
"""An image's `path` and `columns`, and for training its `captions`."""

_VALIDATION_INTERVAL = 8


class Drafter:
    def __init__(self, recipe: str | None = None, device: str = "auto") -> None:
        """Without `recipe`, each retrain chooses a quick one."""
        self._recipe, self._device = recipe, device
        self._models: dict[str | None, Model] = {}
        self._extractor: FeatureExtractor | None = None

    def draft_captions(self, model: str | None, rows: Sequence[Row]) -> list[dict[str, Any]]:
        """Return a serialized `Draft` for each row. `model` is None for the default one."""
        if model not in self._models:
            self._models = {model: load(model, device=self._device)}
        captioner = self._models[model]
        config = captioner.create_generation_config()
        inputs = [
            ImageWithColumns(
                Path(row["path"]),
                select_input_values(
                    "The dataset",
                    row["columns"],
                    captioner.input_columns,
                    captioner.checked_columns,
                ),
            )
            for row in rows
        ]
        drafts = []
        results = captioner.stream_cached_captions(inputs, config)
        for value, result in zip(inputs, results, strict=True):
            if isinstance(result, PictureError):
                drafts.append(Draft(""))
            else:
                caption = captioner.finalize_caption(result, config, value.columns)
                # Unflagged drafts get no score, so that they stay in random order, and the
                # acceptance rate on them estimates that of the rest.
                reasons = caption.review_reasons
                probability = caption.error_probability if reasons else None
                drafts.append(Draft(str(caption), None, reasons, probability))
        return list(map(serialize, drafts))

    def encode_images(self, paths: Sequence[str]) -> None:
        """Fill the feature cache that `select_images` and `train_model` read."""
        self._encode_paths(paths)

    def select_images(
        self, candidates: Sequence[str], captioned: Sequence[str], count: int
    ) -> list[int]:
        """Return the indices of the `candidates` that add most to `captioned`, best first."""
        encoded = self._encode_paths([*candidates, *captioned])
        indices = [int(sample.name) for sample in encoded.samples]
        if not indices:
            return []
        captioned_rows = [row for row, index in enumerate(indices) if index >= len(candidates)]
        rows = select_representatives(encoded.features.stack_pooled_tokens(), captioned_rows, count)
        return [indices[row] for row in rows]

    def train_model(self, rows: Sequence[Row], output: str) -> dict[str, Any]:
        """The rows without captions tell `train` which columns are known in advance."""
        samples = [
            Sample(
                row["path"],
                Path(row["path"]),
                tuple(row["captions"]),
                row["columns"],
                TRAIN if index % _VALIDATION_INTERVAL or not row["captions"] else VALIDATION,
            )
            for index, row in enumerate(rows)
        ]
        dataset = Dataset(Path("the review"), tuple(samples))
        recipe = self._recipe or self._choose_recipe(dataset)
        self._models.clear()
        result = train(
            dataset,
            output,
            recipe=recipe,
            settings={"model.refit": "always"} if recipe == "retrieval" else {},
            overwrite=True,
            device=self._device,
        )
        return {"kind": result.kind, "is_usable": result.verdict.usable}

    def _choose_recipe(self, dataset: Dataset) -> str:
        """Choose as `train` does, except that on a CPU an adapter takes too long."""
        data = TrainingData.load(dataset, None, None).select_columns((), False, None)
        device = DeviceConfig.resolve(self._device).device
        kind = RecipeResolver(RecipeLayers.load(None), data).choose_recipe(device).kind
        return "retrieval" if kind == "adapter" and device == "cpu" else kind

    def _encode_paths(self, paths: Sequence[str]) -> EncodedDataset:
        """Each sample's name is its index in `paths`. Unreadable images are left out."""
        config = RecipeLayers.load(self._recipe).resolve(math.inf).encoder
        self._extractor = self._extractor or load_feature_extractor(
            config.name, config.size, config.grid, config.merges
        )
        samples = [Sample(str(index), Path(path)) for index, path in enumerate(paths)]
        device_config = DeviceConfig.resolve(self._device, config.precision)
        return encode_samples(hash_images(samples, False)[0], self._extractor, device_config)[0]
