"""A SmolVLM checkpoint: its chat format, its int8 graphs, and zero-shot captioning."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from cutline.data.images import get_resize_method
from cutline.errors import CutlineError
from cutline.features.cache import load_encoder_pixels
from cutline.features.extractor import EncoderBackend, FeatureExtractor, load_tower_extractor
from cutline.inference.caption_search import generate_captions
from cutline.inference.captioner_inputs import CaptionerInputs, compute_seeds
from cutline.inference.decoding_captioner import DecoderBackend
from cutline.inference.feature_model import FeatureModel
from cutline.inference.generation import DecodingConstraints, GenerationConfig, generate_tokens
from cutline.inference.model import Caption, Model
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.prompt_template import PromptTemplate, map_groups
from cutline.models.decoder_state import DecoderInputs, PromptInputs, repeat_prompt
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.utils.cached_artifacts import get_or_build_directory
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_file_metadata, hash_value
from cutline.utils.hub import (
    ENCODER_FILES,
    TOKENIZER_FILES,
    find_processor_file,
    list_weight_files,
    read_checkpoint_json,
    read_processor_config,
    resolve_checkpoint_directory,
)
from cutline.utils.parallel import count_cpu_cores
from cutline.utils.parameter_names import format_parameter

if TYPE_CHECKING:
    from cutline.models.llama import Llama

DEFAULT_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
DEFAULT_PROMPT = "Write a one-sentence caption for this image."
DEFAULT_MAX_TOKENS, MAX_TOKENS = 128, 1024
NO_REPEAT_NGRAM_SIZE = 10  # a small model never leaves a repetition loop by itself

# Increment this when a change to the conversion changes what the graphs compute.
_GRAPHS_VERSION = 2
_MODEL_TYPES = ("idefics3", "smolvlm")
_EOS_TOKEN = "<end_of_utterance>"
_CHAT_TOKENS = ("<|im_start|>", "<fake_token_around_image>", "<global-img>", _EOS_TOKEN)
_CALIBRATION_IMAGE_COUNT, _CALIBRATION_MAX_TOKENS = 3, 24
_CPU_INT8 = DeviceConfig("cpu", "int8")


@dataclass(frozen=True)
class ChatPrompt:
    """The tokens of the user's turn, around the image tokens."""

    token_ids: PromptInputs[Sequence[int]]
    boundary_token_ids: tuple[int, int]
    """BOS and EOS. The prompt's last token is the input of the first step, so it acts as BOS."""


