"""The `Model` of any transformers image-text-to-text checkpoint that has no tuned path."""

import itertools
import threading
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from PIL import Image

from cutline.data.dataset import StrPath
from cutline.data.images import ImageSource, format_image_name
from cutline.errors import CutlineError, PictureError
from cutline.inference.caption_search import Decode, generate_captions
from cutline.inference.checkpoints import find_checkpoint
from cutline.inference.checks.caption_checker import CaptionChecker
from cutline.inference.generation import (
    DecodingConstraints,
    GenerationConfig,
    create_repetition_check,
)
from cutline.inference.model import Caption, CaptionInput, Model, split_input
from cutline.inference.pretrained_model import (
    DEFAULT_MAX_TOKENS,
    DEFAULT_PROMPT,
    NO_REPEAT_NGRAM_SIZE,
    resolve_max_tokens,
)
from cutline.inference.prompt_template import PromptTemplate, map_groups
from cutline.models.model_directory import CAPTIONER_WEIGHTS, CONFIG_FILE, ModelDirectory
from cutline.tokenization.placeholders import RowPlaceholders
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_file_metadata, hash_value
from cutline.utils.hub import (
    download_snapshot,
    is_hub_model_id,
    parse_model_id,
    read_checkpoint_json,
)
from cutline.utils.input_guard import record_model_input
from cutline.utils.parallel import catch_image_errors, map_valid_rows, parallel_map
from cutline.utils.parameter_names import format_parameter

if TYPE_CHECKING:
    from cutline.models.transformers_vlm.captioner import TransformersCaptioner

ADAPTER_CONFIG_FILE, ADAPTER_WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
BATCH_SIZE = 8
_PROCESSOR_FILES = (
    "*processor_config.json",
    "*token*.json",
    "*tokenizer/*",
    "chat_template.j*",
    "*.model",
    "vocab.*",
    "merges.txt",
)


@dataclass(frozen=True)
class TransformersCheckpoint:
    """The files of a checkpoint, and optionally of a PEFT adapter for it."""

    directory: Path
    adapter_directory: Path | None = None

    @classmethod
    def from_name(cls, model: StrPath, adapter_directory: Path | None = None) -> Self:
        """Open a directory, or download a hub model with all the files of its processor."""
        if (checkpoint := find_checkpoint(model)) is None:
            subject = (
                f"{model}, the base model of {adapter_directory}," if adapter_directory else model
            )
            raise CutlineError(f"{subject} is not a transformers checkpoint or its hub ID.")
        directory, name = checkpoint
        if is_hub_model_id(Path(model).expanduser()):
            download_snapshot(parse_model_id(name)[0], "model", _PROCESSOR_FILES, directory.name)
        for path in filter(None, (directory, adapter_directory)):
            if (path / ADAPTER_CONFIG_FILE).exists() and not (path / ADAPTER_WEIGHTS_FILE).exists():
                raise CutlineError(
                    f"{path} has no {ADAPTER_WEIGHTS_FILE}. Pickled weights can run code, so "
                    "Cutline never loads them."
                )
        return cls(directory, adapter_directory)

    @classmethod
    def from_adapter(cls, directory: Path) -> Self:
        """Open a PEFT adapter, with the base model that its config names, inside it or not."""
        record_model_input(directory)
        config = read_checkpoint_json(config_path := directory / ADAPTER_CONFIG_FILE)
        if not (base_model := config.get("base_model_name_or_path")):
            raise CutlineError(f"{config_path} has no 'base_model_name_or_path'.")
        if (bundled_directory := directory / str(base_model)).is_dir():
            return cls.from_name(bundled_directory, directory)
        if (revision := config.get("revision")) and is_hub_model_id(Path(str(base_model))):
            base_model = f"{base_model}@{revision}"
        return cls.from_name(str(base_model), directory)

    @classmethod
    def find(cls, model: StrPath) -> Self | None:
        """Return None for a Cutline model, and for a checkpoint that is converted to one."""
        path = Path(model).expanduser()
        if (path / CONFIG_FILE).exists():
            return None
        if (checkpoint := find_checkpoint(model)) is None:
            return cls.from_adapter(path) if (path / ADAPTER_CONFIG_FILE).is_file() else None
        config = read_checkpoint_json(checkpoint[0] / "config.json")
        match config:
            case {"model_type": "vision-encoder-decoder", "decoder": {"model_type": "gpt2"}}:
                return None
        return cls.from_name(model)

    def load_captioner(self, device: str, prompt: str | None) -> "TransformersCaptioner":
        from cutline.models.transformers_vlm.captioner import TransformersCaptioner
        from cutline.models.transformers_vlm.loading import load_network, merge_adapter

        network = load_network(self.directory, device)
        if self.adapter_directory:
            network = merge_adapter(network, self.adapter_directory)
        return TransformersCaptioner(self.directory, network, prompt, DEFAULT_PROMPT)

    def load_model(
        self, device: str, precision: str, prompt: str | None, max_tokens: int | None
    ) -> Model:
        max_tokens = resolve_max_tokens(max_tokens)
        device_config = _resolve_device(self.directory, device, precision)
        template = PromptTemplate(prompt or "")
        captioner = self.load_captioner(device_config.device, template.fill({}))
        files = [
            file
            for path in filter(None, (self.directory, self.adapter_directory))
            for file in sorted(path.iterdir())
            if file.suffix in (".json", ".jinja", ".safetensors")
        ]
        return TransformersModel(
            device_config,
            hash_value([hash_file_metadata(files), prompt, max_tokens]),
            GenerationConfig(beams=1),
            _prompt_columns=template.columns,
            template=template,
            captioner=captioner,
            constraints=create_constraints(captioner, max_tokens),
        )


