"""Pokémon card classification on scans, corrupted scans and photos, compared with scikit-learn."""

import argparse
import dataclasses
import shutil
import typing
import warnings
from pathlib import Path

import numpy as np
from harness import add_parts_argument, measure_cutline, measure_seconds, print_metrics, run_parts

import cutline
from cutline.evaluation.statistics import Proportion

LABEL_COLUMNS = ("supertype", "type")
FOLD_COUNT, TRIAL_COUNT, PEER_TRIAL_COUNT = 3, 1533, 8


def flatten_proportion(proportion):
    return [proportion.value, *proportion.interval, proportion.count]


def flatten_proportions(proportions):
    return {name: flatten_proportion(proportion) for name, proportion in proportions.items()}


def print_robustness(name, data, model):
    metrics = cutline.classify.stress(data, model).grades
    conditions = ("clean", "damaged")
    print_metrics(
        name,
        accuracy={key: flatten_proportion(entry.accuracy) for key, entry in metrics.items()},
        recall={key: flatten_proportions(metrics[key].recall) for key in conditions},
        calibration_error={key: metrics[key].calibration_error for key in conditions},
    )


def benchmark_head_training(arguments):
    """The first head trains from an empty cache, and the second reuses its cached features."""
    shutil.rmtree(cache := arguments.work / "cache", ignore_errors=True)
    for column in LABEL_COLUMNS:
        flags = "--label", column, "-o", arguments.work / column, "--overwrite"
        run = measure_cutline("classify", "train", arguments.cards, *flags, cache=cache)
        print_metrics(f"train {column}", seconds=run.seconds, megabytes=run.peak_megabytes)


def benchmark_accuracy(arguments):
    for column in LABEL_COLUMNS:
        model = arguments.work / column
        clean = cutline.classify.stress(arguments.photos, model, damage=["blurred"]).grades["clean"]
        print_metrics(
            f"{column}, photos",
            accuracy=flatten_proportion(clean.accuracy),
            recall=flatten_proportions(clean.recall),
        )
        print_robustness(f"{column}, test scans", arguments.cards, model)


def benchmark_rare_class(arguments):
    """Test each Energy card once, with a model that was trained on none of its reprints."""
    dataset, outcomes, card_count = cutline.read_dataset(arguments.cards), [], 0
    rare = [sample for sample in dataset.items if sample.columns["supertype"] == "Energy"]
    groups = sorted({sample.columns["reprint_group"] for sample in rare})
    others = [sample for sample in dataset.items if sample not in rare and sample.split != "test"]
    for fold in range(FOLD_COUNT):
        splits = dict.fromkeys(groups, "train") | dict.fromkeys(groups[fold::FOLD_COUNT], "test")
        samples = [
            dataclasses.replace(sample, split=splits[sample.columns["reprint_group"]])
            for sample in rare
        ]
        fold_dataset, model = dataset.with_items(others + samples), arguments.work / "fold"
        cutline.classify.train(fold_dataset, model, label="supertype", overwrite=True)
        result = cutline.classify.stress(fold_dataset, model)
        accuracy, card_count = result.grades["damaged"].accuracy, card_count + result.pictures
        outcomes += list(np.arange(accuracy.count) < round(accuracy.value * accuracy.count))
    recall = Proportion.from_outcomes(np.array(outcomes), card_count)
    print_metrics("Energy recall, corrupted, cross-validated", recall=flatten_proportion(recall))


def benchmark_pixel_search(arguments):
    model = arguments.work / "pixels"
    flags = "--label", "supertype", "--kind", "pixels", "--trials", TRIAL_COUNT, "--overwrite"
    run = measure_cutline("classify", "train", arguments.cards, "-o", model, *flags, "--json")
    print_metrics("pixel search", seconds=run.seconds, megabytes=run.peak_megabytes)
    print_robustness("pixel ensemble, test scans", arguments.cards, model)
    compare_with_scikit_learn(arguments.cards, run.json["members"][0], run.seconds / TRIAL_COUNT)


def compare_with_scikit_learn(data, best_settings, seconds_per_trial):
    """Fit MLPClassifier on the same inputs: random settings for speed, the best for accuracy."""
    from sklearn.neural_network import MLPClassifier

    from cutline.classification.config import PixelSettings
    from cutline.classification.labels import select_labeled_samples
    from cutline.classification.member_training import PixelTrainer
    from cutline.classification.networks import flatten_pixels, resize_for_mlp
    from cutline.classification.training_data import load_training_data

    dataset, rng = cutline.read_dataset(data), np.random.default_rng(0)
    samples = select_labeled_samples(dataset, "supertype")
    training_data = load_training_data(dataset, samples, "supertype", None, False, 0)
    trainer = PixelTrainer(training_data, augment=True, seed=0)
    choices = {
        key: typing.get_args(PixelSettings.model_fields[key].annotation)
        for key in ("fit", "colour", "part")
    }
    random_settings = [
        {key: rng.choice(values) for key, values in choices.items()}
        | {"layers": rng.integers(1, 4)}
        | {f"units{layer}": rng.integers(5, 101) for layer in (1, 2, 3)}
        for _ in range(PEER_TRIAL_COUNT)
    ]
    durations, accuracies = [], []
    for settings in (*random_settings, best_settings):
        train_inputs, validation_inputs = (
            flatten_pixels(
                resize_for_mlp(split.inputs, settings["fit"]), settings["colour"], settings["part"]
            )
            for split in (trainer.train, trainer.validation)
        )
        mean = train_inputs.mean(0)
        widths = [settings[f"units{layer + 1}"] for layer in range(settings["layers"])]
        network = MLPClassifier(widths, early_stopping=True, n_iter_no_change=3, random_state=0)
        with warnings.catch_warnings(action="ignore"):
            durations.append(
                measure_seconds(network.fit, train_inputs - mean, trainer.train.labels)
            )
        accuracies.append(network.score(validation_inputs - mean, trainer.validation.labels))
    predictions = trainer.fit_member(best_settings)[1].argmax(1)
    peer_seconds = np.mean(durations[:-1])
    print_metrics(
        "MLPClassifier",
        seconds_per_trial=peer_seconds,
        speedup=peer_seconds / seconds_per_trial,
        best_accuracy=max(accuracies),
        cutline_accuracy=(predictions == trainer.validation.labels).mean(),
    )


PARTS = {
    "heads": benchmark_head_training,
    "accuracy": benchmark_accuracy,
    "rare-class": benchmark_rare_class,
    "pixels": benchmark_pixel_search,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cards", type=Path, help="the scans, with metadata.csv")
    parser.add_argument("photos", type=Path, help="the photos, with metadata.csv")
    parser.add_argument("work", type=Path, help="a new directory for models and the cache")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
