"""Adapters of any transformers checkpoint, with transformers and PEFT as the reference."""

import itertools
import shutil

import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from peft import PeftModel
from PIL import Image
from safetensors.torch import load_file, save_file
from support import write_jsonl, write_random_image
from tiny_vlms import BOS, END_OF_TURN, EOS, create_reference_inputs, save_tiny_vlm

import cutline
from cutline import CutlineError
from cutline.models.model_directory import CAPTIONER_WEIGHTS
from cutline.models.transformers_vlm.captioner import TransformersCaptioner
from cutline.serving.app import create_app
from cutline.training import loop
from cutline.training.adapter import transformers_module

ARCHITECTURES = ("qwen2_vl", "florence2", "blip")
CAPTIONS = {"red": "a red card", "blue": "a blue card, a <image>"}
STEPS_PER_EPOCH = 5
SETTINGS = {
    "adapter.rank": 4,
    "encoder.grid": 2,
    "encoder.merges": [0, 4],
    "model.refit": "never",
    "training.batch_captions": 2,
    "training.epochs": 2,
    "training.rate": 0.01,
}


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    directory, rows = tmp_path_factory.mktemp("colors"), []
    for index, color in enumerate([*CAPTIONS] * 6):
        path = write_random_image(directory / f"{index}.png", index, (40 + 4 * index, 48))
        image = Image.open(path)
        Image.blend(image, Image.new("RGB", image.size, color), 0.6).save(path)
        split = "train" if index < 10 else "validation"
        rows.append({"file_name": path.name, "caption": CAPTIONS[color], "split": split})
    write_jsonl(directory / "metadata.jsonl", rows)
    return directory


@pytest.fixture(scope="module")
def bases(tmp_path_factory):
    root = tmp_path_factory.mktemp("bases")
    for architecture in ARCHITECTURES:
        save_tiny_vlm(root / architecture, architecture)
    return root


@pytest.fixture(scope="module")
def train_adapter(dataset, bases, tiny_encoder):
    def train(architecture, output, settings=(), data=dataset, **options):
        names = {"adapter.name": str(bases / architecture), "encoder.name": str(tiny_encoder)}
        settings = SETTINGS | names | dict(settings)
        return cutline.train(
            data, output, recipe="adapter", settings=settings, device="cpu", **options
        )

    return train


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def adapter_run(architecture, train_adapter, tmp_path_factory):
    return train_adapter(architecture, tmp_path_factory.mktemp("adapter") / "model")


def compute_reference_loss(network, base, image_path, caption):
    """Return the caption's summed negative log-likelihood and its length, from one forward pass."""
    inputs, tokenizer = create_reference_inputs(base, image_path, None)
    is_chat = base.name == "qwen2_vl"
    token_ids = tokenizer.encode(" " * is_chat + caption, split_special_tokens=True)
    labels = torch.tensor([*token_ids, END_OF_TURN if is_chat else EOS])
    if is_chat:
        for name in ("input_ids", "attention_mask", "mm_token_type_ids"):
            suffix = (
                token_ids if name == "input_ids" else [name == "attention_mask"] * len(token_ids)
            )
            inputs[name] = torch.cat([inputs[name], torch.tensor([suffix])], dim=1)
    elif base.name == "florence2":
        inputs["decoder_input_ids"] = torch.tensor([[EOS, BOS, *token_ids]])
    else:
        inputs["input_ids"] = torch.tensor([[BOS, *token_ids]])
    logits = network(**inputs).logits[0, -len(labels) :]
    return torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item(), len(labels)


def test_export_has_the_same_loss_in_peft(adapter_run, architecture, bases, dataset, tmp_path):
    export = cutline.export(adapter_run.model, tmp_path / "peft", format="transformers").folder
    base = bases / architecture
    network = transformers.AutoModelForImageTextToText.from_pretrained(base)
    network = PeftModel.from_pretrained(network, export).eval()
    samples = cutline.read_dataset(dataset).select_split("validation").items

    def compute_mean_loss():
        pairs = [
            compute_reference_loss(network, base, sample.path, *sample.captions)
            for sample in samples
        ]
        return sum(loss for loss, _ in pairs) / sum(length for _, length in pairs)

    assert compute_mean_loss() == pytest.approx(adapter_run.validation_loss, rel=0.01)
    with network.disable_adapter():
        assert compute_mean_loss() > adapter_run.validation_loss + 0.5
    exported, trained = (
        cutline.load(directory, device="cpu") for directory in (export, adapter_run.model)
    )
    exported.constraints = trained.constraints
    assert exported.caption(samples[0].path) == trained.caption(samples[0].path, beams=1)


