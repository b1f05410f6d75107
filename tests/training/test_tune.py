import numpy as np
import pytest
from support import run_cli

import cutline
from cutline import CutlineError
from cutline.data.images import hash_image_file
from cutline.evaluation.clustering import compute_mean_silhouette
from cutline.training.recipe_loader import RecipeLayers
from cutline.training.tuning.search_space import RecipeSearchSpace
from cutline.training.tuning.study import Study
from cutline.utils.resume import Fingerprint


def create_study(directory, *ranges):
    return Study(
        directory / "study.jsonl",
        RecipeSearchSpace(ranges, RecipeLayers.load()),
        Fingerprint({"the data": "a"}),
        0,
    )


def test_best_recipe_reproduces_the_best_trial(deck, recipe, tmp_path):
    options = {"recipe": recipe, "settings": {"epochs": 6}, "device": "cpu"}
    search = {"rate": "1e-6,3e-3", "heads": "2,7"}
    result = cutline.tune(deck, tmp_path / "tuned", search=search, **options)
    assert sorted(trial.state for trial in result.trials) == ["failed"] * 2 + ["finished"] * 2
    assert result.best.settings == {"training.rate": 3e-3, "decoder.heads": 2}
    assert result.untuned == result.best.value
    assert "does not divide" in (tmp_path / "tuned" / "report.html").read_text("utf-8")
    run = cutline.train(
        deck, tmp_path / "model", recipe=tmp_path / "tuned" / "recipe.toml", device="cpu"
    )
    scores = cutline.evaluate(run.model, deck, split="validation", device="cpu").scores
    assert scores["cider"] == pytest.approx(result.best.value, abs=1e-6)


def test_finished_search_can_be_extended(deck, recipe, tmp_path):
    output = tmp_path / "tuned"
    options = {"recipe": recipe, "settings": {"epochs": 2}, "objective": "silhouette", "by": "type"}
    options["search"] = ["unfreeze=1,all", "rate=1e-4..1e-2"]
    first = cutline.tune(deck, output, trials=1, **options)
    with pytest.raises(CutlineError, match="by changed from 'type' to None"):
        cutline.tune(deck, output, resume=True, **options | {"by": None})
    extended = cutline.tune(deck, output, trials=2, resume=True, **options)
    assert extended.trials[:1] == first.trials
    assert len({trial.value for trial in extended.trials}) == 2
    assert list(tmp_path.iterdir()) == [output]


def test_timeout_stops_after_the_first_finished_trial(deck, recipe, tmp_path):
    options = ["--recipe", recipe, "--set", "epochs=2", "--objective", "fact:type", "--limit", 40]
    process = run_cli("tune", deck, "-o", tmp_path / "tuned", "--minutes", 1e-6, *options)
    assert "Best fact:type in 1 trial" in process.stdout, process.stderr


def test_poor_trials_are_pruned_and_a_resumed_study_samples_the_same_settings(tmp_path):
    def run_trial(trial, interrupt_value=None):
        value = -abs(np.log(trial.settings["training.rate"] / 1e-3))
        if value == interrupt_value:
            raise KeyboardInterrupt
        for stage in (1, 2, 3):
            trial.report_value(value, stage)
        return value

    (uninterrupted := create_study(tmp_path, "rate=1e-5..1e-1")).optimize(run_trial, {}, 15, 60)
    assert {trial.state for trial in uninterrupted.results} == {"finished", "pruned"}
    assert max(trial.value for trial in uninterrupted.results) > -0.7
    (resumed_directory := tmp_path / "other").mkdir()
    interrupt_value = uninterrupted.results[8].value
    with pytest.raises(KeyboardInterrupt):
        create_study(resumed_directory, "rate=1e-5..1e-1").optimize(
            lambda trial: run_trial(trial, interrupt_value), {}, 15, 60
        )
    with (resumed_directory / "study.jsonl").open("a") as journal:
        journal.write('{"op_code": 5, "wor')
    (resumed := create_study(resumed_directory, "rate=1e-5..1e-1")).optimize(run_trial, {}, 15, 60)
    assert [trial.settings for trial in resumed.results] == [
        trial.settings for trial in uninterrupted.results
    ]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("rate", "search takes KEY=VALUE"),
        ("rat=1,2", "Did you mean"),
        ("rate=1e-2..1e-4", "lower first"),
        ("layers=1..2.5", "two integers"),
        ("dropout=0..2", r"regularisation\.dropout"),
        ("bridge=grid,pooling", r"bridge\.kind"),
        ("rate=", "no choices"),
    ],
)
def test_invalid_range_error_names_the_key(search, message):
    with pytest.raises(CutlineError, match=message):
        RecipeSearchSpace([search], RecipeLayers.load())


def test_choices_may_be_lists_and_names():
    space = RecipeSearchSpace(["merges=[0, 4], []", "bridge=grid, queries"], RecipeLayers.load())
    combinations = [
        tuple(space.decode_settings(parameters).values())
        for parameters in space.iterate_combinations()
    ]
    assert combinations == [([0, 4], "grid"), ([0, 4], "queries"), ([], "grid"), ([], "queries")]


def test_silhouette_is_high_only_for_separated_clusters():
    points = np.eye(3).repeat(20, axis=0) + 0.01 * np.random.default_rng(0).normal(size=(60, 3))
    assert compute_mean_silhouette(points, 3) > 0.99
    assert compute_mean_silhouette(points, list(range(3)) * 20) < 0


def test_silhouette_of_the_encoder_embedding_equals_that_of_embed(deck, recipe, run, tmp_path):
    options = {"recipe": recipe, "settings": {"epochs": 1}, "by": "type", "trials": 1}
    options |= {"objective": "silhouette", "search": ["rate=1e-3,2e-3"], "device": "cpu"}
    result = cutline.tune(deck, tmp_path / "tuned", embedding="MEAN", **options)
    hashes = cutline.load(run.model).directory.get_split_hashes("validation")
    samples = [
        row for row in cutline.read_dataset(deck).items if hash_image_file(row.path) in hashes
    ]
    vectors = cutline.embed(
        [row.path for row in samples], run.model, embedding="mean", device="cpu"
    )
    expected = compute_mean_silhouette(vectors.vectors, [row.columns["type"] for row in samples])
    assert result.best.value == pytest.approx(expected, abs=1e-4)
    with pytest.raises(CutlineError, match="requires objective"):
        cutline.tune(deck, tmp_path / "other", recipe=recipe, embedding="mean")
