"""The `Model` of a Cutline model directory: a trained model, an export or a converted one."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from cutline.data.images import hash_image_file
from cutline.errors import CutlineError, PictureError
from cutline.features.cache import get_cached_features
from cutline.features.extractor import EncoderBackend, FeatureExtractor
from cutline.features.rectification.rectifier import Rectifier, route_photos
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.checks.caption_checker import CaptionChecker
from cutline.inference.checks.checked_captioner import CheckedCaptioner
from cutline.inference.decoding_captioner import DecoderBackend, DecodingCaptioner
from cutline.inference.feature_model import FeatureCaptioner, FeatureModel
from cutline.inference.generation import (
    DecodingConstraints,
    GenerationConfig,
    create_repetition_check,
)
from cutline.inference.model import Caption, CaptionInput, split_input
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.pretrained_model import SmolVlmCheckpoint
from cutline.inference.reranking.captioner import RerankingCaptioner
from cutline.inference.reranking.reranker import Reranker
from cutline.inference.retrieval import CaptionRetriever
from cutline.models import model_directory as files
from cutline.models.config import ModelConfig
from cutline.models.decoder_state import PromptInputs
from cutline.models.model_directory import ModelDirectory
from cutline.ocr.result import OcrResult
from cutline.onnx_graphs.sessions import OnnxEncoder, SessionFactory, SessionPool
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.utils.devices import DeviceConfig
from cutline.utils.hashing import hash_file_metadata, hash_value
from cutline.utils.parallel import MAX_BATCH_SIZE, catch_image_errors, map_valid_rows, parallel_map

if TYPE_CHECKING:
    from cutline.models.adapted_llama import AdaptedLlama
    from cutline.models.captioner import Captioner

type _CachedRow = tuple[NDArray[Any], OcrResult | None, Mapping[str, str]]


class TrainedModel(FeatureModel):
    def __init__(
        self,
        directory: ModelDirectory,
        device_config: DeviceConfig,
        session_factory: SessionFactory = SessionPool,
    ) -> None:
        config, self.extractor = directory.config, FeatureExtractor.from_model(directory)
        encoder: EncoderBackend
        if device_config.precision == "float" and not config.export_precision:
            directory.get_file(files.ENCODER_WEIGHTS)  # raises if the file is missing
            encoder = self.extractor.load_backend(device_config)
        elif config.has_onnx_graphs:
            encoder = OnnxEncoder(session_factory(directory.get_file(files.ENCODER_GRAPH)))
        else:
            self.extractor = self.extractor.ensure_onnx_graph()
            encoder = self.extractor.load_backend(device_config)
        self._ocr_reader = None
        if config.ocr_image_size:  # imported here because only OCR needs OpenCV
            from cutline.ocr.reader import OcrReader

            self._ocr_reader = OcrReader.from_model(directory, device_config.device)
        weights_path = directory.get_file(
            files.STEP_GRAPH if config.has_decoder_graphs else files.CAPTIONER_WEIGHTS
        )
        encoder_key = self.extractor.get_cache_key(device_config.precision)
        captioner = load_feature_captioner(directory, device_config, session_factory)
        checker = CaptionChecker.load(directory)
        super().__init__(
            device_config,
            hash_value([encoder_key, hash_file_metadata([weights_path])]),
            GenerationConfig(),
            directory,
            encoder=encoder,
            image_size=config.encoder.vision.image_size,
            resize=config.encoder.resize,
            captioner=CheckedCaptioner(captioner, config, checker) if checker else captioner,
            run_ocr=self._ocr_reader.read_image if self._ocr_reader else None,
            rectifier=Rectifier.load(directory.path) if config.has_rectifier else None,
        )

    def stream_cached_captions(
        self, paths: Sequence[CaptionInput[Path]], config: GenerationConfig
    ) -> Iterator[Caption | PictureError]:
        return route_photos(
            self.rectifier,
            paths,
            lambda value: split_input(value)[0],
            lambda scans: self._caption_whole_files(scans, config),
            lambda photos: self.stream_captions(photos, len(photos), config),
        )

    def _caption_whole_files(
        self, paths: Sequence[CaptionInput[Path]], config: GenerationConfig
    ) -> Iterator[Caption | PictureError]:
        pairs = [split_input(value) for value in paths]
        image_paths = [path for path, _ in pairs]
        hashes = list(parallel_map(catch_image_errors(hash_image_file), image_paths))
        paths_by_hash = {
            key: path for key, path in zip(hashes, image_paths, strict=True) if isinstance(key, str)
        }
        cached_features = get_cached_features(paths_by_hash, self.extractor, self.device_config)
        get_ocr_result = (
            self._ocr_reader.read_cached(paths_by_hash) if self._ocr_reader else lambda _: None
        )

        def get_row(index: int) -> _CachedRow | PictureError:
            if isinstance(content_hash := hashes[index], PictureError):
                return content_hash
            if isinstance(features := cached_features[content_hash], PictureError):
                return features
            if isinstance(ocr_result := get_ocr_result(content_hash), PictureError):
                return ocr_result
            return features, ocr_result, pairs[index][1]

        def caption_indices(batch: Sequence[int]) -> list[Caption | PictureError]:
            return map_valid_rows(
                list(map(get_row, batch)),
                lambda rows: self.captioner.generate_captions(
                    CaptionerInputs.from_rows(*zip(*rows, strict=True)), config, thread_count=1
                ),
            )

        batches = itertools.batched(range(len(hashes)), MAX_BATCH_SIZE)
        return itertools.chain.from_iterable(parallel_map(caption_indices, batches))


def load_feature_captioner(
    directory: ModelDirectory, device_config: DeviceConfig, session_factory: SessionFactory
) -> FeatureCaptioner:
    config = directory.config
    if config.kind == "retrieval":
        return CaptionRetriever.load(directory)
    tokenizer = load_tokenizer(directory)
    # A compact model's graphs are float. An adapter's are int8, unless it is a float export.
    has_precision = config.kind == "compact" or device_config.precision == (
        config.export_precision or "int8"
    )
    decoder: DecoderBackend
    if device_config.device == "cpu" and config.has_onnx_graphs and has_precision:
        for name in (files.PREFILL_GRAPH, files.STEP_GRAPH):
            directory.get_file(name)  # raises if the file is missing
        decoder = OnnxDecoder.open(directory.path, session_factory)
    else:
        from cutline.inference.accelerator.decoder import create_torch_decoder

        decoder = create_torch_decoder(load_torch_decoder(directory), device_config.device)
    captioner = DecodingCaptioner(
        decoder,
        tokenizer,
        create_decoding_constraints(config, tokenizer),
        get_prompt(config),
        config.column_token_count,
    )
    return (
        RerankingCaptioner(captioner, Reranker.load(directory))
        if config.has_reranker
        else captioner
    )


def load_tokenizer(directory: ModelDirectory) -> CaptionTokenizer:
    path = directory.get_file(files.TOKENIZER_FILE)
    return CaptionTokenizer.load(path, directory.config.boundary_token_ids)


def get_prompt(config: ModelConfig) -> PromptInputs[Sequence[int]] | None:
    adapter = config.adapter
    return PromptInputs(adapter.prefix_ids, adapter.suffix_ids) if adapter else None


def create_decoding_constraints(
    config: ModelConfig, tokenizer: CaptionTokenizer
) -> DecodingConstraints:
    return DecodingConstraints(
        tokenizer.bos_token_id,
        tokenizer.eos_token_id,
        len(tokenizer) if config.adapter else config.captioner.vocab_size,
        config.max_length or config.captioner.max_positions,
        config.no_repeat_ngram_size,
        create_repetition_check(tokenizer.decode) if config.blocks_repetition else None,
    )


def load_torch_decoder(directory: ModelDirectory) -> "Captioner | AdaptedLlama":
    from cutline.models.adapted_llama import AdaptedLlama
    from cutline.models.weights import load_captioner, load_weights

    weights_path = directory.get_file(files.CAPTIONER_WEIGHTS)
    if adapter := directory.config.adapter:
        llama = open_base_checkpoint(directory).load_llama()
        return AdaptedLlama.from_lora_weights(llama, load_weights(weights_path), adapter.scale)
    return load_captioner(directory.config.captioner, weights_path)


def open_base_checkpoint(directory: ModelDirectory) -> SmolVlmCheckpoint:
    """Fetch the pretrained model of a SmolVLM adapter."""
    if checkpoint := SmolVlmCheckpoint.from_name(directory.base_name):
        return checkpoint
    raise CutlineError(f"{directory.base_name} is not the SmolVLM model of {directory.path}.")
