from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import read_directory_contents, run_cli

import cutline
from cutline.data.dataset import Dataset, Sample
from cutline.inference.generation import sample_tokens
from cutline.training import loop
from cutline.training.checkpoint import CheckpointManager
from cutline.training.objectives import self_critical
from cutline.training.objectives.self_critical import RewardFunction, compute_advantages
from cutline.training.recipe_loader import RecipeLayers

REFERENCES = [
    ("a dog runs on a beach", "a dog runs on a hill", "the dog runs"),
    ("a cat sits", "a cat sleeps"),
    ("two birds fly", "birds in the sky"),
]


def create_reward(*settings):
    kinds = ("dog", "cat", "")
    samples = [
        Sample("", Path(), captions, {"kind": kind})
        for captions, kind in zip(REFERENCES, kinds, strict=True)
    ]
    scst_settings = RecipeLayers.load("scst", [*settings, "facts=kind"]).resolve(1).self_critical
    return RewardFunction(scst_settings, Dataset(Path(), tuple(samples)), samples)


def test_eos_is_scored_so_a_dangling_caption_gets_a_lower_reward():
    captions = ["a dog runs on a", "a dog runs on a beach", "a dog runs on a beach"]
    for name in ("cider", "meteor", "bleu", "rouge_l"):
        dangling, complete, unfinished = create_reward(f"reward={name}")(
            captions, [True, True, False], [0] * 3
        )
        assert complete > max(dangling, unfinished)
    # Without EOS, CIDEr rewards the n-grams that a dangling caption begins.
    truncated = ["a dog runs", "a dog runs on a"]
    without_eos = cutline.References(REFERENCES).score(truncated, [0, 0], ["cider"])["cider"]
    with_eos = create_reward()(truncated, [True, True], [0, 0])
    assert with_eos[1] / with_eos[0] < without_eos[1] / without_eos[0]


def test_reward_is_a_weighted_sum_and_facts_require_eos():
    arguments = (
        ["a dog", "a dog", "a dog and a cat", "a cat"],
        [True, False, True, True],
        [0, 0, 1, 1],
    )
    facts = create_reward("reward=facts")(*arguments)
    assert facts.tolist() == [1, 0, 0, 1]
    mixed = create_reward("reward={cider=2, facts=3}")(*arguments)
    assert mixed == pytest.approx(2 * create_reward()(*arguments) + 3 * facts)


def test_loss_is_the_advantage_weighted_negative_log_likelihood(
    undertrained_model, deck, monkeypatch
):
    def compare_losses(module, objective, *_):
        groups, batch, inputs = [], np.arange(17), objective.train_split.inputs
        monkeypatch.setattr(
            self_critical,
            "sample_tokens",
            lambda *arguments: groups.extend(sample_tokens(*arguments)) or groups,
        )
        module.eval()
        actual, expected = objective.compute_loss(batch, batch)[0], 0
        for image_index, hypotheses in enumerate(groups):
            rewards = objective.reward(
                module.decode_texts(hypotheses, inputs.select([image_index] * 5)),
                [hypothesis.is_finished for hypothesis in hypotheses],
                [image_index] * 5,
            )
            encoded = module.encode_images(inputs.select([image_index]))
            for hypothesis, reward in zip(hypotheses, rewards, strict=True):
                token_ids = torch.tensor([0, *hypothesis.token_ids, *[0] * hypothesis.is_finished])
                positions = torch.arange(len(token_ids) - 1)[None]
                visible_until = torch.full_like(positions, len(token_ids))
                logits = module.captioner(encoded, token_ids[None, :-1], positions, visible_until)
                nll = torch.nn.functional.cross_entropy(
                    logits[0] / objective.recipe.self_critical.temperature,
                    token_ids[1:],
                    reduction="sum",
                )
                expected += (reward - (rewards.sum() - reward) / 4) * nll.item() / (17 * 5)
        raise InterruptedError(actual.item(), expected)

    monkeypatch.setattr("cutline.utils.torch_devices.has_fast_bfloat16", lambda device: False)
    monkeypatch.setattr(self_critical, "fit_module", compare_losses)
    with pytest.raises(InterruptedError) as interruption:
        cutline.train(
            deck,
            undertrained_model.with_name("unused"),
            recipe="scst",
            from_model=undertrained_model,
            device="cpu",
        )
    actual, expected = interruption.value.args
    assert abs(expected) > 1e-3
    assert actual == pytest.approx(expected, rel=1e-3)


