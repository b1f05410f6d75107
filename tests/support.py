"""Test data and process helpers that several test files use."""

import contextlib
import json
import shutil
import signal
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import urllib3
from PIL import Image

COLOR_CAPTIONS = {
    "red": "a red card is it",
    "green": "what is that green one",
    "blue": "the sky was so blue",
}

TINY_RECIPE = """
[encoder]
name = "{encoder}"
grid = 2
merges = [0, 4]

[text]
read = "never"

[decoder]
width = 64
layers = 1
heads = 2

[regularisation]
feature_dropout = 0.05
feature_noise = 0.05
region_dropout = 0.0

[training]
epochs = 30
batch_captions = 16
rate = 3e-3
weight_decay = 0.1
"""


def create_tiny_transformer(family):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision = sizes | {"image_size": 48, "patch_size": 8, "intermediate_size": 64}
    torch.manual_seed(0)
    if family == "siglip":
        text = sizes | {"intermediate_size": 64, "vocab_size": 50, "max_position_embeddings": 24}
        text |= {"bos_token_id": 1, "eos_token_id": 2}
        config = transformers.SiglipConfig(vision_config=vision, text_config=text)
    else:
        swiglu = {"use_swiglu_ffn": True} if family == "dinov2_with_registers" else {}
        config = transformers.AutoConfig.for_model(family, **vision, **swiglu)
    model = transformers.AutoModel.from_config(config).eval()
    for weight in model.parameters():  # so that no bias is 0 and no scale is 1
        weight.data += 0.05 * torch.randn_like(weight)
    return model


def save_tiny_encoder(directory, family):
    create_tiny_transformer(family).save_pretrained(directory)
    processor = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.4]}
    (directory / "preprocessor_config.json").write_text(json.dumps(processor))
    return directory


def create_tiny_gpt2(directory, captions, **config):
    """Returns the model, and saves a tokenizer for it in `directory`."""
    import torch
    import transformers
    from tokenizers import ByteLevelBPETokenizer

    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(captions, 400, show_progress=False)
    tokenizer.add_special_tokens(["<|endoftext|>"])
    directory.mkdir(exist_ok=True)
    tokenizer.save(str(directory / "tokenizer.json"))
    eos_token_id = tokenizer.get_vocab_size() - 1
    sizes = {
        "n_embd": 48,
        "n_layer": 2,
        "n_head": 2,
        "n_positions": 96,
        "vocab_size": eos_token_id + 1,
    }
    torch.manual_seed(0)
    config = transformers.GPT2Config(
        **sizes | config, bos_token_id=eos_token_id, eos_token_id=eos_token_id
    )
    return transformers.GPT2LMHeadModel(config).eval()


def compute_logits(captioner, features, ids, ocr=None):
    """Return [tokens, vocab_size] logits for one image and one caption."""
    import torch

    from cutline.models.decoder_state import DecoderInputs

    positions = torch.arange(len(ids))[None]
    visible_until = torch.full_like(positions, len(ids))
    return captioner(
        captioner.encode_images(DecoderInputs(features, ocr)),
        torch.tensor([ids]),
        positions,
        visible_until,
    )[0]


def write_random_image(path, seed=0, size=(80, 64)):
    """Save a smooth random image at `path`."""
    coarse = np.random.default_rng(seed).integers(256, size=(5, 6, 3), dtype=np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC).save(path)
    return path


def write_color_dataset(directory):
    """Write 60 noisy images, each with the caption of its color: 36, 12 and 12 in the splits."""
    directory.mkdir(exist_ok=True)
    rng, rows = np.random.default_rng(0), []
    for index in range(60):
        pixels = rng.integers(70, size=(6, 6, 3), dtype=np.uint8)
        pixels[..., index % 3] += 180
        Image.fromarray(pixels).resize((48, 48)).save(directory / f"{index}.png")
        split = ("train", "train", "train", "validation", "test")[index % 5]
        caption = list(COLOR_CAPTIONS.values())[index % 3]
        rows.append({"file_name": f"{index}.png", "caption": caption, "split": split})
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


@contextlib.contextmanager
def interrupt_training(phase, epoch):
    """Stop the `train` call in the block, as Ctrl-C would, after that epoch of that phase."""

    def interrupt(config, state, module):
        if (config.phase, len(state.history)) == (phase, epoch):
            raise KeyboardInterrupt

    trackers = contextlib.nullcontext([mock.Mock(on_epoch_end=interrupt)])
    with (
        mock.patch("cutline.training.loop._get_checkpoint_interval", return_value=0),
        mock.patch("cutline.training.train.open_trackers", return_value=trackers),
        pytest.raises(KeyboardInterrupt),
    ):
        yield


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def run_cli(*arguments, python=(), **options):
    command = [sys.executable, *python, "-m", "cutline", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=False, **options)


@contextlib.contextmanager
def open_browser_page(url):
    """Open `url` in Chromium, and assert no script error and no request to another origin."""
    from playwright.sync_api import sync_playwright

    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium")
    with sync_playwright() as playwright:
        page, errors = playwright.chromium.launch(executable_path=chromium).new_page(), []
        page.on("pageerror", errors.append)
        page.on(
            "request",
            lambda request: (
                request.url.removeprefix("blob:").startswith(url) or errors.append(request.url)
            ),
        )
        page.goto(url)
        yield page
        assert not errors


@contextlib.contextmanager
def start_server(*arguments, log_line_count=0):
    """Yield the URL and process of a server, which must log only `log_line_count` more lines."""
    command = [sys.executable, "-m", "cutline", *map(str, arguments), "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as server:
        try:
            lines = (line for line in server.stderr if not line.startswith("Read "))
            first_line, *_ = [next(lines) for _ in range(1 + log_line_count)]
            yield first_line.split()[-1], server
        finally:
            server.send_signal(signal.SIGINT)
            server.final_stdout, errors = server.communicate(timeout=60)
        assert (errors, server.returncode) == ("", 0), errors


def send_request(url, method="POST", **options):
    with urllib3.PoolManager(retries=False) as pool:
        return pool.request(method, url, **options)


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
