"""The captioner without OCR: packing, projectors, cached decoding and the ONNX graphs."""

import numpy as np
import onnx
import pytest
import torch
from support import compute_logits

from cutline.inference.generation import DecodingConstraints, GenerationConfig, generate_tokens
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.torch_backend import TorchDecoderState
from cutline.inspection.attention import compute_attention_weights
from cutline.models.captioner import Captioner
from cutline.models.config import CaptionerConfig, NoiseConfig
from cutline.models.decoder_state import DecoderInputs
from cutline.models.layers import ByteDropout
from cutline.models.projector import Projector
from cutline.models.weights import load_captioner, save_weights
from cutline.onnx_graphs.calibration import calibrate_graphs, write_int8_graphs
from cutline.onnx_graphs.conversion import export_captioner
from cutline.onnx_graphs.sessions import SessionPool
from cutline.training.collator import CaptionCollator

PROJECTOR_CONFIGS = {
    "grid": {},
    "pooled": {"num_projector_tokens": 1},
    "queries": {"projector_type": "queries", "num_projector_tokens": 2, "use_lexical_prior": False},
    "informative": {"projector_type": "informative", "num_projector_tokens": 2},
}


@pytest.fixture(scope="module", params=PROJECTOR_CONFIGS)
def captioner(request):
    torch.manual_seed(0)
    config = CaptionerConfig(5, 8, 12, 20, 16, 2, 2, 32, **PROJECTOR_CONFIGS[request.param])
    model = Captioner(config).eval().requires_grad_(False)
    prior_buffers = [model.lexical_prior.word_embeddings] if model.lexical_prior else []
    for weight in (*model.parameters(), *prior_buffers):
        weight += 0.3 * torch.randn_like(weight)
    model.output_bias[0] += 2 if request.param == "queries" else 1  # raises the EOS probability
    return model


@pytest.fixture(scope="module")
def features():
    return torch.randn(9, 5, 8, generator=torch.Generator().manual_seed(1)).half()


def generate_hypotheses(state, config):
    return generate_tokens(state, range(9), config, DecodingConstraints(0, 0, 12, 20))


def prefill_torch(captioner, features):
    return TorchDecoderState(captioner, captioner.prefill_cache(DecoderInputs(features)))


def prefill_onnx(directory, features, session_factory=SessionPool):
    pools = (session_factory(directory / name) for name in ("remember.onnx", "step.onnx"))
    return OnnxDecoder(*pools).prefill(DecoderInputs(features.numpy()), 1)


def test_packed_captions_do_not_attend_to_each_other(captioner, features):
    rng = np.random.default_rng(0)
    captions = [[*rng.integers(1, 3, size).tolist(), 0] for size in (1, 2, 2, 3, 4, 4, 5, 5)]
    batch = CaptionCollator(None, [captions], 0).collate([0], torch.device("cpu"))
    assert batch.token_ids.numel() < len(batch.labels)  # common prefixes are stored once
    encoded = captioner.encode_images(DecoderInputs(features[:1]))
    packed = captioner(encoded, batch.token_ids, batch.positions, batch.visible_until)[0]
    expected = [compute_logits(captioner, features[:1], [0, *ids[:-1]]) for ids in sorted(captions)]
    torch.testing.assert_close(packed[batch.target_indices], torch.cat(expected))


def test_projector_has_configured_token_count_and_trains_every_parameter(captioner, features):
    projector = Projector(captioner.config, NoiseConfig())
    tokens = projector(features)
    assert tokens.shape[1] == 1 + (captioner.config.num_projector_tokens or 4)
    (tokens * torch.randn_like(tokens)).sum().backward()
    assert all(weight.grad.any() for weight in projector.parameters())


def test_attention_maps_back_to_encoder_regions(captioner, features):
    image = features[:1]
    row_sums = captioner.projector.get_region_weights(image).sum(1)
    torch.testing.assert_close(row_sums, torch.ones(captioner.config.num_visual_tokens - 1))
    weights = compute_attention_weights(captioner, DecoderInputs(image), 0, [3, 4, 5]).regions
    assert weights.shape == (3, 4)
    assert ((weights >= 0) & (weights.sum(1, keepdim=True) < 1)).all()
    if captioner.config.projector_type == "informative":  # unselected regions have no effect
        perturbed = image.clone()
        perturbed[0, 1:][weights[0] == 0] *= 1.001
        assert (weights[0] == 0).sum() == 2
        assert torch.equal(captioner.project_images(perturbed), captioner.project_images(image))


