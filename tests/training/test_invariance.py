import pytest
import torch
from safetensors.torch import load_file

import cutline
from cutline.models.concept_erasure import ConceptEraser

SETTINGS = {"nuisance": "style", "keep": "type"}


def test_erasure_equalizes_class_means_and_preserves_unrelated_channels():
    torch.manual_seed(0)
    values, tokens = torch.arange(3000) % 2, torch.randn(3000, 2, 6)
    tokens[:, 0, 0] += values
    tokens[:, 1, 1] -= 3 * (values == 1)
    eraser = ConceptEraser(2, 6)
    eraser.fit(tokens, values)
    erased = eraser(tokens)
    for value in range(2):
        torch.testing.assert_close(
            erased[values == value].mean(0), tokens.mean(0), atol=1e-3, rtol=0
        )
    assert (erased - tokens)[..., 2:].std() < 0.05


@pytest.fixture(scope="module", name="invariant_model")
def train_invariant_model(deck, recipe, tmp_path_factory):
    settings = SETTINGS | {"unfreeze": 1, "augmentation": 0, "rate_share": 0.3}
    output = tmp_path_factory.mktemp("invariant") / "model"
    return cutline.train(deck, output, recipe=recipe, settings=settings, device="cpu").model


def test_visual_tokens_encode_the_kept_column_and_not_the_nuisance(
    invariant_model, model, deck, tmp_path
):
    result = cutline.inspect(
        deck,
        tmp_path / "out",
        model=invariant_model,
        against=model,
        split="all",
        by=["type", "style"],
    )
    after, before = (inspected.found.by for inspected in result.models)
    assert after["type"].silhouette > max(0.6, before["type"].silhouette + 0.2)
    assert after["style"].probe.accuracy < 0.7 < 0.9 < before["style"].probe.accuracy
    assert "erase" in result.models[0].trained_columns["style"]
    assert cutline.evaluate(invariant_model, deck, facts=["type"]).facts["type"] >= 0.9


def test_only_the_top_encoder_layer_is_fine_tuned(invariant_model, model):
    after, before = (load_file(path / "encoder.safetensors") for path in (invariant_model, model))
    changed = {name for name in after if not torch.equal(after[name], before[name].float())}
    assert "blocks.1.qkv.weight" in changed
    assert not any(name.startswith(("blocks.0", "embed")) for name in changed)


def test_self_critical_training_freezes_the_visual_path(
    invariant_model, deck, tmp_path, monkeypatch
):
    def check_trainable_parameters(module, *_):
        is_trainable = {
            name: parameter.requires_grad for name, parameter in module.named_parameters()
        }
        visual_names = [
            name for name in is_trainable if name.startswith(("captioner.projector", "encoder"))
        ]
        assert {name.partition(".")[0] for name in visual_names} == {"captioner", "encoder"}
        assert not any(map(is_trainable.get, visual_names))
        raise InterruptedError(list(filter(is_trainable.get, is_trainable)))

    monkeypatch.setattr(
        "cutline.training.objectives.self_critical.fit_module", check_trainable_parameters
    )
    with pytest.raises(InterruptedError, match="decoder"):
        cutline.train(
            deck,
            tmp_path / "m",
            recipe="scst",
            from_model=invariant_model,
            settings={"unfreeze": 1},
        )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"nuisance": "era"}, "no column 'era'"),
        ({"nuisance": "name"}, "two or more values of 'name'"),
        ({"nuisance": "type", "keep": "Type"}, "nuisance='type' cannot also be in keep"),
        ({"keep": "type"}, "needs a column"),
    ],
)
def test_invalid_column_error_names_the_column(deck, recipe, tmp_path, settings, message):
    with pytest.raises(cutline.CutlineError, match=message):
        cutline.train(deck, tmp_path / "m", recipe=recipe, settings=settings)
