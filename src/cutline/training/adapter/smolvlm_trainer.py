"""The `Trainer` of a SmolVLM adapter. Each image goes through the frozen model only once."""

import functools
import itertools
import math
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from numpy.typing import NDArray

from cutline.features.cache import RowOrError, get_or_compute_rows
from cutline.features.encoded_dataset import EncodedDataset, build_encoded_dataset, encode_samples
from cutline.features.extractor import get_public_name
from cutline.features.similarity import Vectors
from cutline.features.store import FeatureRows, FeatureStore
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.checks.caption_checker import pool_features
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.pretrained_model import SmolVlmCheckpoint
from cutline.models import model_directory as files
from cutline.models.adapted_llama import LORA_TARGETS, AdaptedLlama
from cutline.models.config import AdapterConfig, ModelConfig
from cutline.models.llama import Llama
from cutline.models.model_directory import ModelDirectory
from cutline.models.weights import save_weights
from cutline.onnx_graphs.conversion import save_graph
from cutline.onnx_graphs.lora import add_lora_branches
from cutline.tokenization.column_inputs import count_row_tokens
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.adapter.lora import LoraTrainer, inject_lora
from cutline.training.adapter.smolvlm_module import SmolVlmModule, stack_key_values
from cutline.training.collator import CaptionCollator
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.input_columns import hash_image_and_row
from cutline.training.time_estimate import (
    estimate_encoder_flops,
    estimate_token_count,
    measure_flops_per_second,
)
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit
from cutline.utils.hashing import hash_value
from cutline.utils.parallel import parallel_map

_MAX_KEY_VALUE_CACHE_BYTES = 5e9
# The fractions of the device's matrix throughput that the frozen model and the adapter reach.
_FROZEN_EFFICIENCY, _TRAINING_EFFICIENCY = 0.9, 0.4
_FIXED_SECONDS = 20


