"""The vision and text encoders, with transformers as the reference implementation."""

import json

import pytest
import torch
from support import create_tiny_transformer, save_tiny_encoder
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn import functional

from cutline import CutlineError
from cutline.models.convert_hf.vision import load_pretrained_encoder
from cutline.models.text_encoder import TextEncoder
from cutline.models.token_merging import merge_tokens


@pytest.mark.parametrize("size", [48, 64])
@pytest.mark.parametrize("family", ["vit", "siglip", "dinov2", "dinov2_with_registers"])
@torch.no_grad()
def test_features_match_transformers(tmp_path, family, size):
    encoder = load_pretrained_encoder(
        save_tiny_encoder(tmp_path, family), grid_size=2, image_size=size
    )
    pixels = torch.randint(256, (2, size, size, 3), dtype=torch.uint8)
    normalized = (pixels / 255 - torch.tensor([0.4, 0.5, 0.6])) / torch.tensor([0.2, 0.3, 0.4])
    hf_model = create_tiny_transformer(family)
    options = {} if "dinov2" in family else {"interpolate_pos_encoding": size != 48}
    output = getattr(hf_model, "vision_model", hf_model)(normalized.permute(0, 3, 1, 2), **options)
    summary = output.pooler_output if family == "siglip" else output.last_hidden_state[:, 0]
    patches = output.last_hidden_state[:, -((size // 8) ** 2) :].mT.unflatten(2, (size // 8, -1))
    regions = functional.adaptive_avg_pool2d(patches, 2).flatten(2).mT
    expected = torch.cat([summary[:, None], regions], 1)
    torch.testing.assert_close(encoder(pixels), expected, atol=1e-4, rtol=0)


def test_token_merging_preserves_the_weighted_sum():
    torch.manual_seed(0)
    tokens, coverage = torch.randn(2, 21, 8), torch.rand(2, 21, 4) + 0.1
    merged, merged_coverage = merge_tokens(tokens, coverage, tokens, 6, 1)
    assert merged.shape == (2, 15, 8)
    assert torch.equal(merged[:, 0], tokens[:, 0])
    torch.testing.assert_close(merged_coverage.sum(1), coverage.sum(1))
    torch.testing.assert_close(
        merged_coverage.sum(-1)[:, None] @ merged, coverage.sum(-1)[:, None] @ tokens
    )


@torch.no_grad()
def test_text_encoder_matches_transformers(tmp_path):
    words = ["<pad>", "a", "dog", "cat", "runs"]
    tokenizer = Tokenizer(
        models.WordLevel({word: index for index, word in enumerate(words)}, "<pad>")
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(save_tiny_encoder(tmp_path, "siglip") / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"pad_token": "<pad>"}))
    ids = functional.pad(torch.tensor([[1, 2, 4], [3, 0, 0], [2, 0, 0]]), (0, 21))
    expected = functional.normalize(create_tiny_transformer("siglip").text_model(ids).pooler_output)
    encoder = TextEncoder(tmp_path)
    torch.testing.assert_close(next(encoder.embed(["A dog runs", "cat", "dog"])), expected)
    torch.testing.assert_close(
        next(encoder.embed_words(["cat", "dog"])), expected[1:], atol=0.01, rtol=0
    )


def test_unsupported_model_type_raises(tmp_path):
    for name in ("config.json", "preprocessor_config.json"):
        (tmp_path / name).write_text('{"model_type": "bert"}')
    with pytest.raises(CutlineError, match="'bert' model"):
        load_pretrained_encoder(tmp_path, grid_size=2)