def test_saved_model_evaluates_and_serves_as_training_reported(adapter_run, dataset):
    model, samples = cutline.load(adapter_run.model, device="cpu"), adapter_run.verdict.samples
    scores = cutline.evaluate(model, dataset, split="validation")
    assert [row.caption for row in scores.per_picture] == [sample.caption for sample in samples]
    limits = {"max_requests": 1, "max_megabytes": 1, "max_megapixels": 1}
    app = create_app(model, model.create_generation_config(), api_key=None, **limits)
    with TestClient(app, "http://127.0.0.1") as client:
        response = client.post("/", content=(dataset / samples[0].file_name).read_bytes())
    assert response.json()[0]["generated_text"] == samples[0].caption
    weights = load_file(adapter_run.model / CAPTIONER_WEIGHTS)
    assert all(".lora_" in name and weight.any() for name, weight in weights.items())
    assert not [name for name in weights if "vis" in name or "language_model.encoder" in name]


def test_self_critical_training_continues_an_adapter(
    adapter_run, dataset, tiny_encoder, tmp_path, monkeypatch
):
    gradient_norms, step_optimizer = [], loop._step_optimizer

    def record_step(optimizer, learning_rate):
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        gradient_norms.append(min(weight.grad.norm().item() for weight in weights))
        step_optimizer(optimizer, learning_rate)

    monkeypatch.setattr(loop, "_step_optimizer", record_step)
    settings = {"training.epochs": 0, "self_critical.epochs": 1, "self_critical.samples": 2}
    settings |= {"self_critical.reward": "rouge_l", "self_critical.temperature": 1.0}
    settings |= {"encoder.name": str(tiny_encoder)}
    result = cutline.train(
        dataset, tmp_path / "scst", from_model=adapter_run.model, settings=settings, device="cpu"
    )
    assert max(gradient_norms) > 0
    assert result.verdict.untrained_score == adapter_run.verdict.score
    captions = cutline.caption(dataset, result.model, split="validation", device="cpu").captions
    assert [row.caption for row in captions] == [row.caption for row in result.verdict.samples]


@pytest.mark.parametrize("architecture", ["qwen2_vl"], indirect=True)
def test_resumed_run_without_memory_for_caching_gives_the_same_weights(
    adapter_run, architecture, train_adapter, tmp_path, monkeypatch
):
    steps, step_optimizer = itertools.count(1), loop._step_optimizer

    def interrupt_second_epoch(optimizer, learning_rate):
        if next(steps) == STEPS_PER_EPOCH + 2:
            raise InterruptedError
        step_optimizer(optimizer, learning_rate)

    monkeypatch.setattr(loop, "_step_optimizer", interrupt_second_epoch)
    monkeypatch.setattr(loop, "_get_checkpoint_interval", lambda _: 0)
    with pytest.raises(InterruptedError):
        train_adapter(architecture, tmp_path / "model")
    monkeypatch.setattr(transformers_module, "MAX_PROMPT_CACHE_BYTES", 0)
    monkeypatch.setattr(transformers_module, "MAX_ACTIVATION_BYTES", 0)
    resumed = train_adapter(architecture, tmp_path / "model", resume=True)
    assert next(steps) == 2 * STEPS_PER_EPOCH + 3
    torch.testing.assert_close(
        *(load_file(run.model / CAPTIONER_WEIGHTS) for run in (resumed, adapter_run))
    )


def test_refit_encodes_no_image_again_and_skips_a_rejected_one(
    train_adapter, dataset, tmp_path, monkeypatch
):
    data, encoded_images = shutil.copytree(dataset, tmp_path / "data"), []
    Image.new("RGB", (1000, 2)).save(data / "0.png")
    encode_image = TransformersCaptioner.encode_image

    def record_image(self, image):
        encoded_images.append(image.tobytes())
        return encode_image(self, image)

    monkeypatch.setattr(TransformersCaptioner, "encode_image", record_image)
    settings = {"model.refit": "always", "training.epochs": 1}
    result = train_adapter("qwen2_vl", tmp_path / "model", settings, data)
    assert (result.refitted, result.captions) == (True, 11)
    assert len(encoded_images) == len(set(encoded_images)) > result.captions
    assert [sample.file_name for sample in result.skipped] == ["0.png"]


def test_caption_beyond_the_positions_is_refused(train_adapter, dataset, tmp_path):
    data = shutil.copytree(dataset, tmp_path / "data")
    table = data / "metadata.jsonl"
    table.write_text(table.read_text().replace("a red card", "a red card " * 20, 1))
    with pytest.raises(CutlineError, match="the model has positions for 39"):
        train_adapter("blip", tmp_path / "model", data=data)


@pytest.mark.parametrize("architecture", ["qwen2_vl"], indirect=True)
def test_onnx_export_and_mismatched_weights_are_explained(adapter_run, tmp_path):
    with pytest.raises(CutlineError, match="Only an adapter of SmolVLM"):
        cutline.export(adapter_run.model, tmp_path / "onnx")
    model = shutil.copytree(adapter_run.model, tmp_path / "model")
    save_file({"other.lora_A.weight": torch.zeros(1, 1)}, model / CAPTIONER_WEIGHTS)
    with pytest.raises(CutlineError, match="is damaged"):
        cutline.load(model)
