"""Creation of the model to train: from scratch, around a pretrained GPT-2, or from a parent."""

import itertools
import math
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cutline.data.dataset import HashedSamples, SkippedSample
from cutline.errors import CutlineError
from cutline.features.cache import (
    EstimateCallback,
    RowOrError,
    get_cached_pixels,
    get_or_compute_rows,
    stream_encoder_pixels,
)
from cutline.features.encoded_dataset import EncodedDataset, build_encoded_dataset
from cutline.features.extractor import FeatureExtractor
from cutline.features.store import FeatureStore
from cutline.features.text_embeddings import TextEmbedder
from cutline.inference.generation import DecodingConstraints
from cutline.inference.trained_model import create_decoding_constraints, load_tokenizer
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig, NoiseConfig
from cutline.models.convert_hf.gpt2 import Gpt2Checkpoint
from cutline.models.model_directory import (
    CAPTIONER_WEIGHTS,
    ENCODER_WEIGHTS,
    ModelDirectory,
)
from cutline.models.weights import load_captioner, load_encoder
from cutline.ocr.tokens import OcrTokens
from cutline.tokenization.copy_vocabulary import remove_copyable_words
from cutline.tokenization.placeholders import PLACEHOLDER
from cutline.tokenization.tokenizer import FIRST_SUBWORD_ID, CaptionTokenizer
from cutline.training.collator import CaptionCollator
from cutline.training.compact.module import CompactModule
from cutline.training.config import ProjectorSettings, Recipe
from cutline.training.training_data import TrainingData
from cutline.training.training_module import DatasetSplit
from cutline.utils.hub import TOKENIZER_FILES, WEIGHT_FILES, resolve_checkpoint_directory
from cutline.utils.parallel import MAX_BATCH_SIZE, map_valid_rows

_POSITION_EMBEDDINGS_KEY = "decoder.positions.weight"
_MAX_CALIBRATION_IMAGES, _MAX_CALIBRATION_IMAGES_UNFROZEN = 1024, 64
_MAX_CALIBRATION_ELEMENTS = 30_000_000
_MAX_COLOR_ROWS, _MAX_COLOR_TOKENS, _MIN_ROWS_PER_COLOR_TOKEN = 3000, 256, 8


