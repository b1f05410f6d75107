"""The GPU path, simulated on a CPU and on a real GPU, against the search on the host."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from simulated_gpu import simulate_gpu
from support import write_random_image

import cutline
from cutline.errors import CutlineError, PictureError
from cutline.features.cache import encode_images
from cutline.features.torch_encoder import DeviceEncoder, TorchEncoder
from cutline.inference.accelerator import decoder as device_decoder
from cutline.inference.accelerator.beam_search import DeviceBeamSearch
from cutline.inference.accelerator.decoder import DeviceDecoder
from cutline.inference.generation import (
    DecodingConstraints,
    GenerationConfig,
    generate_tokens,
    run_beam_search,
)
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.torch_backend import TorchDecoder, move_to_device
from cutline.inference.trained_model import load_torch_decoder
from cutline.models.adapted_llama import AdaptedLlama
from cutline.models.captioner import Captioner
from cutline.models.config import (
    HASHES_PER_WORD,
    LAYOUT_FEATURE_COUNT,
    THUMBNAIL_SIZE,
    CaptionerConfig,
    EncoderConfig,
    VisionConfig,
)
from cutline.models.decoder_state import DecoderInputs, OcrInputs, PromptInputs
from cutline.models.llama import Llama, LlamaConfig
from cutline.models.model_directory import ModelDirectory
from cutline.models.vision_encoder import VisionEncoder, VisionTower
from cutline.tokenization.copy_vocabulary import VARIANT_COUNT
from cutline.utils import cuda_graphs, torch_devices
from cutline.utils.devices import DeviceConfig

VOCAB_SIZE, IMAGE_COUNT = 12, 7
CONSTRAINTS = DecodingConstraints(1, 0, VOCAB_SIZE, 14)
DECODERS = ["compact", "ocr", "gpt2", "llama", "adapter"]
SEARCHES = [  # beams, length_penalty, no_repeat_ngram_size, max_length
    (1, 1.0, 0, 14),
    (3, 2.0, 2, 14),
    (2, 0.0, 1, 3),
]
VISION_CONFIG = VisionConfig(16, 2, 2, 32, 8, 32, 1e-6, "gelu", 0)


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    """An accelerator that computes in float32. A failed graph capture fails the test."""
    monkeypatch.setattr(cuda_graphs.ReplayedCall, "has_capture_failed", False)
    if request.param == "simulated":
        simulate_gpu(monkeypatch)
        yield "cpu"
    else:
        monkeypatch.setattr(torch_devices, "has_fast_bfloat16", lambda device: False)
        yield DeviceConfig.resolve().device
    assert not cuda_graphs.ReplayedCall.has_capture_failed


def randomize_weights(module):
    module.eval().requires_grad_(False)
    for weight in module.parameters():
        weight += 0.3 * torch.randn_like(weight)
    return module


def create_decoder(kind):
    torch.manual_seed(0)
    if kind in ("llama", "adapter"):
        llama = randomize_weights(Llama(LlamaConfig(VOCAB_SIZE, 8, 2, 4, 2, 8, 16, 1e-5, 100.0)))
        if kind == "llama":
            return llama
        weights = {"lora_A": torch.randn(2, 8), "lora_B": torch.randn(64, 2)}
        weights = {f"blocks.0.qkv.{name}.weight": weight for name, weight in weights.items()}
        return AdaptedLlama.from_lora_weights(llama, weights, 0.2)
    fields = {
        "compact": {},
        "ocr": {"num_ocr_layers": 1},
        "gpt2": {"projector_type": "linear", "use_lexical_prior": False, "use_word_priors": False},
    }[kind]
    config = CaptionerConfig(5, 8, VOCAB_SIZE, CONSTRAINTS.max_length, 16, 2, 2, 32, **fields)
    captioner = randomize_weights(Captioner(config))
    if kind == "gpt2":  # raises the EOS probability
        captioner.decoder.token_embeddings.weight[0] = captioner.decoder.norm.bias
    return captioner


def create_inputs(kind, seed=0):
    rng, shape = np.random.default_rng(seed), (IMAGE_COUNT, 5 + seed)
    inputs = DecoderInputs(rng.normal(size=(IMAGE_COUNT, 5, 8)).astype(np.float16))
    if kind in ("llama", "adapter"):
        return replace(inputs, prompt=PromptInputs(*rng.integers(9, size=(2, IMAGE_COUNT, 3))))
    if kind != "ocr":
        return inputs
    variant_ids = rng.integers(2, VOCAB_SIZE + 5, size=(*shape, VARIANT_COUNT))
    variant_ids[0], variant_ids[1, 2:] = -1, -1  # no words, and two words
    ocr = OcrInputs(
        rng.integers(256, size=(IMAGE_COUNT, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), dtype=np.uint8),
        rng.normal(size=(*shape, LAYOUT_FEATURE_COUNT)).astype(np.float32),
        rng.integers(99, size=(*shape, HASHES_PER_WORD)),
        variant_ids,
    )
    return replace(inputs, ocr=ocr)


def search(backend, inputs, config, constraints=CONSTRAINTS):
    return run_beam_search(backend.prefill(inputs, 1), len(inputs.features), config, constraints)


def create_backends(kind, device):
    module = create_decoder(kind)
    return TorchDecoder(module, "cpu"), DeviceDecoder(copy.deepcopy(module), device)


def assert_equal_hypotheses(actual, expected):
    assert [(h.token_ids, h.is_finished) for h in actual] == [
        (h.token_ids, h.is_finished) for h in expected
    ]
    scores = [hypothesis.log_probability for hypothesis in expected]
    assert [h.log_probability for h in actual] == pytest.approx(scores, abs=1e-3)


@pytest.mark.parametrize("kind", DECODERS)
def test_device_search_returns_every_hypothesis_of_the_host_search(kind, device):
    host, backend = create_backends(kind, device)
    finished_lengths = set()
    for beams, length_penalty, ngram_size, max_length in SEARCHES:
        config = GenerationConfig(beams, length_penalty)
        constraints = replace(CONSTRAINTS, no_repeat_ngram_size=ngram_size, max_length=max_length)
        for seed in range(2):  # the second batch reuses the buffers and replays the graphs
            arguments = create_inputs(kind, seed), config, constraints
            for actual, expected in zip(
                search(backend, *arguments), search(host, *arguments), strict=True
            ):
                assert_equal_hypotheses(actual, expected)
                finished_lengths |= {h.length for h in expected if h.is_finished}
    assert len(finished_lengths) > 2


def test_device_search_replays_two_graphs_and_stops_early(monkeypatch):
    graphs, (_, backend) = simulate_gpu(monkeypatch), create_backends("compact", "cpu")
    backend.module.output_bias[CONSTRAINTS.eos_token_id] = 20
    for seed in range(3):
        search(backend, create_inputs("compact", seed), GenerationConfig())
    # The step is captured first. Of the 3 batches of 4 steps, only the first step is not replayed.
    assert [graph.replay_count for graph in graphs] == [11, 2]


def test_wide_beams_split_the_batch_and_may_exceed_the_vocabulary(device, monkeypatch):
    monkeypatch.setattr(device_decoder, "_MAX_BEAMS_PER_BATCH", 64)
    arguments = create_inputs("compact"), GenerationConfig(16), replace(CONSTRAINTS, max_length=4)
    expected, actual = (
        [best for best, *_ in search(backend, *arguments)]
        for backend in create_backends("compact", device)
    )
    assert_equal_hypotheses(actual, expected)


def test_repetitive_captions_are_searched_again_on_the_host(device):
    def is_repetitive(token_ids):
        return len(set(token_ids)) < len(token_ids)

    (host, backend), inputs = create_backends("llama", device), create_inputs("llama")
    constraints = replace(CONSTRAINTS, max_length=4)
    checked = replace(constraints, is_repetitive=is_repetitive)
    unchecked_results = search(host, inputs, GenerationConfig(), constraints)
    repeats = [is_repetitive(best.token_ids) for best, *_ in unchecked_results]
    assert set(repeats) == {True, False}
    expected, actual = (
        search(each, inputs, GenerationConfig(), checked) for each in (host, backend)
    )
    for index, has_repeat in enumerate(repeats):
        source = expected if has_repeat else unchecked_results
        assert_equal_hypotheses(actual[index][:1], source[index][:1])
        assert not any(h.is_finished and is_repetitive(h.token_ids) for h in actual[index])


@pytest.mark.parametrize("kind", ["ocr", "llama"])
def test_sampling_matches_the_host(kind, device):
    config = GenerationConfig(temperature=0.8, top_k=5)
    expected, actual = (
        generate_tokens(backend.prefill(create_inputs(kind), 1), range(7), config, CONSTRAINTS)
        for backend in create_backends(kind, device)
    )
    assert_equal_hypotheses(actual, expected)


@pytest.mark.parametrize("kind", DECODERS)
def test_search_creates_every_tensor_on_the_device_of_its_inputs(kind):
    module, inputs = create_decoder(kind).to("meta"), move_to_device(create_inputs(kind), "meta")
    constraints = replace(CONSTRAINTS, max_length=2, no_repeat_ngram_size=1)
    results = DeviceBeamSearch(module, inputs, GenerationConfig(), constraints).run(module, inputs)
    assert [(tensor.device.type, len(tensor)) for tensor in results] == [("meta", 2)] * 2


@pytest.mark.parametrize("kind", ["gpt2", "adapter"])
def test_bfloat16_scores_are_near_float32_despite_offset_logits(kind, device, monkeypatch):
    monkeypatch.setattr(torch_devices, "has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr(device_decoder, "_MIN_BFLOAT16_HIDDEN_SIZE", 0)
    module, constraints = create_decoder(kind), replace(CONSTRAINTS, max_length=2)
    if kind == "gpt2":  # as in GPT-2, one constant channel puts all logits near -100
        module.decoder.norm.weight[0], module.decoder.norm.bias[0] = 0, -100
        module.decoder.token_embeddings.weight[:, 0] = 1
    host, backend = TorchDecoder(module, "cpu"), DeviceDecoder(copy.deepcopy(module), device)
    assert backend.dtype == torch.bfloat16
    for config in (GenerationConfig(), GenerationConfig(temperature=1e-6)):
        states = [each.prefill(create_inputs(kind), 1) for each in (host, backend)]
        expected, actual = (
            [h.confidence for h in generate_tokens(state, range(7), config, constraints)]
            for state in states
        )
        assert 0 < np.median(np.abs(np.log(actual) - np.log(expected))) < 0.02


@pytest.mark.parametrize("use_bfloat16", [False, True])
@pytest.mark.parametrize("kind", ["merging", "tower"])
def test_device_encoder_matches_the_cpu(kind, use_bfloat16, device, monkeypatch):
    monkeypatch.setattr(torch_devices, "has_fast_bfloat16", lambda device: use_bfloat16)
    torch.manual_seed(0)
    module = randomize_weights(
        VisionTower(VISION_CONFIG, 2, 8)
        if kind == "tower"
        else VisionEncoder(VISION_CONFIG, 2, merges=(0, 4))
    )
    module.pixel_mean[:], module.pixel_std[:] = 128, 64
    pixels = np.random.default_rng(0).integers(256, size=(15, 32, 32, 3), dtype=np.uint8)
    expected = TorchEncoder(module).encode(pixels, 1).astype(np.float32)
    actual = DeviceEncoder(copy.deepcopy(module), device, 4).encode(pixels, 1)
    errors = np.linalg.norm(actual - expected, axis=(1, 2)) / np.linalg.norm(expected, axis=(1, 2))
    assert actual.dtype == np.float16
    assert np.median(errors) < 0.03 if use_bfloat16 else errors.max() < 1e-3


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    return [write_random_image(directory / f"{seed}.jpg", seed) for seed in range(11)]


@pytest.fixture(scope="module")
def load_smolvlm(tiny_smolvlm):
    def load_model(device):
        return cutline.load(tiny_smolvlm[0], device=device, precision="float", max_tokens=5)

    return load_model


@pytest.fixture(scope="module")
def expected_captions(load_smolvlm, paths):
    model = load_smolvlm("cpu")
    assert isinstance(model.encoder, TorchEncoder)
    captions = model.caption(paths)
    assert len(set(captions)) > 3
    return captions


def limit_memory(monkeypatch, owner, method, get_size, limit):
    """Make `method` run out of memory above `limit` images. Return the list of its batch sizes."""
    original, sizes = getattr(owner, method), []

    def call_within_limit(self, inputs):
        sizes.append(get_size(inputs))
        if sizes[-1] > limit:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return original(self, inputs)

    monkeypatch.setattr(owner, method, call_within_limit)
    return sizes


def test_bulk_captioning_keeps_order_and_errors(expected_captions, device, load_smolvlm, paths):
    model = load_smolvlm(device)
    assert isinstance(model.captioner.decoder, DeviceDecoder)
    images = [*paths[:2], b"no image", *paths[2:]]
    results = list(model.stream_captions(iter(images), 1, model.create_generation_config()))
    assert isinstance(results.pop(2), PictureError)
    assert results == expected_captions
    assert model.caption(paths[3]) == expected_captions[3]
    assert model.caption([]) == []


def test_trained_model_gives_the_captions_of_its_onnx_graphs(model, deck, monkeypatch):
    images = sorted(deck.rglob("*.[jp][pn]g"))[:12]
    expected = cutline.load(model, device="cpu", precision="float").caption(images)
    graphs = simulate_gpu(monkeypatch)
    backend = DeviceDecoder(load_torch_decoder(ModelDirectory.open(model)), "cpu")
    monkeypatch.setattr(OnnxDecoder, "open", lambda *_: backend)
    assert cutline.load(model, device="cpu", precision="float").caption(images) == expected
    assert graphs
    assert len(set(expected)) > 3


def test_concurrent_calls_are_merged_and_run_on_one_thread(
    expected_captions, device, load_smolvlm, paths, monkeypatch
):
    model, calls = load_smolvlm(device), []
    run_encoder, process_rows = DeviceEncoder._run_encoder, model._merger.process_rows
    barrier = threading.Barrier(len(paths))

    def record_call(self, staged):
        calls.append(threading.get_ident())
        return run_encoder(self, staged)

    def process_together(*arguments):
        barrier.wait(30)
        return process_rows(*arguments)

    monkeypatch.setattr(DeviceEncoder, "_run_encoder", record_call)
    monkeypatch.setattr(model._merger, "process_rows", process_together)
    config = model.create_generation_config()
    with ThreadPoolExecutor(len(paths)) as pool:
        results = list(pool.map(lambda path: model.caption_batch([path], config, 1)[0], paths))
    assert results == expected_captions
    assert len(set(calls)) == 1
    assert len(calls) < len(paths)


@pytest.mark.parametrize("options", [{}, {"temperature": 1e-6}])
def test_out_of_memory_halves_the_batch_for_good(
    expected_captions, device, load_smolvlm, paths, monkeypatch, options
):
    model = load_smolvlm(device)
    encoder_sizes = limit_memory(monkeypatch, VisionEncoder, "forward", len, 4)
    decoder_sizes = limit_memory(
        monkeypatch, Llama, "prefill_cache", lambda inputs: len(inputs.features), 2
    )
    for _ in range(2):
        assert model.caption(paths[:8], **options) == expected_captions[:8]
    assert [size for size in encoder_sizes if size > 4] == [8]
    assert [size for size in decoder_sizes if size > 2] == [8, 4]


def test_out_of_memory_for_one_image_is_a_clear_error(device, load_smolvlm, paths, monkeypatch):
    limit_memory(monkeypatch, VisionEncoder, "forward", len, 0)
    with pytest.raises(CutlineError, match=r"is out of memory.*device='cpu'"):
        load_smolvlm(device).caption(paths)


def test_failed_capture_falls_back_to_eager_execution(
    expected_captions, load_smolvlm, paths, monkeypatch, caplog
):
    def fail_capture(function, device, pool):
        raise RuntimeError("operation not permitted when stream is capturing")

    simulate_gpu(monkeypatch)
    monkeypatch.setattr(cuda_graphs, "capture_graph", fail_capture)
    monkeypatch.setattr(cuda_graphs.ReplayedCall, "has_capture_failed", False)
    assert load_smolvlm("cpu").caption(paths) == expected_captions
    assert caplog.text.count("without CUDA graphs") == 1


def test_feature_cache_is_filled_in_device_batches(paths, tmp_path, monkeypatch):
    simulate_gpu(monkeypatch)
    module = randomize_weights(VisionEncoder(VISION_CONFIG, 2))
    config = EncoderConfig("name", "revision", VISION_CONFIG, 2, ())
    expected = list(encode_images(paths, TorchEncoder(module), config))
    sizes = limit_memory(monkeypatch, VisionEncoder, "forward", len, 8)
    backend = DeviceEncoder(module, "cpu", 8)
    *actual, error = encode_images([*paths, tmp_path / "missing.jpg"], backend, config)
    assert isinstance(error, PictureError)
    assert sorted(sizes) == [4, 8]
    np.testing.assert_allclose(actual, expected, atol=1e-2)
