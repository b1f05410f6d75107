"""Conversion of ViT + GPT-2 checkpoints, with transformers as the reference implementation."""

import json
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from skip_policy import skip_when_offline
from support import compute_logits, read_directory_contents
from tiny_models import MEAN, STD, save_checkpoint
from tokenizers import Tokenizer
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, VisionEncoderDecoderModel

import cutline
from cutline import CutlineError
from cutline.data.images import load_square_pixels
from cutline.inference.checkpoints import open_model_directory
from cutline.models.weights import load_captioner, load_encoder
from cutline.tokenization.tokenizer import CaptionTokenizer
from cutline.utils.hub import TOKENIZER_FILES, WEIGHT_FILES, resolve_checkpoint_directory


def convert_to_legacy_layout(directory):
    """As saved in 2022: mask buffers, both tied tables, ids in config.json, no tokenizer.json."""
    weights = load_file(directory / "model.safetensors")
    weights["decoder.lm_head.weight"] = weights["decoder.transformer.wte.weight"].clone()
    for attention in ("attn", "crossattention"):
        weights[f"decoder.transformer.h.0.{attention}.bias"] = torch.ones(
            1, 1, 96, 96, dtype=torch.uint8
        )
        weights[f"decoder.transformer.h.0.{attention}.masked_bias"] = torch.tensor(-1e4)
    save_file(weights, directory / "old.safetensors")
    (directory / "old.safetensors").replace(directory / "model.safetensors")
    config = json.loads((directory / "config.json").read_text()) | {"decoder_start_token_id": 7}
    (directory / "config.json").write_text(json.dumps(config))
    Tokenizer.from_file(str(directory / "tokenizer.json")).model.save(str(directory))
    (directory / "tokenizer.json").unlink()
    (directory / "generation_config.json").unlink()


def load_pixel_values(image, size=48, mean=MEAN, std=STD):
    values = (load_square_pixels(image, size) / 255 - np.array(mean)) / np.array(std)
    return torch.from_numpy(values).float().permute(2, 0, 1)[None]


@torch.no_grad()
def compute_max_logit_error(model, hf_model, image, ids=(7, 20, 3, 99, 20), **normalization):
    directory = open_model_directory(model)
    encoder = load_encoder(directory.config.encoder, directory.get_file("encoder.safetensors"))
    captioner = load_captioner(
        directory.config.captioner, directory.get_file("captioner.safetensors")
    )
    size = encoder.config.image_size
    features = encoder(torch.from_numpy(load_square_pixels(image, size))[None])
    values = load_pixel_values(image, size, **normalization)
    expected = hf_model(values, decoder_input_ids=torch.tensor([ids])).logits[0]
    return float((compute_logits(captioner, features, list(ids)) - expected).abs().max())


@pytest.mark.parametrize(
    "config", [{}, {"n_embd": 32, "shards": "50KB"}, {"tie_word_embeddings": False}, {"old": True}]
)
def test_checkpoint_matches_transformers_and_round_trips(tmp_path, deck, config):
    source, image = tmp_path / "source", deck / "card-000.jpg"
    hf_model = save_checkpoint(source, **{key: config[key] for key in config if key != "old"})
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    if "old" in config:
        convert_to_legacy_layout(source)
    original_contents = read_directory_contents(source)
    assert compute_max_logit_error(source, hf_model, image) < 1e-4
    ids = hf_model.generate(load_pixel_values(image), max_new_tokens=64)[0, 1:].tolist()
    assert (
        cutline.caption(image, source, beams=1).captions[0].caption == tokenizer.decode(ids).strip()
    )

    cutline.export(source, tmp_path / "exported", format="transformers")
    exported, loading_info = VisionEncoderDecoderModel.from_pretrained(
        tmp_path / "exported", output_loading_info=True
    )
    assert not any(loading_info.values())
    assert compute_max_logit_error(source, exported, image) < 1e-4
    assert exported.generation_config.decoder_start_token_id == 7
    assert read_directory_contents(source) == original_contents


def test_checkpoint_exports_to_onnx(tmp_path, deck):
    source, images = tmp_path / "source", sorted(deck.glob("*.jpg"))[:6]
    hf_model = save_checkpoint(source)
    tokenizer = Tokenizer.from_file(str(source / "tokenizer.json"))
    generated = (
        hf_model.generate(load_pixel_values(image), max_new_tokens=64)[0, 1:] for image in images
    )
    float_export = cutline.export(source, tmp_path / "float", precision="float")
    expected = [tokenizer.decode(ids.tolist()).strip() for ids in generated]
    assert cutline.load(float_export.folder).caption(images, beams=1) == expected
    int8_export = cutline.export(source, tmp_path / "int8")
    assert (int8_export.cost.pictures, int8_export.bytes < float_export.bytes) == (0, True)
    int8_captions = cutline.load(int8_export.folder).caption(images, beams=1)
    # With random weights, one near-tie changes the rest of a caption, so compare first characters.
    assert sum(a[0] == b[0] for a, b in zip(int8_captions, expected, strict=True)) >= 5


