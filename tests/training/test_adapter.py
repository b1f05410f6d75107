"""The SmolVLM adapter, with transformers and PEFT as the reference implementation."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from peft import PeftModel
from support import COLOR_CAPTIONS, interrupt_training, read_jsonl, write_color_dataset
from tiny_models import format_smolvlm_chat
from tokenizers import Tokenizer

import cutline
from cutline import CutlineError
from cutline.data.images import load_square_pixels
from cutline.inference.pretrained_model import DEFAULT_PROMPT
from cutline.models.model_directory import CAPTIONER_WEIGHTS


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_color_dataset(tmp_path_factory.mktemp("colors"))


@pytest.fixture(scope="module")
def test_images(dataset):
    return [sample.path for sample in cutline.read_dataset(dataset).select_split("test").items]


@pytest.fixture(scope="module")
def options(tiny_smolvlm, tiny_encoder):
    settings = {"adapter": tiny_smolvlm[0], "encoder": tiny_encoder, "grid": 2, "merges": [0, 4]}
    return {
        "settings": settings | {"epochs": 20, "rate": 1e-2, "rank": 8, "batch_captions": 8},
        "device": "cpu",
    }


@pytest.fixture(scope="module")
def adapter_run(dataset, options, tmp_path_factory):
    return cutline.train(dataset, tmp_path_factory.mktemp("adapter") / "model", **options)


def test_adapter_learns_the_captions_and_is_refitted(adapter_run, dataset):
    verdict = adapter_run.verdict
    assert (adapter_run.kind, adapter_run.refitted, adapter_run.captions) == ("adapter", True, 48)
    assert verdict.usable, verdict.reasons
    assert verdict.score > verdict.untrained_score + 3
    assert [sample.caption for sample in verdict.samples] == [
        sample.reference for sample in verdict.samples
    ]
    for precision in ("int8", "float"):
        scores = cutline.evaluate(adapter_run.model, dataset, precision=precision, device="cpu")
        assert scores.scores["bleu_4"] > 0.9
    with pytest.raises(CutlineError, match="trained on all 12 of these images"):
        cutline.evaluate(adapter_run.model, dataset, split="validation")


def test_model_directory_holds_no_caption_or_path(adapter_run, dataset, tiny_smolvlm):
    for path in adapter_run.model.glob("*.*"):
        for secret in (*COLOR_CAPTIONS.values(), str(dataset), str(tiny_smolvlm[0])):
            assert secret.encode() not in path.read_bytes(), path


def test_peft_export_generates_the_same_tokens_in_transformers(adapter_run, test_images, tmp_path):
    export = cutline.export(adapter_run.model, tmp_path / "peft", format="transformers").folder
    base = transformers.AutoModelForImageTextToText.from_pretrained(export / "base")
    network = PeftModel.from_pretrained(base, export, subfolder="activated").eval()
    plain, activated = (
        json.loads((path / "adapter_config.json").read_bytes())
        for path in (export, export / "activated")
    )
    assert plain.items() < activated.items()
    assert "alora_invocation_tokens" not in plain
    assert not json.loads((export / "preprocessor_config.json").read_bytes())["do_image_splitting"]
    tokenizer = Tokenizer.from_file(str(export / "base" / "tokenizer.json"))
    prompt_ids = torch.tensor([tokenizer.encode(format_smolvlm_chat(DEFAULT_PROMPT)).ids])
    model = cutline.load(adapter_run.model, device="cpu", precision="float")
    for image in test_images[:3]:
        pixels = torch.from_numpy(load_square_pixels(image, 32) / np.float32(127.5) - 1)
        output = network.generate(
            input_ids=prompt_ids,
            pixel_values=pixels.permute(2, 0, 1)[None, None],
            max_new_tokens=30,
            eos_token_id=tokenizer.token_to_id("<end_of_utterance>"),
            output_logits=True,
            return_dict_in_generate=True,
        )
        caption = model.caption(image, beams=1)
        token_ids = output.sequences[0, prompt_ids.shape[1] :].tolist()
        assert caption == tokenizer.decode(token_ids).strip()
        confidence = torch.cat(output.logits).log_softmax(-1).amax(-1).mean().exp()
        assert caption.confidence == pytest.approx(float(confidence), rel=0.01)


def test_int8_export_runs_without_torch(adapter_run, test_images, tmp_path):
    export = cutline.export(adapter_run.model, tmp_path / "export").folder
    script = (
        "import sys, json; sys.modules['torch'] = None; import cutline; "
        "print(json.dumps(cutline.load(sys.argv[1], device='cpu').caption(sys.argv[2:])))"
    )
    output = subprocess.check_output([sys.executable, "-c", script, export, *test_images])
    assert json.loads(output) == cutline.load(adapter_run.model, device="cpu").caption(test_images)
    assert {path.name for path in export.rglob("*.safetensors")} == {
        "checks.safetensors",
        "rectifier.safetensors",
    }


def test_float_graphs_match_torch(adapter_run, test_images, tmp_path):
    export = cutline.export(adapter_run.model, tmp_path / "export", precision="float").folder
    expected = cutline.load(adapter_run.model, device="cpu", precision="float").caption(test_images)
    captions = cutline.load(export).caption(test_images)
    assert captions == expected
    assert [caption.confidence for caption in captions] == pytest.approx(
        [caption.confidence for caption in expected], rel=1e-3
    )


@pytest.mark.parametrize("phase", ["next word", "refit"])
def test_resumed_run_gives_the_same_weights(adapter_run, dataset, options, phase, tmp_path):
    with interrupt_training(phase, epoch=3):
        cutline.train(dataset, tmp_path / "model", **options)
    checkpoint_sizes = [path.stat().st_size for path in tmp_path.glob(".model.checkpoint/*")]
    resumed = cutline.train(dataset, tmp_path / "model", resume=True, **options)
    weights = (resumed.model / CAPTIONER_WEIGHTS).read_bytes()
    assert weights == (adapter_run.model / CAPTIONER_WEIGHTS).read_bytes()
    # The weights, the best weights and two moments: nothing of the frozen model.
    assert len(weights) < max(checkpoint_sizes) < 5 * len(weights)


def test_self_critical_training_raises_the_reward(dataset, options, tmp_path):
    settings = options["settings"] | {"epochs": 2, "refit": False}
    parent = cutline.train(dataset, tmp_path / "parent", settings=settings, device="cpu")
    settings = {"encoder": settings["encoder"], "self_critical.rate": 5e-3, "temperature": 1.0}
    result = cutline.train(
        dataset,
        tmp_path / "model",
        recipe="scst",
        from_model=parent.model,
        settings=settings | {"self_critical.epochs": 4},
        device="cpu",
    )
    scst = result.self_critical
    assert result.kind == "adapter"
    assert result.verdict.untrained_score == pytest.approx(parent.verdict.score)
    assert scst.after["beam"]["reward"] > scst.before["beam"]["reward"]


def test_another_kind_cannot_continue_from_an_adapter(adapter_run, dataset, tmp_path):
    with pytest.raises(CutlineError, match="kind cannot change from 'adapter' to 'compact'"):
        cutline.train(dataset, tmp_path / "model", recipe="compact", from_model=adapter_run.model)


def test_inspection_shows_attention_to_the_image_tokens(adapter_run, dataset, tmp_path):
    result = cutline.inspect(
        dataset, tmp_path / "out", model=adapter_run.model, split="test", clusters=3
    )
    attention_map = result.models[0].attention_maps[0]
    assert "".join(word for word, _, _ in attention_map.words) == attention_map.sample.captions[0]
    assert all(len(weights) == 4 and 0 < sum(weights) < 1 for _, weights, _ in attention_map.words)


def test_student_learns_from_the_teachers_captions(adapter_run, dataset, recipe, tmp_path):
    """The student's own captions cover only two of the three colors."""
    rows = read_jsonl(dataset / "metadata.jsonl")
    pairs = [
        {**row, "file_name": str(dataset / row["file_name"])}
        for row in rows
        if row["split"] != "train" or row["caption"] != COLOR_CAPTIONS["blue"]
    ]
    options = {"recipe": recipe, "settings": {"epochs": 15}, "teacher": adapter_run.model}
    with pytest.raises(CutlineError, match="no uncaptioned image"):
        cutline.train(pairs, tmp_path / "model", **options)
    result = cutline.train(pairs, tmp_path / "model", teacher_images=[dataset], **options)
    assert result.pictures == {"train": 36, "validation": 12, "test": 12}
    assert cutline.evaluate(result.model, dataset).scores["bleu_4"] > 0.9


@pytest.mark.gpu
def test_adapter_trained_on_a_gpu_captions_on_either_device(dataset, options, tmp_path):
    settings = options["settings"] | {"refit": False, "self_critical.epochs": 1}
    result = cutline.train(dataset, tmp_path / "model", settings=settings)
    assert result.verdict.usable, result.verdict.reasons
    for device in ("auto", "cpu"):
        assert cutline.evaluate(result.model, dataset, device=device).scores["bleu_4"] > 0.9
