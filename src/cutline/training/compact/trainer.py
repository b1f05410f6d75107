"""The `Trainer` of the compact model."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from cutline.data.dataset import HashedSamples
from cutline.errors import PictureError
from cutline.features.encoded_dataset import EncodedDataset
from cutline.features.extractor import save_encoder
from cutline.features.similarity import Vectors, normalize_vectors
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.model import Caption
from cutline.inference.reranking.reranker import Reranker
from cutline.models import model_directory as files
from cutline.models.config import ModelConfig
from cutline.models.model_directory import ModelDirectory
from cutline.models.weights import save_weights
from cutline.ocr.distractors import add_distractors
from cutline.ocr.reader import OcrReader
from cutline.ocr.tokens import OcrTokens
from cutline.onnx_graphs.conversion import export_captioner
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.auto_config import create_ocr_reader
from cutline.training.callbacks import Callback
from cutline.training.checkpoint import CheckpointManager
from cutline.training.collator import CaptionCollator
from cutline.training.compact.model_factory import ModelFactory
from cutline.training.compact.module import CompactModule
from cutline.training.compact.repetition import select_repetition_limits
from cutline.training.compact.reranking import (
    MIN_VALIDATION_IMAGES,
    create_reranker,
    select_reranker,
)
from cutline.training.compact.time_estimate import estimate_training_seconds
from cutline.training.config import Recipe
from cutline.training.distributed import ProcessGroup
from cutline.training.gradient_trainer import GradientTrainer, get_max_length
from cutline.training.objectives.invariance import InvarianceObjective
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit


class CompactTrainer(GradientTrainer):
    module: CompactModule
    ocr_reader: OcrReader | None = None
    reranker: Reranker | None = None

    def __init__(
        self,
        recipe: Recipe,
        data: TrainingData,
        processes: ProcessGroup,
        parent: ModelDirectory | None = None,
    ) -> None:
        if recipe.encoder.unfreeze == "auto":
            recipe = recipe.with_updates(
                encoder={"unfreeze": 0 if processes.device == "cpu" else "all"}
            )
        super().__init__(recipe, data, processes, parent)
        self.recipe = self.model_factory.recipe

    @functools.cached_property
    def model_factory(self) -> ModelFactory:
        return ModelFactory(self.recipe, self.extractor, self.parent)

    def estimate_seconds(self) -> float:
        captions, fit_count = self.data.expected_train_captions, 1 + self.will_refit
        return estimate_training_seconds(
            self.model_factory,
            captions,
            self.processes.device,
            fit_count,
            len(self.data.fitted_samples) - len(captions),
        )

    def compute_image_inputs(self) -> EncodedDataset:
        self.model_factory.extractor = self.extractor  # `open_checkpoints` may have replaced it
        if not self.recipe.encoder.unfreeze:
            return super().compute_image_inputs()
        return self._encode_images(
            lambda samples: self.model_factory.get_encoder_inputs(
                samples, self.processes.device, self.log_estimate
            )
        )

    def create_inputs(self, encoded: EncodedDataset, train_count: int) -> CaptionerInputs:
        samples, ocr_tokens = encoded.hashed_samples, None
        if self.uses_ocr:
            with self.processes.local_main_first():
                self.ocr_reader = create_ocr_reader(
                    self.recipe, self.parent, samples[:train_count], self.device_config.device
                )
            ocr_tokens = self.processes.fill_cache_and_read(
                functools.partial(self._read_ocr_tokens, self.ocr_reader), samples
            )
        return replace(super().create_inputs(encoded, train_count), ocr_tokens=ocr_tokens)

    @torch.no_grad()
    def embed_images(self, split: DatasetSplit) -> Vectors | None:
        if (module := self.module.eval()).encoder is None:
            return super().embed_images(split)
        batches = map(module.prepare_inputs, module.split_into_batches(split.inputs))
        summaries = torch.cat([batch.features[:, 0].float().cpu() for batch in batches])
        return normalize_vectors(summaries.numpy())

    def create_tokenizer(self) -> CaptionTokenizer:
        return self.model_factory.create_tokenizer(self.train_split, self.data)

    def create_module(
        self, tokenizer: CaptionTokenizer, train: CaptionCollator, validation: CaptionCollator
    ) -> CompactModule:
        factory, longest = self.model_factory, max(train.max_length, validation.max_length)
        module = factory.create_module(
            tokenizer, longest, get_max_length(train, validation), len(self.data.input_columns)
        )
        module.to(self.processes.device)
        if not (self.parent or self.recipe.decoder.name):
            # The loss on tokens unseen in training only rises, and would select too early an epoch.
            validation.exclude_tokens(train.count_tokens(len(tokenizer)) == 0)
        if not self.parent:
            with self.processes.local_main_first():
                factory.initialize_module(module, train, self.device_config.device)
        return module

    def augment_train_split(self) -> DatasetSplit:
        """A run that began under split version 1 continues on the inputs that it had."""
        split, has_noise = self.train_split, self.recipe.regularisation.word_dropout > 0
        if not (split.inputs.ocr_tokens and has_noise and self.data.split_version > 1):
            return split
        captions = [" ".join(sample.captions) for sample in split.samples]
        ocr_tokens = add_distractors(split.inputs.ocr_tokens, captions, self.recipe.training.seed)
        return replace(split, inputs=replace(split.inputs, ocr_tokens=ocr_tokens))

    def prepare_cross_entropy(self) -> None:
        if (settings := self.recipe.invariance).nuisance:
            self.objective.invariance = InvarianceObjective(
                settings, self.data.dataset, self.train_split, self.module
            )

    def select_constraints(self) -> None:
        self._looping_fraction = select_repetition_limits(
            self.module, self.train_split, self.validation_split, self.processes
        )

    def select_decoding(self, captions: Sequence[Caption]) -> Sequence[Caption]:
        """Samples cost too much with a pretrained vocabulary, and neighbors bypass an eraser."""
        module = self.module
        if (
            self.recipe.model.rerank == "never"
            or len(captions) < MIN_VALIDATION_IMAGES
            or self.uses_ocr
            or module.encoder
            or module.tokenizer.boundary_token_ids
            or module.captioner.config.use_concept_erasure
        ):
            return captions
        self.reranker, captions = select_reranker(
            module,
            create_reranker(self.train_split, self.data),
            self.validation_split.select_first(len(captions)),
            captions,
            self.processes,
        )
        return captions

    def refit(self, checkpoints: CheckpointManager | None, callbacks: Sequence[Callback]) -> None:
        super().refit(checkpoints, callbacks)
        if self.reranker:
            reranker = create_reranker(self.train_split, self.data)
            self.reranker = replace(reranker, neighbor_weight=self.reranker.neighbor_weight)

    def write_model_files(self, directory: Path) -> ModelConfig:
        module, reader = self.module.cpu(), self.ocr_reader
        encoder_config, precision = self.extractor.config, self.device_config.precision
        if module.encoder is None:
            self.extractor.copy_to(directory)
        else:
            encoder_config = save_encoder(module.encoder, encoder_config, directory)
            precision = "float"
        if reader:
            reader.copy_to(directory)
        if self.reranker:
            self.reranker.save(directory)
        save_weights(module.captioner.state_dict(), directory / files.CAPTIONER_WEIGHTS)
        export_captioner(
            module.captioner, directory / files.PREFILL_GRAPH, directory / files.STEP_GRAPH
        )
        config = ModelConfig(encoder_config, precision, module.captioner.config)
        config = replace(
            config,
            ocr_image_size=reader.image_size if reader else 0,
            has_reranker=bool(self.reranker),
        )
        return module.write_decoding_settings(config, directory)

    def _read_ocr_tokens(self, reader: OcrReader, samples: HashedSamples) -> list[OcrTokens]:
        paths = {content_hash: sample.path for sample, content_hash in samples}
        get_result, ocr_tokens = reader.read_cached(paths, self.log_estimate), []
        for _, content_hash in samples:
            if isinstance(result := get_result(content_hash), PictureError):
                raise result  # the image was readable when it was encoded
            ocr_tokens.append(OcrTokens.from_result(result))
        return ocr_tokens