class ModelFactory:
    """Builds a recipe's tokenizer and module. The constructor fetches the pretrained parts."""

    def __init__(
        self, recipe: Recipe, extractor: FeatureExtractor, parent: ModelDirectory | None
    ) -> None:
        if not parent:
            _check_projector(recipe.bridge, extractor.config.grid_size**2)
        self.extractor, self._parent = extractor, parent
        self._gpt2: Gpt2Checkpoint | None = None
        self.pretrained_tokenizer: CaptionTokenizer | None = None
        if parent:
            self.pretrained_tokenizer = load_tokenizer(parent)
        elif name := recipe.decoder.name:
            directory = resolve_checkpoint_directory(name, (*WEIGHT_FILES, *TOKENIZER_FILES))
            self._gpt2 = gpt2 = Gpt2Checkpoint.open(directory)
            self.pretrained_tokenizer = CaptionTokenizer.from_pretrained(directory)
            keys = {"width": "n_embd", "layers": "n_layer", "heads": "n_head"}
            recipe = recipe.with_updates(decoder={key: gpt2.config[keys[key]] for key in keys})
        elif name := recipe.vocabulary.name:
            self.pretrained_tokenizer = CaptionTokenizer.from_pretrained(
                resolve_checkpoint_directory(name, TOKENIZER_FILES)
            )
        self.recipe = recipe
        """With a pretrained decoder, the recipe has that decoder's sizes."""

    @property
    def top_layer_count(self) -> int:
        """The number of fine-tuned encoder layers if their input can be cached, or else 0."""
        settings, depth = self.recipe.encoder, self.extractor.config.vision.num_layers
        if (
            isinstance(settings.unfreeze, str)
            or settings.augmentation
            or settings.unfreeze >= depth
        ):
            return 0
        return settings.unfreeze

    def get_encoder_inputs(
        self, samples: HashedSamples, device: str, on_estimate: EstimateCallback
    ) -> tuple[EncodedDataset, list[SkippedSample]]:
        """Return a fine-tuned encoder's cached input for each sample, and the unreadable samples.

        That is its pixels or, with `top_layer_count`, the hidden states that enter the top layers.
        """
        paths = {content_hash: sample.path for sample, content_hash in samples}
        size = self.extractor.config.vision.image_size
        if not (layer_count := self.top_layer_count):
            on_estimate(0)
            return build_encoded_dataset(samples, get_cached_pixels(paths, self.extractor.config))
        encoder = load_encoder(
            self.extractor.config, self.extractor.directory / ENCODER_WEIGHTS
        ).to(device)

        def run_frozen_layers(pixels: list[NDArray[np.uint8]]) -> list[NDArray[np.float32]]:
            batch = torch.from_numpy(np.stack(pixels)).to(device)
            return list(encoder.run_frozen_layers(batch, layer_count).cpu().numpy())

        def compute_rows(missing_paths: list[Path]) -> Iterator[RowOrError]:
            pixels = stream_encoder_pixels(missing_paths, self.extractor.config)
            for batch in itertools.batched(pixels, 2 if device == "cpu" else MAX_BATCH_SIZE):
                yield from map_valid_rows(batch, run_frozen_layers)

        store = FeatureStore(
            f"trunk{layer_count}x{self.extractor.get_cache_key('float')}",
            run_frozen_layers([np.zeros((size, size, 3), np.uint8)])[0].shape,
            "<f4",
        )
        rows = get_or_compute_rows(store, paths, compute_rows, "Encoding", on_estimate)
        return build_encoded_dataset(samples, rows)

    def create_tokenizer(self, train_split: DatasetSplit, data: TrainingData) -> CaptionTokenizer:
        if self.pretrained_tokenizer:
            return self.pretrained_tokenizer
        captions = [text for sample in train_split.samples for text in data.list_templates(sample)]
        if ocr_tokens := train_split.inputs.ocr_tokens:
            ocr_words = [
                tokens.words
                for sample, tokens in zip(train_split.samples, ocr_tokens, strict=True)
                for _ in sample.captions
            ]
            captions = remove_copyable_words(captions, ocr_words)
        settings = self.recipe.vocabulary
        if not data.input_columns:
            return CaptionTokenizer.train(captions, settings.size, settings.least_count)
        placeholders = {text for caption in captions for text in PLACEHOLDER.findall(caption)}
        captions = [PLACEHOLDER.sub("", caption) for caption in captions]
        tokenizer = CaptionTokenizer.train(captions, settings.size, settings.least_count)
        return tokenizer.with_whole_tokens(sorted(placeholders))

    def create_module(
        self,
        tokenizer: CaptionTokenizer,
        max_caption_length: int,
        max_length: int,
        column_count: int,
    ) -> CompactModule:
        """`max_caption_length` is the token count of the longest train or validation caption.

        `max_length` is the limit for a generated one.
        """
        recipe, no_repeat_ngram_size, repetition_check = self.recipe, 0, None
        config, weights = self._load_config_and_weights(len(tokenizer), max_length)
        if self._parent:
            max_length = max(max_length, self._parent.config.max_length or config.max_positions)
        if self._parent and not recipe.training.epochs:
            inherited = create_decoding_constraints(self._parent.config, tokenizer)
            no_repeat_ngram_size = inherited.no_repeat_ngram_size
            repetition_check = inherited.is_repetitive
        if max_caption_length >= config.max_positions:
            if not config.use_word_priors:  # a pretrained decoder, whose positions are fixed
                raise CutlineError(
                    f"A caption has {max_caption_length:,} tokens, and the decoder's maximum is "
                    f"{config.max_positions - 1:,}. Cutline does not truncate captions: shorten it."
                )
            config = replace(config, max_positions=max_length)
        if recipe.training.epochs:
            config = replace(config, use_concept_erasure=bool(recipe.invariance.nuisance))
        config = replace(config, num_columns=column_count or None)
        noise = NoiseConfig(
            **{
                field.name: getattr(recipe.regularisation, field.name)
                for field in fields(NoiseConfig)
            }
        )
        if config.use_concept_erasure:
            # The lexical prior would bypass the eraser, which also needs fixed token positions.
            config = replace(config, use_lexical_prior=False)
            noise = replace(noise, region_dropout=0.0)
        with torch.random.fork_rng([]):
            torch.manual_seed(recipe.training.seed)
            captioner = Captioner(config, noise)
        _load_matching_weights(captioner, weights)
        constraints = DecodingConstraints(
            tokenizer.bos_token_id,
            tokenizer.eos_token_id,
            config.vocab_size,
            min(max_length, config.max_positions),
            no_repeat_ngram_size,
            repetition_check,
        )
        if not (unfreeze := recipe.encoder.unfreeze):
            return CompactModule(captioner, tokenizer, constraints)
        encoder = load_encoder(self.extractor.config, self.extractor.directory / ENCODER_WEIGHTS)
        encoder.unfreeze(unfreeze if isinstance(unfreeze, int) else None)
        return CompactModule(
            captioner,
            tokenizer,
            constraints,
            encoder,
            recipe.encoder.augmentation,
            self.top_layer_count,
        )

    @torch.no_grad()
    def initialize_module(
        self, module: CompactModule, collator: CaptionCollator, device: str
    ) -> None:
        """Set the feature statistics, the unigram bias and the lexical prior from training data."""
        captioner, tokenizer, inputs = module.eval().captioner, module.tokenizer, collator.inputs
        config = captioner.config
        image_count = min(
            _MAX_CALIBRATION_IMAGES if module.encoder is None else _MAX_CALIBRATION_IMAGES_UNFROZEN,
            _MAX_CALIBRATION_ELEMENTS // (config.num_image_tokens * config.feature_size) + 2,
        )
        indices = np.unique(np.linspace(0, len(inputs) - 1, image_count, dtype=int))
        features = torch.cat(
            [
                module.prepare_inputs(batch).features
                for batch in module.split_into_batches(inputs.select(indices))
            ]
        )
        captioner.projector.calibrate(features)  # [images, tokens, channels]

        counts = collator.count_tokens(config.vocab_size)
        ids_by_frequency = np.argsort(-counts, kind="stable")
        if captioner.output_bias is not None:
            captioner.output_bias[:] = torch.from_numpy(
                np.log((counts + 0.1) / counts.sum())
            ).float()
        if inputs.ocr_tokens:
            _calibrate_color_sampler(
                module, collator, inputs.ocr_tokens, ids_by_frequency[:_MAX_COLOR_TOKENS]
            )
        if captioner.lexical_prior is None:
            return
        word_ids = [
            token_id
            for token_id in ids_by_frequency[: np.count_nonzero(counts)].tolist()
            if token_id >= FIRST_SUBWORD_ID and _starts_word(tokenizer.get_token(token_id))
        ][: self.recipe.vocabulary.hints]
        if word_ids and (embedder := TextEmbedder(self.extractor, device)).is_available:
            embeddings = torch.as_tensor(
                embedder.embed_words(
                    [tokenizer.get_token(token_id).strip() for token_id in word_ids]
                ),
                device=features.device,
            )
            captioner.lexical_prior.calibrate(torch.tensor(word_ids), embeddings, features[:, 0])

    def _load_config_and_weights(
        self, vocab_size: int, max_positions: int
    ) -> tuple[CaptionerConfig, dict[str, Tensor]]:
        if self._parent:
            config = self._parent.config.captioner
            return config, load_captioner(
                config, self._parent.get_file(CAPTIONER_WEIGHTS)
            ).state_dict()
        token_count, feature_size = self.extractor.config.feature_shape
        decoder, projector, ocr = self.recipe.decoder, self.recipe.bridge, self.recipe.text
        if self._gpt2:
            config, weights = self._gpt2.read_weights(token_count, feature_size)
            weights = {name: tensor for name, tensor in weights.items() if "bridge" not in name}
        else:
            config, weights = (
                CaptionerConfig(
                    token_count,
                    feature_size,
                    vocab_size,
                    max_positions,
                    hidden_size=decoder.width,
                    num_layers=decoder.layers,
                    num_heads=decoder.heads,
                    intermediate_size=4 * decoder.width,
                    use_lexical_prior=not self.pretrained_tokenizer,
                ),
                {},
            )
        selects_tokens = projector.kind in ("queries", "informative")
        config = replace(
            config,
            projector_type=projector.kind,
            num_projector_tokens=projector.tokens or (token_count - 1 if selects_tokens else 0),
            num_ocr_layers=ocr.layers if ocr.read == "always" else 0,
        )
        return config, weights


