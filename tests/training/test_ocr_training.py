import json
import shutil
from pathlib import Path
from typing import NamedTuple

import pytest
from PIL import Image
from support import run_cli, write_jsonl, write_random_image

import cutline
from cutline.data.synthetic import write_deck
from cutline.inference.generation import GenerationConfig
from cutline.training.auto_config import RecipeResolver
from cutline.training.compact.trainer import CompactTrainer
from cutline.training.distributed import ProcessGroup
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.training_data import TrainingData

SETTINGS = {"text": "auto", "text.size": 320, "epochs": 25, "rate": 4e-3}


class Deck(NamedTuple):
    directory: Path
    cards: list


@pytest.fixture(scope="module")
def named_deck(tmp_path_factory):
    directory = tmp_path_factory.mktemp("named")
    return Deck(directory, write_deck(directory, 100, named_captions=True))


@pytest.fixture(scope="module")
def ocr_model(named_deck, recipe, tmp_path_factory):
    model = tmp_path_factory.mktemp("reading") / "model"
    assert cutline.train(
        named_deck.directory, model, recipe=recipe, settings=SETTINGS, device="cpu"
    ).reads_text
    return model


@pytest.fixture(scope="module")
def unseen_deck(named_deck, tmp_path_factory):
    directory, training_names = (
        tmp_path_factory.mktemp("unseen"),
        {card.name for card in named_deck.cards},
    )
    cards = write_deck(directory, 12, seed=1, named_captions=True, excluded_names=training_names)
    return Deck(directory, cards)


def resolve_ocr_mode(data, recipe, **settings):
    layers = RecipeLayers.load(recipe, SETTINGS | settings)
    return RecipeResolver(layers, TrainingData.load(data, None, None)).resolve().text.read


def test_ocr_is_enabled_only_if_captions_quote_text(named_deck, recipe, tmp_path):
    rows = [
        {"file_name": f"card-{index:03}.jpg", "caption": f"A {card.body} creature {card.scene}."}
        for index, card in enumerate(named_deck.cards)
    ]
    shutil.copytree(
        named_deck.directory, tmp_path / "cards", ignore=shutil.ignore_patterns("*.csv")
    )
    write_jsonl(tmp_path / "cards" / "metadata.jsonl", rows)
    assert (
        resolve_ocr_mode(named_deck.directory, recipe),
        resolve_ocr_mode(tmp_path / "cards", recipe),
    ) == ("always", "never")
    assert resolve_ocr_mode(named_deck.directory, recipe, text="off") == "never"
    assert resolve_ocr_mode(named_deck.directory, recipe, decoder="some/gpt2") == "never"
    with pytest.raises(cutline.CutlineError, match="requires a tokenizer trained on the captions"):
        resolve_ocr_mode(named_deck.directory, recipe, decoder="some/gpt2", text="always")


@pytest.mark.parametrize(("name", "expected_mode"), [("flickr8k", "never"), ("cards", "always")])
def test_ocr_mode_on_real_datasets(real_data_directory, recipe, name, expected_mode):
    assert resolve_ocr_mode(real_data_directory / name, recipe) == expected_mode


def test_unseen_names_are_copied_without_torch_or_a_cache(ocr_model, unseen_deck, empty_cache):
    process = run_cli(
        "caption", unseen_deck.directory, "-m", ocr_model, "--json", python=["-X", "importtime"]
    )
    imported = {line.rpartition("|")[2].strip() for line in process.stderr.splitlines()}
    assert not imported & {"torch", "rapidocr"}
    captions = [row["caption"] for row in json.loads(process.stdout)["captions"]]
    prefixes = [f"{card.name}, with {card.hp} HP" for card in unseen_deck.cards]
    assert sum(map(str.startswith, captions, prefixes)) >= 11


def test_export_includes_ocr(ocr_model, unseen_deck, tmp_path):
    exported = cutline.export(ocr_model, tmp_path / "export", pictures=3)
    captions = [
        row.caption for row in cutline.caption(unseen_deck.directory, exported.folder).captions
    ]
    assert sum(map(str.startswith, captions, (card.name for card in unseen_deck.cards))) >= 11
    blank = Image.new("RGB", (90, 90))  # the graphs must also run with no OCR word
    blank_caption = cutline.load(exported.folder).caption(blank)
    assert (bool(blank_caption), blank_caption.needs_review) == (True, True)
    assert "opencv" in (exported.folder / "requirements.txt").read_text()


def test_streaming_cached_and_in_memory_inputs_give_the_same_captions(
    ocr_model, unseen_deck, tmp_path
):
    model, paths = (
        cutline.load(ocr_model, device="cpu"),
        sorted(unseen_deck.directory.glob("*.jpg"))[:3],
    )
    paths += [write_random_image(tmp_path / "no-text.png"), tmp_path / "missing.png"]
    *streamed, missing = model.stream_captions(paths, len(paths), GenerationConfig())
    *cached, cached_missing = model.stream_cached_captions(paths, GenerationConfig())
    assert cached == streamed
    assert missing.reason == cached_missing.reason == "the file is missing"
    assert [model.caption(Image.open(path)) for path in paths[:-1]] == streamed


def test_inspect_locates_the_copied_name(ocr_model, unseen_deck, tmp_path):
    result = cutline.inspect(unseen_deck.directory, tmp_path / "out", model=ocr_model)
    assert result.models[0].attention_maps
    for attention_map in result.models[0].attention_maps:
        _, _, copy_weights = attention_map.words[0]
        x, y, _, _ = attention_map.ocr_boxes[copy_weights.index(max(copy_weights))]
        assert (max(copy_weights) > 0.9, x < 0.5, y < 0.15) == (True, True, True)


def test_facts_reward_counts_copied_names(ocr_model, named_deck, tmp_path):
    settings = {"reward": "facts", "facts": "name,hp", "self_critical.epochs": 1}
    run = cutline.train(
        named_deck.directory,
        tmp_path / "m",
        recipe="scst",
        from_model=ocr_model,
        settings=settings,
        device="cpu",
    )
    assert run.reads_text
    assert run.self_critical.history[0]["train"]["reward"] > 0.9
    assert cutline.evaluate(run.model, named_deck.directory, facts=["name"]).facts["name"] >= 0.9


def test_ocr_model_trains_in_mixed_precision_with_concept_erasure(named_deck, recipe, monkeypatch):
    monkeypatch.setattr("cutline.utils.torch_devices.has_fast_bfloat16", lambda device: True)
    settings = SETTINGS | {"epochs": 8, "nuisance": "style", "keep": "type"}
    data = TrainingData.load(named_deck.directory, None, None)
    resolved_recipe = RecipeResolver(RecipeLayers.load(recipe, settings), data).resolve()
    trainer = CompactTrainer(resolved_recipe, data, ProcessGroup("cpu"))
    trainer.split_data()
    trainer.encode_data()
    trainer.create_model()
    trainer.fit()
    first, *_, last = trainer.state.history
    assert last["validation"]["loss"] < first["validation"]["loss"] / 2


def test_overfit_passes_with_ocr(named_deck, recipe):
    assert cutline.overfit(
        named_deck.directory, pictures=3, recipe=recipe, settings=SETTINGS
    ).passed


def test_corrupt_line_filter_error_names_the_file(ocr_model, tmp_path):
    shutil.copytree(ocr_model, tmp_path / "m")
    (tmp_path / "m" / "line-picker.safetensors").write_bytes(b"truncated")
    with pytest.raises(
        cutline.CutlineError, match=r"line-picker\.safetensors is (damaged|corrupt)"
    ):
        cutline.load(tmp_path / "m")