def test_weights_round_trip_through_safetensors(captioner, features, tmp_path):
    save_weights(captioner.state_dict(), tmp_path / "weights")
    loaded = load_captioner(captioner.config, tmp_path / "weights")
    torch.testing.assert_close(
        compute_logits(loaded, features[:1], [0, 3, 7]),
        compute_logits(captioner, features[:1], [0, 3, 7]),
    )


def test_coarser_grid_equals_average_pooling():
    features = torch.randn(2, 37, 8)
    config = CaptionerConfig(37, 8, 12, 20, 16, 1, 2, 32, num_projector_tokens=9)
    cells = torch.nn.functional.avg_pool2d(features[:, 1:].mT.unflatten(2, (6, 6)), 2).flatten(2).mT
    torch.testing.assert_close(
        Projector(config, NoiseConfig()).pooling @ features, torch.cat([features[:, :1], cells], 1)
    )


@pytest.mark.parametrize("is_tied", [True, False])
def test_shared_embedding_gradient_matches_autograd(monkeypatch, features, is_tied):
    torch.manual_seed(0)
    config = CaptionerConfig(5, 8, 12, 20, 16, 1, 2, 32, tie_embeddings=is_tied)
    model = Captioner(config).eval()
    weights = [weight for name, weight in model.named_parameters() if "bag_of_words" not in name]

    def compute_gradients():
        loss = compute_logits(model, features[:1], [0, 3, 3, 7]).sin().sum()
        return torch.autograd.grad(loss, weights)

    actual = compute_gradients()
    monkeypatch.setattr(
        "cutline.models.captioner.lookup_embeddings", lambda table, ids: (table[ids], table)
    )
    torch.testing.assert_close(actual, compute_gradients())


@pytest.mark.parametrize(
    "config", [GenerationConfig(1), GenerationConfig(3), GenerationConfig(temperature=1.0)]
)
def test_cached_decoding_matches_teacher_forcing(captioner, features, config):
    hypotheses = generate_hypotheses(prefill_torch(captioner, features), config)
    # Different lengths make images leave the batch at different steps.
    assert len({hypothesis.length for hypothesis in hypotheses}) > 1
    for image, hypothesis in zip(features, hypotheses, strict=True):
        token_ids = torch.tensor([0, *hypothesis.token_ids, 0])[: hypothesis.length + 1]
        logits = compute_logits(captioner, image[None], token_ids[:-1].tolist())
        expected = logits.log_softmax(-1).gather(1, token_ids[1:, None]).sum()
        assert hypothesis.log_probability == pytest.approx(float(expected), abs=1e-4)


def test_onnx_matches_torch_in_float_and_approximates_it_in_int8(
    captioner, features, tmp_path, monkeypatch
):
    if captioner.config.projector_type == "queries":  # external data, as for a decoder over 2 GB
        monkeypatch.setattr("cutline.onnx_graphs.conversion.MAX_INLINE_BYTES", 0)
    export_captioner(captioner, tmp_path / "remember.onnx", step_path := tmp_path / "step.onnx")
    for config in (GenerationConfig(1), GenerationConfig(4)):
        expected = generate_hypotheses(prefill_torch(captioner, features), config)
        actual = generate_hypotheses(prefill_onnx(tmp_path, features), config)
        for onnx_result, torch_result in zip(actual, expected, strict=True):
            assert onnx_result.token_ids == torch_result.token_ids
            assert np.isclose(onnx_result.confidence, torch_result.confidence)
    assert b"site-packages" not in step_path.read_bytes()
    input_names = " ".join(value.name for value in onnx.load(step_path).graph.input)
    assert input_names == "ids position past keys0 values0 keys1 values1 hints count"

    calibrations = calibrate_graphs(
        lambda factory: generate_hypotheses(prefill_onnx(tmp_path, features, factory), config),
        tmp_path,
    )
    (int8_directory := tmp_path / "int8").mkdir()
    write_int8_graphs(tmp_path, int8_directory, calibrations, ())
    bos_ids = np.zeros((len(features), 1), np.int64)
    float_probabilities, int8_probabilities = (
        np.exp(prefill_onnx(directory, features).compute_top_k(bos_ids, 3)[0])
        for directory in (tmp_path, int8_directory)
    )
    assert 0 < np.abs(float_probabilities - int8_probabilities).mean() < 0.03


def test_byte_dropout_has_configured_rate_and_preserves_the_mean():
    torch.manual_seed(0)
    output = ByteDropout(0.3)(torch.ones(100_003))
    assert float((output == 0).float().mean()) == pytest.approx(0.3, abs=0.01)
    assert float(output.mean()) == pytest.approx(1, abs=0.01)