def _check_projector(settings: ProjectorSettings, region_count: int) -> None:
    if (token_count := settings.tokens) and settings.kind == "linear":
        raise CutlineError(
            f"bridge.tokens={token_count} has no effect with bridge.kind='linear', which keeps "
            "every token. Set another bridge.kind."
        )
    if settings.kind == "grid" and math.isqrt(token_count) ** 2 != token_count:
        raise CutlineError(f"bridge.tokens={token_count} must be a square number for a grid.")
    if token_count > region_count:
        raise CutlineError(
            f"bridge.tokens={token_count} exceeds the encoder's {region_count} region tokens. "
            "Set encoder.grid=0 to keep every patch."
        )


def _load_matching_weights(captioner: Captioner, weights: dict[str, Tensor]) -> None:
    """Load the matching `weights`. Other tensors and added positions are unchanged."""
    initial_weights = captioner.state_dict()
    weights = {name: tensor for name, tensor in weights.items() if name in initial_weights}
    if (positions := weights.get(_POSITION_EMBEDDINGS_KEY)) is not None:
        weights[_POSITION_EMBEDDINGS_KEY] = torch.cat(
            [positions, initial_weights[_POSITION_EMBEDDINGS_KEY][len(positions) :]]
        )
    try:
        captioner.load_state_dict(initial_weights | weights)
    except RuntimeError as error:
        raise CutlineError(f"The decoder's weights do not match its config.json: {error}") from None


