"""The captioner with OCR: the pointer-generator, its alignment and the color sampler."""

import numpy as np
import onnx
import pytest
import torch
from support import compute_logits

from cutline.features.store import FeatureRows
from cutline.inference.captioner_inputs import CaptionerInputs
from cutline.inference.generation import DecodingConstraints, GenerationConfig, generate_tokens
from cutline.inference.onnx_backend import OnnxDecoder
from cutline.inference.torch_backend import TorchDecoder, move_to_device
from cutline.models.captioner import Captioner
from cutline.models.color_sampler import ColorSampler
from cutline.models.config import LAYOUT_FEATURE_COUNT, THUMBNAIL_SIZE, CaptionerConfig, NoiseConfig
from cutline.models.pointer_generator import compute_copy_alignment
from cutline.ocr.tokens import OcrTokens
from cutline.onnx_graphs.conversion import export_captioner
from cutline.onnx_graphs.sessions import SessionPool
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.training.collator import CaptionCollator

TOKENIZER = CaptionTokenizer.train(["a jar of it"], 20, 1)
CONSTRAINTS = DecodingConstraints(0, 0, len(TOKENIZER), 12)
OCR_TEXTS = ["a Zor vik a Zor jar", "", "one", "it Is a b c d e f g h i"]


@pytest.fixture(scope="module")
def inputs():
    rng = np.random.default_rng(0)
    ocr_tokens = [
        OcrTokens(
            words,
            rng.normal(size=(len(words), LAYOUT_FEATURE_COUNT)).astype(np.float16),
            rng.integers(99, size=(len(words), 3), dtype=np.int16),
            rng.integers(256, size=(THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), dtype=np.uint8),
            np.zeros((len(words), 4), np.float16),
        )
        for words in map(str.split, OCR_TEXTS)
    ]
    return CaptionerInputs(FeatureRows(rng.normal(size=(4, 5, 8)).astype(np.float16)), ocr_tokens)


@pytest.fixture(scope="module")
def captioner():
    torch.manual_seed(0)
    config = CaptionerConfig(5, 8, len(TOKENIZER), 20, 16, 2, 2, 32, num_ocr_layers=1)
    model = Captioner(config).eval().requires_grad_(False)
    for weight in (*model.parameters(), model.color_sampler.whitening):
        weight += 0.2 * torch.randn_like(weight)
    model.output_bias[1:] -= 5  # favors EOS and copying
    return model


def collate_image(inputs, image_index):
    return move_to_device(inputs.select([image_index]).collate(TOKENIZER), "cpu")


def compute_log_probabilities(captioner, inputs, image_index, token_ids):
    image = collate_image(inputs, image_index)
    return compute_logits(captioner, image.features, token_ids, image.ocr)


def test_probabilities_sum_to_one_over_valid_token_ids(captioner, inputs):
    for index, vocabulary in enumerate(inputs.get_copy_vocabularies(TOKENIZER)):
        valid_ids = sorted(
            {*range(len(TOKENIZER)), *vocabulary.variant_token_ids.flatten().tolist()}
        )
        scores = compute_log_probabilities(captioner, inputs, index, [0, valid_ids[-1]])
        torch.testing.assert_close(scores.exp()[:, valid_ids].sum(1), torch.ones(2))


def test_probabilities_sum_to_one_with_region_dropout(captioner, inputs):
    model = Captioner(captioner.config, NoiseConfig(region_dropout=0.5)).train()
    scores = compute_log_probabilities(model, inputs, 0, [0, 1, 2])
    assert torch.allclose(scores.exp().sum(-1), torch.ones(3), atol=1e-4)


def test_repeated_ocr_word_is_aligned_by_preceding_tokens():
    ocr_words, tokens = "flip a coin then roll a die".split(), "roll a".split()
    matches = torch.tensor([[[float(token == word) for word in ocr_words] for token in tokens]])
    alignment = compute_copy_alignment(matches, torch.tensor([[[0, -1], [1, 0]]]))
    assert alignment.weights[0].argmax(1).tolist() == [4, 5]
    assert ocr_words[alignment.features[0, 1, :, 2].argmax()] == "die"
    coverage = alignment.features[0, :, :, -1]
    assert coverage.tolist() == [[0, 0, 0, 0, 1, 0, 0], [0, 1, 0, 0, 1, 1, 0]]


def test_packed_captions_have_independent_alignments(captioner, inputs):
    vocabulary = inputs.get_copy_vocabularies(TOKENIZER)[0]
    texts = ["a Zor vik a", "a Zor jar", "jar a Zor"]
    captions = sorted([*token_ids, 0] for token_ids in vocabulary.encode(texts))
    batch = CaptionCollator(None, [captions], 0).collate([0], torch.device("cpu"))
    encoded = captioner.encode_images(collate_image(inputs, 0))
    packed = captioner(encoded, batch.token_ids, batch.positions, batch.visible_until)
    expected = [compute_log_probabilities(captioner, inputs, 0, [0, *ids[:-1]]) for ids in captions]
    torch.testing.assert_close(
        packed[0, batch.target_indices], torch.cat(expected), atol=1e-4, rtol=1e-4
    )


def test_padded_batch_matches_single_images_in_torch_and_onnx(captioner, inputs, tmp_path):
    graph_paths = tmp_path / "remember.onnx", tmp_path / "step.onnx"
    export_captioner(captioner, *graph_paths)
    graphs = [onnx.load(path).graph for path in graph_paths]
    assert [" ".join(value.name for value in graph.input) for graph in graphs] == [
        "features sketch traits marks forms",
        "ids position past keys0 values0 keys1 values1 hints printed forms said count",
    ]
    assert [value.name for value in graphs[1].output] == ["scores", "best", "present", "now_said"]

    backends = TorchDecoder(captioner, "cpu"), OnnxDecoder(*map(SessionPool, graph_paths))
    batch = inputs.collate(TOKENIZER)
    for config in (GenerationConfig(1), GenerationConfig(3), GenerationConfig(temperature=1.0)):
        torch_results, onnx_results = (
            generate_tokens(backend.prefill(batch, 1), range(4), config, CONSTRAINTS)
            for backend in backends
        )
        for index, hypothesis in enumerate(torch_results):
            assert onnx_results[index].token_ids == hypothesis.token_ids
            token_ids = torch.tensor([0, *hypothesis.token_ids, 0])[: hypothesis.length + 1]
            scores = compute_log_probabilities(captioner, inputs, index, token_ids[:-1].tolist())
            expected = pytest.approx(float(scores.gather(1, token_ids[1:, None]).sum()), abs=1e-3)
            assert hypothesis.log_probability == expected
            assert onnx_results[index].log_probability == expected
    assert any(token >= len(TOKENIZER) for result in torch_results for token in result.token_ids)
    assert len({result.length for result in torch_results}) > 1


def test_color_sampler_selects_the_pixels_that_predict_a_token():
    torch.manual_seed(0)
    thumbnails = torch.randint(256, (200, THUMBNAIL_SIZE, THUMBNAIL_SIZE, 3), dtype=torch.uint8)
    has_token = (torch.rand(200, 5) < 0.2).float()
    thumbnails[has_token[:, 3] == 1, 7, 40:43] = torch.tensor([200, 30, 30], dtype=torch.uint8)
    sampler = ColorSampler(8)
    sampler.calibrate(thumbnails, has_token)
    expected = [7 * THUMBNAIL_SIZE + column for column in (40, 41, 42)]
    assert sorted(sampler.pixel_indices[:3].tolist()) == expected
