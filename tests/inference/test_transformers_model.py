"""The general path for captioning, with transformers' `generate` as the reference."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from PIL import Image
from safetensors.torch import load_file, save_file
from support import write_random_image
from tiny_vlms import ARCHITECTURES, IMAGE, VIDEO, create_reference_inputs, save_tiny_vlm

import cutline
from cutline import CutlineError
from cutline.inference.pretrained_model import NO_REPEAT_NGRAM_SIZE

MAX_TOKENS = 8


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    root = tmp_path_factory.mktemp("vlms")
    return {name: (root / name, save_tiny_vlm(root / name, name)) for name in ARCHITECTURES}


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("photos")
    return [
        write_random_image(directory / f"{seed}.png", seed, (40 + 16 * seed, 48))
        for seed in range(4)
    ]


@pytest.fixture
def qwen_directory(checkpoints, tmp_path):
    return shutil.copytree(checkpoints["qwen2_vl"][0], tmp_path / "qwen")


def generate_reference(network, directory, image, prompt=None, beams=1):
    """Return the text, confidence and truncation of one unbatched `generate` call."""
    inputs, tokenizer = create_reference_inputs(directory, image, prompt)
    forced_count = int(network.generation_config.forced_bos_token_id is not None)
    output = network.generate(
        **inputs,
        max_new_tokens=MAX_TOKENS + forced_count,
        min_new_tokens=1,
        num_beams=beams,
        suppress_tokens=None if network.config.model_type == "blip" else [IMAGE, VIDEO],
        return_dict_in_generate=True,
        output_logits=True,
    )
    logits = torch.stack(output.logits[forced_count:])[:, 0]
    token_ids = output.sequences[0, -len(logits) :]
    confidence = logits.log_softmax(-1).gather(1, token_ids[:, None]).mean().exp().item()
    is_finished = token_ids[-1].item() in np.ravel(network.generation_config.eos_token_id)
    text = tokenizer.decode(token_ids[: len(token_ids) - is_finished], skip_special_tokens=True)
    return text.strip(), confidence, not is_finished


def update_json(path, **values):
    path.write_text(json.dumps(json.loads(path.read_text()) | values))


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("prompt", [None, "a blue"])
def test_batched_captions_match_transformers(checkpoints, images, architecture, prompt):
    directory, network = checkpoints[architecture]
    model = cutline.load(directory, device="cpu", prompt=prompt, max_tokens=MAX_TOKENS)
    expected = [generate_reference(network, directory, image, prompt) for image in images]
    captions = model.caption(images)
    assert [(caption, caption.confidence, caption.truncated) for caption in captions] == [
        (text, pytest.approx(confidence, rel=1e-4), truncated)
        for text, confidence, truncated in expected
    ]
    assert len(set(captions)) > 1
    assert model.caption(images, beams=3) == [
        generate_reference(network, directory, image, prompt, beams=3)[0] for image in images
    ]


@pytest.mark.parametrize("architecture", ["qwen2_vl", "gemma3"])
def test_any_eos_token_ends_a_caption_while_its_batch_continues(
    checkpoints, images, architecture, tmp_path
):
    directory = shutil.copytree(checkpoints[architecture][0], tmp_path / "model")
    inputs, _ = create_reference_inputs(directory, images[0], None)
    token_id = checkpoints[architecture][1].generate(**inputs, max_new_tokens=4)[0, -1].item()
    update_json(directory / "generation_config.json", eos_token_id=[2, 3, token_id])
    network = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    captions = cutline.load(directory, device="cpu", max_tokens=MAX_TOKENS).caption(images)
    assert captions == [generate_reference(network, directory, image)[0] for image in images]
    assert {caption.truncated for caption in captions} == {False, True}


def test_sampling_depends_on_the_seed_but_not_on_the_batch_or_thread(qwen_directory, images):
    model = cutline.load(qwen_directory, device="cpu", max_tokens=MAX_TOKENS)
    samples = model.caption(images, temperature=1.0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda path: model.caption(path, temperature=1.0), images)) == samples
    assert model.caption(images, temperature=1.0, seed=1) != samples
    assert model.caption(images, temperature=1.0, top_k=1) == model.caption(images)


def test_loop_is_blocked_and_length_is_limited_to_the_positions(checkpoints, images, tmp_path):
    directory = shutil.copytree(checkpoints["blip"][0], tmp_path / "model")
    weights = load_file(directory / "model.safetensors")
    token_id = transformers.AutoTokenizer.from_pretrained(directory).convert_tokens_to_ids("x")
    for name in weights:
        if name.endswith(("predictions.bias", "decoder.bias")):
            weights[name][token_id] += 15
    save_file(weights, directory / "model.safetensors")
    caption = cutline.load(directory, device="cpu", max_tokens=1000).caption(images[0])
    assert caption.truncated
    assert "x" * NO_REPEAT_NGRAM_SIZE in caption
    assert "x" * (NO_REPEAT_NGRAM_SIZE + 1) not in caption


def test_rejected_image_is_skipped_alone(qwen_directory, images, tmp_path):
    Image.new("RGB", (1000, 2)).save(strip := tmp_path / "strip.png")
    (corrupt := tmp_path / "corrupt.jpg").write_text("not an image")
    options = {"device": "cpu", "max_tokens": 3}
    result = cutline.caption([images[0], strip, corrupt, images[1]], qwen_directory, **options)
    expected = cutline.load(qwen_directory, **options).caption(images[:2])
    assert [row.caption for row in result.captions] == expected
    assert [sample.file_name for sample in result.skipped] == [strip.as_posix(), corrupt.as_posix()]
    assert "aspect ratio" in result.skipped[0].detail


def test_adapter_directory_matches_peft(qwen_directory, images, tmp_path):
    network = transformers.AutoModelForImageTextToText.from_pretrained(qwen_directory)
    config = LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    (adapted := get_peft_model(network, config).eval()).save_pretrained(tmp_path / "adapter")
    model, base_model = (
        cutline.load(directory, device="cpu", max_tokens=MAX_TOKENS)
        for directory in (tmp_path / "adapter", qwen_directory)
    )
    expected = [generate_reference(adapted, qwen_directory, image)[0] for image in images]
    assert model.caption(images) == expected != base_model.caption(images)
    assert model.fingerprint != base_model.fingerprint
    (tmp_path / "adapter/adapter_model.safetensors").rename(tmp_path / "adapter/adapter_model.bin")
    with pytest.raises(CutlineError, match="Pickled weights"):
        cutline.load(tmp_path / "adapter")


def test_checkpoint_cannot_select_code_to_run(qwen_directory, images, tmp_path):
    (qwen_directory / "custom.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    names = "AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"
    auto_map = dict.fromkeys(names, "custom.Custom")
    update_json(qwen_directory / "config.json", auto_map=auto_map, attn_implementation="unknown")
    update_json(qwen_directory / "processor_config.json", auto_map=auto_map)
    assert cutline.load(qwen_directory, max_tokens=3).caption(images[0]).truncated
    update_json(qwen_directory / "config.json", transformers_weights="adapter_model.bin")
    with pytest.raises(CutlineError, match="must name a safetensors file"):
        cutline.load(qwen_directory)
    update_json(qwen_directory / "config.json", model_type="custom")
    with pytest.raises(CutlineError, match="never runs a checkpoint's own code"):
        cutline.load(qwen_directory)
    assert not (tmp_path / "executed").exists()


def remove_weight(path):
    save_file(dict(sorted(load_file(path).items())[1:]), path.with_name("partial"))
    path.with_name("partial").replace(path)


@pytest.mark.parametrize(
    ("name", "corrupt_file", "message"),
    [
        (
            "model.safetensors",
            lambda path: path.rename(path.with_name("pytorch_model.bin")),
            "Pickled",
        ),
        ("model.safetensors", lambda path: path.write_text("{"), "transformers cannot load"),
        ("model.safetensors", remove_weight, "has no weights for"),
        ("preprocessor_config.json", lambda path: path.unlink(), "transformers cannot load"),
        ("chat_template.jinja", lambda path: path.write_text("{{"), "TemplateSyntaxError"),
    ],
)
def test_corrupt_checkpoint_is_explained(qwen_directory, name, corrupt_file, message):
    corrupt_file(qwen_directory / name)
    with pytest.raises(CutlineError, match=message):
        cutline.load(qwen_directory)


def test_invalid_options_are_explained(checkpoints, images):
    for architecture, options, message in [
        ("blip", {"precision": "int8"}, "runs in transformers"),
        ("blip", {"max_tokens": 0}, "must be from 1 to 1,024"),
        ("blip", {"prompt": "a red card " * 30}, "positions"),
        ("florence2", {"prompt": "<CAPTION> now"}, "rejects .*the only content"),
    ]:
        with pytest.raises(CutlineError, match=message):
            cutline.load(checkpoints[architecture][0], **options).caption(images[0])


@pytest.mark.parametrize("architecture", ["qwen2_vl", "blip"])
def test_each_rows_prompt_matches_transformers(checkpoints, images, architecture):
    directory, network = checkpoints[architecture]
    model = cutline.load(directory, device="cpu", prompt="a {colour}", max_tokens=MAX_TOKENS)
    values = ["blue", "red card", "blue", "red"]
    assert model.caption(images, columns=[{"colour": value} for value in values]) == [
        generate_reference(network, directory, image, f"a {value}")[0]
        for image, value in zip(images, values, strict=True)
    ]
    tokenizer = model.captioner.tokenizer
    escaped = model.captioner.escape_special_tokens(" ".join(tokenizer.all_special_tokens))
    special_ids = set(tokenizer.all_special_ids) - {tokenizer.unk_token_id}
    assert special_ids.isdisjoint(tokenizer.encode(escaped, add_special_tokens=False))


def test_row_that_overflows_the_prompt_is_skipped(checkpoints, images):
    rows = [{"image": images[0], "note": "red " * 60}, {"image": images[1], "note": "red"}]
    result = cutline.caption(rows, checkpoints["blip"][0], prompt="a {note}", max_tokens=2)
    assert (result.count, "makes the prompt too long" in result.skipped[0].detail) == (1, True)