@pytest.mark.slow
def test_real_checkpoints_match_transformers(tmp_path, deck):
    with skip_when_offline():
        vit = resolve_checkpoint_directory("google/vit-base-patch16-224")
        gpt2 = resolve_checkpoint_directory(
            "distilbert/distilgpt2", (*WEIGHT_FILES, *TOKENIZER_FILES)
        )
    torch.manual_seed(0)
    decoder = AutoModelForCausalLM.from_pretrained(gpt2, add_cross_attention=True)
    hf_model = VisionEncoderDecoderModel(
        encoder=AutoModel.from_pretrained(vit), decoder=decoder
    ).eval()
    hf_model.save_pretrained(tmp_path)
    for file in (vit / "preprocessor_config.json", gpt2 / "tokenizer.json"):
        shutil.copy(file, tmp_path)
    normalization = {"mean": [0.5] * 3, "std": [0.5] * 3}
    ids = (50256, 32, 3290, 4539)
    assert (
        compute_max_logit_error(tmp_path, hf_model, deck / "card-000.jpg", ids, **normalization)
        < 1e-4
    )
    tokenizer = CaptionTokenizer.from_pretrained(gpt2)
    [token_ids] = tokenizer.encode(["A <|endoftext|> sign"])
    assert (tokenizer.eos_token_id in token_ids, tokenizer.decode(token_ids)) == (
        False,
        "A <|endoftext|> sign",
    )


def test_vit_gpt2_trains_its_top_layer_and_exports_to_transformers(
    tmp_path, deck, tiny_checkpoints
):
    settings = tiny_checkpoints | {"unfreeze": 1, "rate": 5e-3, "epochs": 14, "dropout": 0}
    run = cutline.train(
        deck, tmp_path / "model", recipe="vit-gpt2", settings=settings, device="cpu"
    )
    assert run.shuffled_loss > 1.2 * run.validation_loss
    cutline.export(run.model, tmp_path / "out", format="transformers")
    hf_model = VisionEncoderDecoderModel.from_pretrained(tmp_path / "out")
    initial_weights = AutoModel.from_pretrained(tiny_checkpoints["encoder"]).state_dict()
    changed_weights = {
        name
        for name, value in hf_model.encoder.state_dict().items()
        if "fc1.weight" in name or "intermediate.dense.weight" in name
        if not torch.allclose(value, initial_weights[name], atol=1e-3)
    }
    assert [".1." in name for name in changed_weights] == [True]
    image = deck / "card-000.jpg"
    assert compute_max_logit_error(run.model, hf_model, image) < 1e-4
    ids = hf_model.generate(load_pixel_values(image), num_beams=1)[0]
    expected = AutoTokenizer.from_pretrained(tmp_path / "out").decode(ids, skip_special_tokens=True)
    assert cutline.load(run.model, precision="float").caption(image, beams=1) == expected

    # Training memory-maps the weights from these files, and must not write to them.
    original_contents = read_directory_contents(run.model)
    cutline.overfit(deck, from_model=run.model, settings={"unfreeze": "all"}, pictures=2, steps=1)
    assert read_directory_contents(run.model) == original_contents

    settings = {"epochs": 1, "rate": 1e-6}
    continued = cutline.train(
        deck, tmp_path / "continued", from_model=tmp_path / "out", settings=settings
    )
    assert continued.validation_loss == pytest.approx(run.validation_loss, rel=0.1)


def test_invalid_checkpoints_and_unsupported_exports_raise(tmp_path, model, tiny_checkpoints):
    save_checkpoint(tmp_path / "intact")
    for name, corrupt_file, message in (
        (
            "model.safetensors",
            lambda path: path.rename(path.with_name("pytorch_model.bin")),
            "Pickled",
        ),
        ("model.safetensors", lambda path: path.write_bytes(b"cut"), "not a complete"),
        ("tokenizer.json", lambda path: path.unlink(), "no tokenizer"),
        ("preprocessor_config.json", lambda path: path.unlink(), "preprocessor_config"),
        ("config.json", lambda path: path.write_text("{"), "damaged|corrupt"),
        (
            "config.json",
            lambda path: path.write_text(path.read_text().replace('"gpt2"', '"bert"')),
            "has no weights for",
        ),
    ):
        shutil.rmtree(corrupt_directory := tmp_path / "corrupt", ignore_errors=True)
        corrupt_file(shutil.copytree(tmp_path / "intact", corrupt_directory) / name)
        with pytest.raises(CutlineError, match=message):
            cutline.load(corrupt_directory)
    with pytest.raises(CutlineError, match="holds a 'vit' model"):
        cutline.load(tiny_checkpoints["encoder"])
    with pytest.raises(CutlineError, match="a GPT-2 decoder"):
        cutline.export(model, tmp_path / "out", format="transformers")
    assert not (tmp_path / "out").exists()