class SmolVlmTrainer(LoraTrainer):
    module: SmolVlmModule
    _image_tokens: dict[Path, NDArray[Any]]

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        processes: ProcessGroup,
        parent: ModelDirectory | None,
        checkpoint: SmolVlmCheckpoint,
    ) -> None:
        self._prompt = checkpoint.encode_prompt(recipe.adapter.prompt, "adapter.prompt")
        super().__init__(recipe, data, processes, parent)
        config = replace(checkpoint.tower.config, name=get_public_name(recipe.adapter.name))
        self._checkpoint, self._tower = checkpoint, replace(checkpoint.tower, config=config)

    @functools.cached_property
    def _llama(self) -> Llama:
        return self._checkpoint.load_llama()

    @property
    def _tower_key(self) -> str:
        return self._tower.get_cache_key(self.device_config.precision)

    @functools.cached_property
    def _column_token_count(self) -> int:
        if self.parent and self.parent.config.input_columns:
            return self.parent.config.column_token_count
        rows = [sample.columns for sample, _ in self.data.fitted_samples]
        return count_row_tokens(self.data.input_columns, rows, self._checkpoint.tokenizer)

    @property
    def _prompt_length(self) -> int:
        text_length = sum(map(len, vars(self._prompt.token_ids).values()))
        return self._tower.config.feature_shape[0] + text_length + self._column_token_count

    def compute_model_hashes(self) -> dict[str, str]:
        return super().compute_model_hashes() | {"the pretrained model": self._tower_key}

    def estimate_seconds(self) -> float:
        hashes = {content_hash for _, content_hash in self.data.fitted_samples}
        store = FeatureStore(self._tower_key, self._tower.config.feature_shape)
        missing_count = len(hashes) - len(store.find_rows(hashes))
        token_flops = 2 * sum(weight.numel() for weight in self._llama.blocks[0].parameters())
        token_flops *= len(self._llama.blocks)
        image_flops = estimate_encoder_flops(self._tower.config) + self._prompt_length * token_flops
        captions = self.data.expected_train_captions
        token_count = estimate_token_count(list(itertools.chain.from_iterable(captions)))
        training, scst = self.recipe.training, self.recipe.self_critical
        epochs = training.count_epochs(-(-len(captions) // training.batch_captions))
        # A step is a forward pass and half of a backward pass. Validation is about one more epoch.
        pass_count = 2 * (epochs * (1 + self.will_refit) + 1) + 4 * scst.epochs * scst.samples
        token_flops += 2 * self._llama.lm_head.weight.numel()
        flops = missing_count * image_flops / _FROZEN_EFFICIENCY
        flops += pass_count * token_count * token_flops / _TRAINING_EFFICIENCY
        return flops / measure_flops_per_second(self.processes.device) + _FIXED_SECONDS

    def compute_image_inputs(self) -> EncodedDataset:
        return self._encode_images(
            lambda samples: encode_samples(samples, self._tower, self.device_config)
        )

    def create_inputs(self, encoded: EncodedDataset, train_count: int) -> CaptionerInputs:
        """In int8, cache the keys and values of each image and its prompt, as captioning has them.

        Otherwise, or if they would flood the cache, the module computes them for each batch.
        """
        config, inputs = self._llama.config, super().create_inputs(encoded, train_count)
        self._image_tokens = {
            sample.path: row
            for sample, row in zip(encoded.samples, encoded.features.rows, strict=True)
        }
        shape = config.num_layers, 2, config.num_kv_heads, self._prompt_length, config.head_size
        byte_count = 2 * math.prod(shape) * len(encoded.hashes)
        if self.device_config.precision != "int8" or byte_count > _MAX_KEY_VALUE_CACHE_BYTES:
            return inputs
        prompt, checkpoint = self._prompt.token_ids, self._checkpoint
        token_count = self._column_token_count
        key = hash_value([self._tower_key, checkpoint.cache_key, vars(prompt), self._prompt_length])
        row_keys = [
            hash_image_and_row(content_hash, sample, inputs.input_columns)
            for sample, content_hash in encoded.hashed_samples
        ]

        def compute_rows(indices: list[int]) -> Iterator[RowOrError]:
            decoder = OnnxDecoder.open(checkpoint.get_int8_directory())

            def compute_row(index: int) -> RowOrError:
                batch = inputs.select([index]).collate(checkpoint.tokenizer, prompt, token_count)
                return stack_key_values(decoder.compute_context(batch, thread_count=1))

            return parallel_map(compute_row, indices)

        store = FeatureStore(f"prompt{key}", shape)
        rows = self.processes.fill_cache_and_read(
            lambda pairs: get_or_compute_rows(store, dict(pairs), compute_rows, "Prefilling"),
            [(row_key, index) for index, row_key in enumerate(row_keys)],
        )
        keyed_samples = list(zip(encoded.samples, row_keys, strict=True))
        return replace(inputs, features=build_encoded_dataset(keyed_samples, rows)[0].features)

    def embed_images(self, split: DatasetSplit) -> Vectors:
        rows = [self._image_tokens[sample.path] for sample in split.samples]
        return pool_features(FeatureRows(rows), self._tower.config)

    def create_tokenizer(self) -> CaptionTokenizer:
        source = self._checkpoint.tokenizer.to_json()
        tokenizer = CaptionTokenizer(source, self._prompt.boundary_token_ids)
        tokenizer.caption_prefix = " "  # the caption follows "Assistant:"
        return tokenizer

    def create_module(
        self, tokenizer: CaptionTokenizer, train: CaptionCollator, validation: CaptionCollator
    ) -> SmolVlmModule:
        module = SmolVlmModule(
            AdaptedLlama(self._llama), tokenizer, self._prompt.token_ids, self._column_token_count
        )
        inject_lora(module.lora_model, self.recipe, LORA_TARGETS)
        self.initialize_module(module, train, validation)
        return module

    def write_model_files(self, directory: Path) -> ModelConfig:
        """The cached int8 graphs are copied, with the adapter added to the step graph."""
        settings, prompt = self.recipe.adapter, self._prompt.token_ids
        weights, graphs = self.module.cpu().state_dict(), self._checkpoint.get_int8_directory()
        save_weights(weights, directory / files.CAPTIONER_WEIGHTS)
        self._tower.copy_to(directory)
        for path in graphs.glob(f"{files.PREFILL_GRAPH}*"):  # includes external data
            shutil.copyfile(path, directory / path.name)
        step = onnx.load(graphs / files.STEP_GRAPH)
        add_lora_branches(step.graph, weights, settings.scale)
        save_graph(step, directory / files.STEP_GRAPH)
        adapter = AdapterConfig(
            self.store_base(self._checkpoint.directory, directory),
            settings.prompt,
            settings.scale,
            tuple(prompt.prefix_ids),
            tuple(prompt.suffix_ids),
            self._column_token_count,
        )
        config = ModelConfig(self._tower.config, self.device_config.precision, adapter=adapter)
        return self.module.write_decoding_settings(config, directory)