@dataclass(frozen=True)
class _Row:
    name: str
    image: Image.Image
    columns: Mapping[str, str]


@dataclass(eq=False, repr=False, kw_only=True)
class TransformersModel(Model):
    """transformers computes the logits, and Cutline's search selects the tokens."""

    captioner: "TransformersCaptioner"
    constraints: DecodingConstraints
    template: PromptTemplate | None = None
    checker: CaptionChecker | None = None
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def stream_captions(
        self,
        images: Iterable[CaptionInput[ImageSource]],
        image_count: int,
        config: GenerationConfig,
    ) -> Iterator[Caption | PictureError]:
        """Run one batch at a time, since torch uses all cores for each."""
        for batch in itertools.batched(images, BATCH_SIZE):
            yield from self.caption_batch(batch, config, 1)

    def caption_batch(
        self,
        images: Sequence[CaptionInput[ImageSource]],
        config: GenerationConfig,
        thread_count: int,
    ) -> list[Caption | PictureError]:
        from cutline.models.transformers_vlm.captioner import load_reduced_image

        @catch_image_errors
        def load_row(value: CaptionInput[ImageSource]) -> _Row:
            image, columns = split_input(value)
            return _Row(format_image_name(image), load_reduced_image(image), columns)

        def caption_by_prompt(rows: list[_Row]) -> list[Caption | PictureError]:
            """Not every architecture can pad a batch of different prompts."""
            prompts = [self._fill_prompt(row.columns) for row in rows]
            return map_groups(
                prompts,
                lambda indices: self._caption_rows(
                    [rows[index] for index in indices], prompts[indices[0]], config
                ),
            )

        rows = list(parallel_map(load_row, images))
        with self._lock:
            return map_valid_rows(rows, caption_by_prompt)

    def _fill_prompt(self, columns: Mapping[str, str]) -> str | None:
        if not self.template or not self.template.columns:
            return None
        escape = self.captioner.escape_special_tokens
        return self.template.fill({name: escape(value) for name, value in columns.items()})

    def _caption_rows(
        self, rows: list[_Row], prompt_text: str | None, config: GenerationConfig
    ) -> Sequence[Caption | PictureError]:
        from cutline.models.transformers_vlm.captioner import create_rejection_error

        captioner, images = self.captioner, [row.image for row in rows]
        try:
            inputs = captioner.preprocess_images(images, prompt_text)
        except ValueError as error:
            if len(rows) == 1:
                return [create_rejection_error(rows[0].name, error)]
            return [
                result for row in rows for result in self._caption_rows([row], prompt_text, config)
            ]
        prompt = captioner.encode_prompt(inputs, use_cache=True)
        try:
            max_length = captioner.limit_length(prompt, self.constraints.max_length)
        except CutlineError as error:
            if prompt_text is None:
                raise
            reason = f"its row makes the prompt too long ({str(error).removesuffix('.')})"
            return [PictureError(row.name, reason) for row in rows]
        constraints = replace(self.constraints, max_length=max_length)
        seeds = [zlib.crc32(image.tobytes()) for image in images]
        decoders = [self._create_decoder(row.columns) for row in rows]
        state = captioner.create_decoder_state(prompt)
        captions = generate_captions(state, seeds, decoders, config, constraints)
        if self.checker:
            self.checker.review_captions(captions, [row.columns for row in rows], None)
        return captions

    def _create_decoder(self, columns: Mapping[str, str]) -> Decode:
        """An adapter that was trained with input columns writes placeholders for their values."""
        placeholders = RowPlaceholders(self.input_columns if self.directory else (), columns)
        return lambda token_ids: placeholders.fill(self.captioner.decode_caption(token_ids))


def load_transformers_adapter(directory: ModelDirectory, device: str, precision: str) -> Model:
    """Load a Cutline model that is an adapter of a checkpoint with no tuned path."""
    from cutline.models.transformers_vlm.loading import merge_lora_weights

    config, weights_path = directory.config, directory.get_file(CAPTIONER_WEIGHTS)
    assert config.adapter is not None
    device_config = _resolve_device(directory.path, device, precision)
    checkpoint = TransformersCheckpoint.from_name(directory.base_name)
    captioner = checkpoint.load_captioner(device_config.device, config.adapter.prompt)
    merge_lora_weights(captioner.network, weights_path, config.adapter.scale)
    check = create_repetition_check(captioner.decode_caption)
    constraints = replace(
        create_constraints(captioner, config.max_length or DEFAULT_MAX_TOKENS),
        no_repeat_ngram_size=config.no_repeat_ngram_size,
        is_repetitive=check if config.blocks_repetition else None,
    )
    return TransformersModel(
        device_config,
        hash_file_metadata([weights_path]),
        GenerationConfig(),
        directory,
        captioner=captioner,
        constraints=constraints,
        checker=CaptionChecker.load(directory),
    )


def create_constraints(captioner: "TransformersCaptioner", max_length: int) -> DecodingConstraints:
    eos_token_id = captioner.eos_token_id  # it also stands for BOS, which the state ignores
    ngram_size = captioner.no_repeat_ngram_size or NO_REPEAT_NGRAM_SIZE
    return DecodingConstraints(
        eos_token_id, eos_token_id, captioner.vocab_size, max_length, ngram_size
    )


def _resolve_device(directory: Path, device: str, precision: str) -> DeviceConfig:
    if precision == "int8":
        raise CutlineError(
            f"{directory} runs in transformers, which has no "
            f"{format_parameter('precision', precision)}."
        )
    return DeviceConfig.resolve(device, "float")
