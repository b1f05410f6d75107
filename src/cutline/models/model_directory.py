"""The directory format of a captioning model: its file names, config and split record."""

import json
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

from cutline.data.dataset import TRAIN, VALIDATION
from cutline.errors import CutlineError, check_format_version, create_corrupt_file_error
from cutline.models.config import ModelConfig
from cutline.utils.input_guard import record_model_input
from cutline.utils.parameter_names import format_command, format_parameter
from cutline.utils.parsing import parse_json
from cutline.utils.resume import get_checkpoint_directory
from cutline.utils.serialization import deserialize, serialize

FORMAT_VERSION = 2

CONFIG_FILE = "cutline.json"
ENCODER_GRAPH = "encoder.onnx"
ENCODER_WEIGHTS = "encoder.safetensors"
PREFILL_GRAPH = "remember.onnx"
STEP_GRAPH = "step.onnx"
CAPTIONER_WEIGHTS = "captioner.safetensors"
OCR_DETECTOR_GRAPH = "line-finder.onnx"
OCR_RECOGNIZER_GRAPH = "line-reader.onnx"
OCR_LINE_FILTER = "line-picker.safetensors"
CAPTIONS_FILE = "captions.json"
CHECKS_FILE = "checks.safetensors"
RERANKER_FILE = "reranker.safetensors"
RECTIFIER_FILE = "rectifier.safetensors"
BASE_DIRECTORY = "base"
TOKENIZER_FILE = "tokenizer.json"
RECIPE_FILE = "recipe.toml"
SPLIT_FILE = "split.jsonl"
EXPORT_FILE = "export.json"
HISTORY_FILE = "training.json"
REPORT_FILE = "report.html"
MODEL_CARD_FILE = "README.md"


@dataclass(frozen=True)
class SplitRecord:
    """One image of the training dataset. It holds only hashes, because models are shared."""

    split: str
    hash: str
    caption_hashes: list[str]


@dataclass(frozen=True)
class ModelDirectory:
    """A trained model, an export or a converted checkpoint on disk."""

    path: Path
    config: ModelConfig

    @classmethod
    def open(cls, path: Path) -> Self:
        file = path / CONFIG_FILE
        if not file.is_file():
            if get_checkpoint_directory(path).exists():
                raise CutlineError(
                    f"{path} has not finished training. Continue with {format_command('train')} "
                    f"and {format_parameter('resume', True)}."
                )
            cause = f"it has no {CONFIG_FILE}" if path.is_dir() else "there is no such directory"
            raise CutlineError(f"{path} is not a Cutline model: {cause}.")
        record_model_input(path)
        try:
            stored = parse_json(file.read_bytes())
            check_format_version(path, stored.pop("format_version"), FORMAT_VERSION)
            return cls(path, deserialize(ModelConfig, stored))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise create_corrupt_file_error(file, error) from None

    def get_file(self, name: str) -> Path:
        if not (self.path / name).is_file():
            raise CutlineError(f"{self.path} is not a complete model: {name} is missing.")
        return self.path / name

    @cached_property
    def split_records(self) -> list[SplitRecord]:
        try:
            rows = map(parse_json, self.get_file(SPLIT_FILE).read_bytes().splitlines())
            return [SplitRecord(row["split"], row["hash"], row["caption_hashes"]) for row in rows]
        except (ValueError, KeyError, TypeError) as error:
            raise create_corrupt_file_error(self.path / SPLIT_FILE, error) from None

    def get_split_hashes(self, split: str) -> set[str]:
        """For `train`, these are all the images that the model trained on."""
        return {record.hash for record in self.get_split_records(split)}

    def get_split_records(self, split: str) -> list[SplitRecord]:
        splits = (TRAIN, VALIDATION) if split == TRAIN and self.config.is_refitted else (split,)
        return [record for record in self.split_records if record.split in splits]

    @property
    def contains_captions(self) -> bool:
        return self.config.kind == "retrieval"

    @property
    def base_name(self) -> str:
        """The hub ID or the directory of an adapter's pretrained model."""
        assert self.config.adapter is not None
        return self.config.adapter.base or str(self.path / BASE_DIRECTORY)

    @property
    def training_caption_hashes(self) -> set[str]:
        return {
            caption_hash
            for record in self.get_split_records(TRAIN)
            for caption_hash in record.caption_hashes
        }


def write_model_config(directory: Path, config: ModelConfig, records: list[SplitRecord]) -> None:
    stored = {"format_version": FORMAT_VERSION} | serialize(config)
    (directory / CONFIG_FILE).write_text(json.dumps(stored, indent=2) + "\n")
    rows = map(serialize, sorted(records, key=lambda record: record.hash))
    (directory / SPLIT_FILE).write_text("".join(json.dumps(row) + "\n" for row in rows))