def _calibrate_color_sampler(
    module: CompactModule,
    collator: CaptionCollator,
    ocr_tokens: Sequence[OcrTokens],
    token_ids: NDArray[np.int64],
) -> None:
    """Choose the thumbnail pixels whose colors best predict which of `token_ids` a row has."""
    stride = len(collator.rows) // _MAX_COLOR_ROWS + 1
    # [rows, tokens]
    has_token = np.array([np.isin(token_ids, row.targets[1]) for row in collator.rows[::stride]])
    row_counts = has_token.sum(0)
    has_token = has_token[:, row_counts >= min(_MIN_ROWS_PER_COLOR_TOKEN, row_counts.max())]
    thumbnails = np.stack(
        [ocr_tokens[index].thumbnail for index in collator.image_indices[::stride]]
    )
    sampler = module.captioner.color_sampler
    # On the CPU, as MPS lacks some of the linear algebra.
    sampler.cpu().calibrate(torch.from_numpy(thumbnails), torch.from_numpy(has_token).float())
    sampler.to(module.device)


def _starts_word(token: str) -> bool:
    """A word starts with a space, except in Chinese and Japanese, whose characters are wide."""
    is_wide = unicodedata.east_asian_width(token[0]) == "W"
    return token.strip()[:1].isalnum() and (token[0] == " " or is_wide)