def test_mean_and_greedy_baselines():
    rewards = np.array([[1.0, 2.0, 6.0]])
    assert compute_advantages(rewards, sample_count=3).tolist() == [[-3, -1.5, 4.5]]
    assert compute_advantages(rewards, sample_count=2).tolist() == [[-5, -4]]


@pytest.fixture(scope="module")
def undertrained_model(tmp_path_factory, deck, recipe):
    output = tmp_path_factory.mktemp("weak") / "model"
    return cutline.train(deck, output, recipe=recipe, settings={"epochs": 7}, device="cpu").model


def test_validation_scores_improve_for_greedy_and_beam_decoding(undertrained_model, deck, tmp_path):
    before, output = read_directory_contents(undertrained_model), tmp_path / "model"
    settings = ["self_critical.rate=7e-4", "batch_pictures=16", "temperature=0.3"]
    run = cutline.train(
        deck, output, recipe="scst", from_model=undertrained_model, settings=settings, device="cpu"
    )
    result = run.self_critical
    assert result.best_epoch > 0
    for decoding in ("greedy", "beam"):
        assert result.after[decoding]["cider"] > result.before[decoding]["cider"]
    cider = cutline.evaluate(output, deck, split="validation", device="cpu").scores["cider"]
    assert cider == pytest.approx(result.after["beam"]["cider"], abs=1e-6)
    assert "Greedy, before" in output.with_name(f"{output.name}-report.html").read_text("utf-8")
    assert read_directory_contents(undertrained_model) == before


def test_initial_weights_are_kept_if_the_reward_drops(model, deck, tmp_path):
    settings = ["self_critical.rate=0.5", "self_critical.epochs=1", "baseline=greedy"]
    options = [f"--set={setting}" for setting in settings]
    process = run_cli(
        "train", deck, "-o", tmp_path / "m", "--recipe", "scst", "--from", model, *options
    )
    assert "kept the starting model" in process.stdout
    weights = "captioner.safetensors"
    assert (tmp_path / "m" / weights).read_bytes() == (model / weights).read_bytes()
    with pytest.raises(cutline.CutlineError, match="Pass from_model"):
        cutline.train(deck, tmp_path / "other", recipe="scst")


def test_every_parameter_gets_a_gradient_in_mixed_precision(
    undertrained_model, deck, tmp_path, monkeypatch
):
    def count_missing_gradients(optimizer, learning_rate):
        parameters = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        raise InterruptedError(sum(parameter.grad is None for parameter in parameters))

    monkeypatch.setattr("cutline.utils.torch_devices.has_fast_bfloat16", lambda device: True)
    monkeypatch.setattr(loop, "_step_optimizer", count_missing_gradients)
    with pytest.raises(InterruptedError) as interruption:
        cutline.train(
            deck,
            tmp_path / "m",
            recipe="scst",
            from_model=undertrained_model,
            settings=["baseline=greedy"],
        )
    assert interruption.value.args == (2,)  # the bag-of-words head, which this phase does not use


def test_cptr_resumes_in_its_second_phase(deck, tiny_checkpoints, tmp_path, monkeypatch):
    settings = {"encoder": tiny_checkpoints["encoder"], "vocabulary": tiny_checkpoints["decoder"]}
    settings |= {"width": 32, "heads": 2, "layers": 1, "epochs": 2, "self_critical.epochs": 2}
    dataset = cutline.read_dataset(deck)
    # With 12 samples per image, an image takes several packed rows.
    data = dataset.with_items(
        replace(sample, captions=sample.captions * 2) for sample in dataset.items[:40]
    )
    options = {"recipe": "cptr", "settings": settings | {"samples": 12}, "device": "cpu"}
    uninterrupted, save = (
        cutline.train(data, tmp_path / "uninterrupted", **options),
        CheckpointManager.save,
    )

    def save_and_interrupt(self, phase, *arguments):
        save(self, phase, *arguments)
        if phase == "self-critical":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(loop, "_get_checkpoint_interval", lambda module: -1)
        patch.setattr(CheckpointManager, "save", save_and_interrupt)
        with pytest.raises(KeyboardInterrupt):
            cutline.train(data, tmp_path / "resumed", **options)
    resumed = cutline.train(data, tmp_path / "resumed", resume=True, **options)
    assert (resumed.history, resumed.self_critical) == (
        uninterrupted.history,
        uninterrupted.self_critical,
    )
    assert uninterrupted.self_critical.reward == {"meteor": 1}
