"""Train the non-default recipes and each projector on Flickr8k, and score them on its test split.

It needs a GPU to finish within hours. A model that is already in the work directory
is not trained again.
"""

import argparse
import itertools
import json
import statistics
from dataclasses import replace
from functools import partial
from pathlib import Path

from harness import add_parts_argument, measure_cutline, print_metrics, run_parts

import cutline

EXPERIMENTS = {
    "compact": (
        {"epochs": 12},
        {"epochs": 6, "rate": 1e-4, "halvings": 2},
    ),
    "vit-gpt2": (
        {"epochs": 4, "rate": 2e-4, "rate_share": 0.1, "weight_decay": 0.1, "consensus": 1},
        {"epochs": 3, "rate": 2e-5, "halvings": 1, "reward": "{cider=1, bleu=2}"},
    ),
    "cptr": (
        {"epochs": 7, "rate": 2e-3, "rate_share": 0.01, "self_critical.epochs": 0},
        {"epochs": 2, "rate": 1.5e-4, "halvings": 1, "reward": "meteor"},
    ),
}
"""Each recipe's overrides for cross-entropy training, and then for self-critical training."""
BATCH_CAPTIONS, SELF_CRITICAL_BATCH_IMAGES = 80, 64
PROJECTOR_SETTINGS = {
    "encoder": "google/vit-base-patch16-224",
    "grid": 0,
    "merges": [],
    "feature_noise": 0,
    "region_dropout": 0,
    "rerank": "never",
}
PROJECTORS = [
    ("grid", 0),
    *((name, count) for name in ("grid", "informative") for count in (49, 16, 4)),
    ("queries", 16),
]
SEEDS = (0, 1)


def train_if_missing(data, model, settings, *flags):
    """Return the model's training record."""
    if not model.exists():
        overrides = [f"--set={key}={value}" for key, value in settings.items()]
        measure_cutline("train", data, "-o", model, *flags, *overrides)
    return json.loads((model / "training.json").read_bytes())


def benchmark_recipe(name, arguments):
    """Score the model before and after self-critical training, also against one reference."""
    data, (settings, self_critical) = arguments.data, EXPERIMENTS[name]
    before, after = arguments.work / name, arguments.work / f"{name}-scst"
    train_if_missing(data, before, settings | {"batch_captions": BATCH_CAPTIONS}, "--recipe", name)
    self_critical |= {"batch_pictures": SELF_CRITICAL_BATCH_IMAGES}
    settings = {f"self_critical.{key}": value for key, value in self_critical.items()}
    train_if_missing(data, after, settings, "--recipe", "scst", "--from", before)

    dataset = cutline.read_dataset(data)
    single = dataset.with_items(replace(row, captions=row.captions[:1]) for row in dataset.items)
    for model, beams in itertools.product((before, after), (1, 3)):
        result, single_result = (
            cutline.evaluate(model, references, beams=beams, samples=0)
            for references in (dataset, single)
        )
        print_metrics(
            f"{model.name}, {beams} beams",
            **result.scores,
            single_reference_meteor=single_result.scores["meteor"],
            words=result.health.mean_words,
        )


def benchmark_projectors(arguments):
    """Each score is the mean over `SEEDS`."""
    for name, token_count in PROJECTORS:
        scores = []
        for seed in SEEDS:
            model = arguments.work / f"{name}-{token_count}-{seed}"
            settings = PROJECTOR_SETTINGS | {"bridge": name, "tokens": token_count, "seed": seed}
            train_if_missing(arguments.data, model, settings)
            scores.append(cutline.evaluate(model, arguments.data, samples=0).scores["cider"])
        print_metrics(f"{name} {token_count}", cider=statistics.mean(scores), by_seed=scores)


PARTS = {
    **{name: partial(benchmark_recipe, name) for name in EXPERIMENTS},
    "projectors": benchmark_projectors,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Flickr8k directory")
    parser.add_argument("work", type=Path, help="a directory for the models")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