@dataclass(frozen=True)
class SmolVlmCheckpoint:
    directory: Path
    config: dict[str, Any]

    @classmethod
    def from_directory(cls, directory: Path) -> Self | None:
        """Return None if `directory` holds another kind of transformers checkpoint."""
        config = read_checkpoint_json(directory / "config.json")
        return cls(directory, config) if config.get("model_type") in _MODEL_TYPES else None

    @classmethod
    def from_name(cls, name: str) -> Self | None:
        """Fetch the weights only if `name`, a hub ID or a directory, is a SmolVLM checkpoint."""
        if not cls.from_directory(resolve_checkpoint_directory(name, ["config.json"])):
            return None
        return cls.from_directory(
            resolve_checkpoint_directory(name, (*ENCODER_FILES, *TOKENIZER_FILES))
        )

    @cached_property
    def tokenizer(self) -> CaptionTokenizer:
        tokenizer = CaptionTokenizer.from_pretrained(self.directory, (0, 0))
        if any(tokenizer.get_token_id(token) is None for token in _CHAT_TOKENS):
            raise CutlineError(f"{self.directory} does not have SmolVLM's chat tokens.")
        return tokenizer

    @cached_property
    def tower(self) -> FeatureExtractor:
        return load_tower_extractor(str(self.directory))

    @property
    def cache_key(self) -> str:
        paths = [*list_weight_files(self.directory), find_processor_file(self.directory)]
        return hash_value([_GRAPHS_VERSION, json.dumps(self.config), hash_file_metadata(paths)])

    def load_llama(self) -> "Llama":
        from cutline.models.convert_hf.smolvlm import load_llama

        return load_llama(self.directory, self.config)

    def get_int8_directory(self) -> Path:
        """Return the language model's int8 graphs, which are built once, in the cache."""
        return get_or_build_directory(
            "models", self.cache_key, "the language model", self._export_int8
        )

    def load_model(
        self, device_config: DeviceConfig, prompt: str | None, max_tokens: int | None
    ) -> Model:
        """Run in torch for float, and as ONNX graphs for int8."""
        max_tokens = resolve_max_tokens(max_tokens)
        template = PromptTemplate(prompt := prompt or DEFAULT_PROMPT)
        chat_prompt = self.encode_prompt(template.fill({}))
        encoder: EncoderBackend
        decoder: DecoderBackend
        if device_config.precision == "float":
            from cutline.features.torch_encoder import create_torch_encoder
            from cutline.inference.accelerator.decoder import create_torch_decoder
            from cutline.models.convert_hf.smolvlm import load_tower

            device = device_config.device
            decoder = create_torch_decoder(self.load_llama(), device)
            encoder = create_torch_encoder(load_tower(self.directory, self.config), device)
        else:
            device_config, decoder = _CPU_INT8, OnnxDecoder.open(self.get_int8_directory())
            encoder = self.tower.load_backend(device_config)
        vision = self.config["vision_config"]
        return FeatureModel(
            device_config,
            hash_value([self.cache_key, device_config.precision, prompt, max_tokens]),
            GenerationConfig(beams=1),
            _prompt_columns=template.columns,
            encoder=encoder,
            image_size=vision["image_size"] - vision["image_size"] % vision["patch_size"],
            resize=get_resize_method(read_processor_config(self.directory)),
            captioner=PromptedCaptioner(
                self, decoder, template, self._create_constraints(chat_prompt, max_tokens)
            ),
        )

    def encode_prompt(
        self, prompt: str, parameter: str = "prompt", limit: int | None = MAX_TOKENS
    ) -> ChatPrompt:
        """The format is fixed here, because a checkpoint's chat template is code and is not run."""
        start, delimiter, global_image, end = (
            self.tokenizer.get_token_id(token) or 0 for token in _CHAT_TOKENS
        )
        # Undecodable bytes in a command-line argument arrive as lone surrogates.
        texts = ["User:", prompt.encode(errors="replace").decode(), "\nAssistant:"]
        user, instruction, (*assistant, bos_token_id) = self.tokenizer.encode_fragments(texts)
        if limit and len(instruction) > limit:
            raise CutlineError(
                f"{format_parameter(parameter)} has {len(instruction):,} tokens. "
                f"The limit is {limit:,}."
            )
        prefix_ids = start, *user, delimiter, global_image
        suffix_ids = delimiter, *instruction, end, *assistant
        return ChatPrompt(PromptInputs(prefix_ids, suffix_ids), (bos_token_id, end))

    def _create_constraints(self, prompt: ChatPrompt, max_tokens: int) -> DecodingConstraints:
        return DecodingConstraints(
            *prompt.boundary_token_ids, len(self.tokenizer), max_tokens, NO_REPEAT_NGRAM_SIZE
        )

    def _export_int8(self, output_directory: Path) -> None:
        """Calibrate the language model on synthetic images, and write its graphs in int8."""
        from cutline.data.synthetic import draw_sample_images
        from cutline.inference.torch_backend import TorchDecoder
        from cutline.onnx_graphs.llama_conversion import record_linear_inputs, write_int8_llama

        config, llama = self.tower.config, self.load_llama()
        images = draw_sample_images(_CALIBRATION_IMAGE_COUNT)
        pixels = np.stack([load_encoder_pixels(image, config) for image in images])
        features = self.tower.load_backend(_CPU_INT8).encode(pixels, count_cpu_cores())
        prompt = self.encode_prompt(DEFAULT_PROMPT)
        inputs = DecoderInputs[Any](features, prompt=repeat_prompt(prompt.token_ids, len(images)))
        constraints = self._create_constraints(prompt, _CALIBRATION_MAX_TOKENS)
        with record_linear_inputs(llama) as prefill_inputs:
            state = TorchDecoder(llama, "cpu").prefill(inputs, 1)
        with record_linear_inputs(llama) as step_inputs:
            generate_tokens(state, range(len(images)), GenerationConfig(), constraints)
        write_int8_llama(llama, features.shape[1], prefill_inputs, step_inputs, output_directory)


@dataclass(frozen=True)
class PromptedCaptioner:
    """The `FeatureCaptioner` of an untrained checkpoint, whose prompt may quote each row."""

    checkpoint: SmolVlmCheckpoint
    decoder: DecoderBackend
    template: PromptTemplate
    constraints: DecodingConstraints

    def generate_captions(
        self, inputs: CaptionerInputs, config: GenerationConfig, thread_count: int
    ) -> list[Caption]:
        rows = inputs.rows or [{}] * len(inputs)
        texts = map(self.template.fill, rows)
        # `load_model` has checked the template, and the values have a length limit of their own.
        prompts = [self.checkpoint.encode_prompt(text, limit=None).token_ids for text in texts]

        def caption_group(indices: list[int]) -> list[Caption]:
            group = inputs.select(indices)
            prompt = PromptInputs(
                np.array([prompts[index].prefix_ids for index in indices], np.int64),
                np.array([prompts[index].suffix_ids for index in indices], np.int64),
            )
            features = group.features.stack(range(len(group)))
            state = self.decoder.prefill(DecoderInputs(features, prompt=prompt), thread_count)
            decoders = [self.checkpoint.tokenizer.decode] * len(group)
            return generate_captions(
                state, compute_seeds(group), decoders, config, self.constraints
            )

        # The decoder has no attention mask, so a batch cannot be padded.
        return map_groups([len(prompt.suffix_ids) for prompt in prompts], caption_group)


def resolve_max_tokens(max_tokens: int | None) -> int:
    if max_tokens is not None and not 1 <= max_tokens <= MAX_TOKENS:
        raise CutlineError(
            f"{format_parameter('max_tokens')} must be from 1 to {MAX_TOKENS:,}, not {max_tokens}."
        )
    return max_tokens or DEFAULT_MAX_TOKENS
