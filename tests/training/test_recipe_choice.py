"""The choice of a recipe, the retrieval model and the fallback to it."""

import itertools
import json
import logging
from dataclasses import replace

import numpy as np
import pytest
from support import COLOR_CAPTIONS, run_cli, write_color_dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import cutline
from cutline import CutlineError
from cutline.training import recipe_loader
from cutline.training.auto_config import RecipeResolver
from cutline.training.compact.trainer import CompactTrainer
from cutline.training.recipe_choice import choose_recipe, count_word_pairs
from cutline.training.training_data import TrainingData

KNOWN_WORDS = ["".join(letters) for letters in itertools.product("abcde", repeat=4)]
UNKNOWN_WORDS = [word.replace("a", "ñ") + "o" for word in KNOWN_WORDS]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """A tokenizer that has `KNOWN_WORDS` whole, and other words as characters."""
    pieces = [(f"▁{word}", -1.0) for word in KNOWN_WORDS] + [(c, -5.0) for c in "▁abcdeño"]
    tokenizer = Tokenizer(models.Unigram(pieces, 0))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    directory = tmp_path_factory.mktemp("base")
    tokenizer.save(str(directory / "tokenizer.json"))
    return str(directory)


def draw_captions(words, count):
    return [[" ".join(row)] for row in np.random.default_rng(0).choice(words, (count, 8))]


@pytest.mark.parametrize(
    ("captions", "device", "is_quoted", "expected"),
    [
        (draw_captions(KNOWN_WORDS, 100), "cpu", False, "adapter"),
        (draw_captions(UNKNOWN_WORDS, 100), "cpu", False, "retrieval"),
        (draw_captions(KNOWN_WORDS, 100), "cpu", True, "compact"),
        (draw_captions(KNOWN_WORDS, 2500), "cpu", False, "compact"),
        (draw_captions(KNOWN_WORDS, 2500), "cuda", False, "adapter"),
        (
            [[f"A {word} shoe, size {size}."] for size, word in enumerate(UNKNOWN_WORDS)],
            "cpu",
            False,
            "compact",
        ),
    ],
    ids=["known", "unknown", "printed", "large", "gpu", "template"],
)
def test_choice(base, captions, device, is_quoted, expected):
    assert choose_recipe(captions, device, base, lambda: is_quoted).kind == expected


def test_new_word_pairs_are_counted_against_other_images():
    # Only "a cat" and "cat <end>" of the last image are unique. Its duplicate adds none.
    assert count_word_pairs([["A dog."], ["a dog"], ["A cat", "a cat"]]) == (2 / 4, 9 / 4)


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    return write_color_dataset(tmp_path_factory.mktemp("colors"))


@pytest.fixture
def tiny_defaults(tiny_encoder, monkeypatch):
    """A run with no recipe and no settings, but small."""
    read_file = recipe_loader._read_recipe_file

    def read_tiny_file(name):
        layer = read_file(name)
        if name == "compact":
            layer |= {"by_size": [], "decoder": layer["decoder"] | {"width": 32, "layers": 1}}
            layer["encoder"] |= {"name": str(tiny_encoder), "grid": 2, "merges": [0, 4]}
            layer["training"] |= {"batch_captions": 12, "least_steps": 90, "rate": 5e-3}
            layer["text"]["read"] = "never"
        return layer

    monkeypatch.setattr(recipe_loader, "_read_recipe_file", read_tiny_file)


def test_chosen_compact_model_is_refitted(dataset, tiny_defaults, tmp_path):
    result = cutline.train(dataset, tmp_path / "model", device="cpu")
    assert result.choice.startswith("Chose the compact recipe: a held-out caption has only 0.0")
    assert (result.kind, result.refitted, result.captions) == ("compact", True, 48)
    assert result.verdict.usable
    assert cutline.evaluate(result.model, dataset).scores["bleu_4"] > 0.9


