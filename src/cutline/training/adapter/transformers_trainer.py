"""The `Trainer` of an adapter for any transformers checkpoint that has no tuned path."""

import functools
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from cutline.data.dataset import HashedSamples, SkippedSample
from cutline.errors import CutlineError
from cutline.features.encoded_dataset import EncodedDataset, build_encoded_dataset
from cutline.inference.pretrained_model import DEFAULT_PROMPT
from cutline.inference.transformers_model import TransformersCheckpoint
from cutline.models.config import AdapterConfig, ModelConfig
from cutline.models.model_directory import CAPTIONER_WEIGHTS, ModelDirectory
from cutline.models.transformers_vlm.captioner import create_rejection_error, load_reduced_image
from cutline.models.weights import save_weights
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.adapter.lora import LoraTrainer, get_base_name, inject_lora
from cutline.training.adapter.transformers_module import TransformersModule, find_lora_targets
from cutline.training.collator import CaptionCollator
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit
from cutline.utils.cached_artifacts import hash_checkpoint
from cutline.utils.hub import list_weight_files
from cutline.utils.parallel import catch_image_errors, parallel_map

_TIMED_IMAGE_SIZE, _TIMED_CAPTION_TOKENS = (640, 480), 16
# The cost of a training step and of a beam search, in forward passes over one caption.
_STEP_PASSES, _GENERATION_PASSES = 3, 4


class TransformersTrainer(LoraTrainer):
    packs_captions = False
    module: TransformersModule

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        processes: ProcessGroup,
        parent: ModelDirectory | None,
    ) -> None:
        self._checkpoint = TransformersCheckpoint.from_name(get_base_name(recipe, parent))
        super().__init__(recipe, data, processes, parent)
        # The default is a chat message. Without a chat template, a model has its own default.
        prompt = None if recipe.adapter.prompt == DEFAULT_PROMPT else recipe.adapter.prompt
        self._captioner = self._checkpoint.load_captioner(processes.device, prompt)
        self._targets = find_lora_targets(self._captioner)
        if not self._targets or not hasattr(self._captioner.tokenizer, "backend_tokenizer"):
            raise CutlineError(
                f"{self.base_name} cannot be adapted. That needs a tokenizer.json, and a text "
                "decoder with torch.nn.Linear layers."
            )

    def compute_model_hashes(self) -> dict[str, str]:
        weights_hash = hash_checkpoint(list_weight_files(self._checkpoint.directory))
        return super().compute_model_hashes() | {"the pretrained model": weights_hash}

    @torch.no_grad()
    def estimate_seconds(self) -> float:
        """Time one image, since the architecture's operation count is unknown."""
        start_time = time.perf_counter()
        prompt = self._captioner.encode_image(Image.new("RGB", _TIMED_IMAGE_SIZE))
        encoded_time = time.perf_counter()
        length = self._captioner.limit_length(prompt, _TIMED_CAPTION_TOKENS)
        token_ids = prompt.token_ids.new_full((1, length), self._captioner.eos_token_id)
        prompt.compute_caption_logits(token_ids).sum().item()  # waits for the device
        pass_seconds = time.perf_counter() - encoded_time

        training, scst = self.recipe.training, self.recipe.self_critical
        captions, image_count = self.data.expected_train_captions, len(self.data.fitted_samples)
        caption_count = sum(map(len, captions))
        epochs = training.count_epochs(-(-caption_count // training.batch_captions))
        step_count = caption_count * epochs * (1 + self.will_refit)
        step_count += len(captions) * scst.epochs * scst.samples
        generation_count = 2 * (image_count - len(captions)) + image_count * scst.epochs
        pass_count = _STEP_PASSES * step_count + _GENERATION_PASSES * generation_count
        encoding_seconds = (image_count + generation_count) * (encoded_time - start_time)
        return encoding_seconds + pass_count * pass_seconds

    def compute_image_inputs(self) -> EncodedDataset:
        """Drop the images that the processor rejects, so that none stops a later step."""

        @catch_image_errors
        def check_image(path: Path) -> NDArray[Any]:
            try:
                self._captioner.processor.image_processor(load_reduced_image(path))
            except ValueError as error:
                raise create_rejection_error(str(path), error) from None
            return np.array(str(path))

        def check_samples(samples: HashedSamples) -> tuple[EncodedDataset, list[SkippedSample]]:
            paths = {content_hash: sample.path for sample, content_hash in samples}
            rows = dict(zip(paths, parallel_map(check_image, paths.values()), strict=True))
            return build_encoded_dataset(samples, rows)

        return self._encode_images(check_samples)

    def embed_images(self, split: DatasetSplit) -> None:
        return None

    def create_tokenizer(self) -> CaptionTokenizer:
        captioner = self._captioner
        source = captioner.tokenizer.backend_tokenizer.to_str()
        tokenizer = CaptionTokenizer(source, (captioner.eos_token_id,) * 2)
        tokenizer.caption_prefix = captioner.reply_prefix
        return tokenizer

    def create_module(
        self, tokenizer: CaptionTokenizer, train: CaptionCollator, validation: CaptionCollator
    ) -> TransformersModule:
        """A refit resets the one module, which keeps its encoded images."""
        module, initial_weights = self._initial_module
        module.load_state_dict(initial_weights)
        self.initialize_module(module, train, validation)
        max_length = min(module.constraints.max_length, self._captioner.max_length)
        module.constraints = replace(module.constraints, max_length=max_length)
        return module

    def write_model_files(self, directory: Path) -> ModelConfig:
        weights = {name: weight.cpu() for name, weight in self.module.state_dict().items()}
        save_weights(weights, directory / CAPTIONER_WEIGHTS)
        base = self.store_base(self._checkpoint.directory, directory)
        adapter = AdapterConfig(base, self._captioner.prompt or "", self.recipe.adapter.scale)
        config = ModelConfig(None, "float", has_onnx_graphs=False, adapter=adapter)
        return self.module.write_decoding_settings(config, directory)

    @functools.cached_property
    def _initial_module(self) -> tuple[TransformersModule, dict[str, torch.Tensor]]:
        module = TransformersModule(self._captioner, self.create_tokenizer())
        inject_lora(module.lora_model, self.recipe, self._targets)
        for weight in module.parameters():
            if weight.requires_grad:  # PEFT gave it the base's dtype, which may be bfloat16
                weight.data = weight.data.float()
        return module, {name: weight.clone() for name, weight in module.state_dict().items()}
