import math

import pytest

import cutline
from cutline.inference.checkpoints import open_model_directory
from cutline.training.recipe_loader import RecipeLayers


@pytest.mark.parametrize("name", cutline.recipes())
def test_recipe_text_round_trips(tmp_path, name):
    (tmp_path / "copy.toml").write_text(cutline.recipe_text(name))
    original, copy = RecipeLayers.load(name), RecipeLayers.load(tmp_path / "copy.toml")
    for caption_count in (1, *original.tier_sizes, 10**7):
        for use_ocr in (False, True):
            assert copy.resolve(caption_count, use_ocr) == original.resolve(caption_count, use_ocr)


def test_recipe_text_describes_each_key():
    assert "# The hidden size.\nwidth = 256\n" in cutline.recipe_text("default")


def test_weighted_reward_round_trips(tmp_path):
    overrides = ["reward={cider=1, facts=2.5}", "facts=name, hit points"]
    recipe = RecipeLayers.load("scst", overrides).resolve(1)
    (tmp_path / "copy.toml").write_text(recipe.to_toml())
    assert RecipeLayers.load(tmp_path / "copy.toml").resolve(1) == recipe
    assert recipe.self_critical.facts == ("name", "hit points")


def test_parent_fixes_the_architecture_and_supplies_other_defaults(model):
    parent = open_model_directory(model)
    parent_recipe = RecipeLayers.load(model / "recipe.toml").resolve(math.inf)
    assert RecipeLayers.load(None, (), parent).resolve(1) == parent_recipe
    recipe = RecipeLayers.load("cptr", (), parent).resolve(10**7)
    assert (recipe.training.epochs, recipe.decoder) == (15, parent_recipe.decoder)
    assert recipe.encoder.name == parent_recipe.encoder.name
    with pytest.raises(cutline.CutlineError, match=r"decoder\.layers cannot change from 1 to 7"):
        RecipeLayers.load(None, ["layers=7"], parent)


def test_override_applies_at_every_dataset_size():
    for caption_count in (1, 10**7):
        settings = RecipeLayers.load(overrides=["epochs=2"]).resolve(caption_count).training
        assert settings.count_epochs(steps_per_epoch=1) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epoch=2", r"Did you mean training\.epochs"),
        ("epochs=-1", r"training\.epochs=-1"),
        ("reward=spice", r"self_critical\.reward='spice'"),
        ("reward=facts", "needs columns"),
        ("reward={cider=0}", "above 0"),
        ("samples=1", "2 or more samples, but samples=1"),
        ("heads=7", "heads=7 does not divide width=256"),
        ("epochs", "settings takes KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_the_key(override, message):
    with pytest.raises(cutline.CutlineError, match=message):
        RecipeLayers.load(overrides=[override])