def test_unusable_model_is_replaced_by_retrieval(dataset, tiny_defaults, tmp_path, monkeypatch):
    monkeypatch.setattr(CompactTrainer, "fit", fit_without_learning)
    result = cutline.train(dataset, tmp_path / "model", device="cpu")
    assert (result.kind, result.verdict.usable, result.validation_loss) == ("retrieval", True, None)
    assert "trained first was not usable" in result.choice
    export = cutline.export(result.model, tmp_path / "export").folder
    for model in (result.model, export):
        assert cutline.evaluate(model, dataset).scores["bleu_4"] == pytest.approx(1)
    assert set(json.loads((export / "captions.json").read_bytes())) == set(COLOR_CAPTIONS.values())
    assert "holds the training captions" in (export / "README.md").read_text("utf-8")
    with pytest.raises(CutlineError, match="no weights to train further"):
        cutline.train(dataset, tmp_path / "child", recipe="scst", from_model=result.model)


def fit_without_learning(trainer, checkpoints, callbacks, fit=CompactTrainer.fit):
    trainer.recipe = trainer.recipe.with_updates(training={"rate": 1e-9, "least_steps": 0})
    fit(trainer, checkpoints, callbacks)


def test_unusable_verdict_is_reported_and_repeated(dataset, recipe, tmp_path, caplog):
    model = tmp_path / "model"
    arguments = "--recipe", recipe, "--set", "epochs=1", "--set", "rate=1e-9"
    process = run_cli("train", dataset, "-o", model, *arguments)
    assert process.returncode == 0, process.stderr
    *_, scores, verdict = process.stdout.splitlines()
    assert verdict.startswith("Verdict: NOT USABLE.")
    assert "Nearest training image's caption: 10.00" in scores
    assert "The model is not usable." in (tmp_path / "model-report.html").read_text("utf-8")
    with caplog.at_level(logging.WARNING, "cutline"):
        cutline.load(model, device="cpu")
    assert verdict.removeprefix("Verdict: NOT USABLE. ") in caplog.text


@pytest.mark.parametrize(
    ("name", "settings", "kind", "rate"),
    [
        ("default", [], "compact", 1.5e-3),
        (None, ["rank=4"], "adapter", None),
        (None, ["model=adapter"], "adapter", None),
        ("adapter", ["rate=0.25"], "adapter", 0.25),
    ],
)
def test_settings_imply_their_kind_and_its_defaults(name, settings, kind, rate):
    recipe = recipe_loader.RecipeLayers.load(name, settings).resolve(1e9)
    rate = rate or recipe_loader.RecipeLayers.load(kind).resolve(1e9).training.rate
    assert (recipe.model.kind, recipe.training.rate) == (kind, rate)


def test_adapter_trains_longer_on_a_template_unless_epochs_are_set(dataset, tmp_path):
    data = TrainingData.load(dataset, None, None)
    prose = [
        (replace(sample, captions=tuple(captions)), content_hash)
        for (sample, content_hash), captions in zip(
            data.samples, draw_captions(KNOWN_WORDS, 60), strict=True
        )
    ]
    (copy := tmp_path / "copy.toml").write_text(cutline.recipe_text("adapter"))
    for name in ("adapter", copy):
        epochs = [
            RecipeResolver(recipe_loader.RecipeLayers.load(name, settings), data)
            .resolve()
            .training.epochs
            for data, settings in (
                (data, []),
                (data, ["epochs=9"]),
                (replace(data, samples=prose), []),
            )
        ]
        assert epochs == [5, 9, 2]


def test_setting_of_another_kind_is_refused():
    with pytest.raises(CutlineError, match=r"decoder\.layers has no effect with model\.kind='ada"):
        recipe_loader.RecipeLayers.load("adapter", ["layers=2"])


@pytest.mark.parametrize(
    ("references", "overrides", "expected"),
    [(5, [], (8, 2)), (5, ["epochs=3"], (3, 2)), (2, [], (5, 0)), (5, ["refit=always"], (5, 0))],
)
def test_large_dataset_with_several_references_trains_self_critically(
    deck, monkeypatch, references, overrides, expected
):
    captions = [["A red card."] * references] * (13_000 // references)
    monkeypatch.setattr(TrainingData, "expected_train_captions", captions)
    monkeypatch.setattr(RecipeResolver, "_detect_quoted_text", lambda *_: False)
    layers = recipe_loader.RecipeLayers.load(None, overrides)
    resolver = RecipeResolver(layers, TrainingData.load(deck, None, None))
    recipe = resolver.resolve(choice=resolver.choose_recipe("cpu"))
    assert (recipe.training.epochs, recipe.self_critical.epochs) == expected
    assert resolver.resolve().self_critical.epochs == 0
