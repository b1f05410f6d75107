"""Visual complexity: segmentation speed, agreement with human ratings, and caption models."""

import argparse
import time
from pathlib import Path

import numpy as np
from harness import (
    add_parts_argument,
    measure_cutline,
    measure_script,
    measure_seconds,
    print_metrics,
    run_parts,
)
from PIL import Image
from scipy.stats import pearsonr, spearmanr

import cutline
from cutline.complexity.config import SegmentationConfig
from cutline.complexity.regions import find_regions
from cutline.utils.serialization import serialize

SAVOIAS_CATEGORIES = ("scenes", "objects")
TIMED_IMAGE_COUNT, PERTURBED_IMAGES_PER_CATEGORY = 40, 30


def benchmark_segmentation(arguments):
    scenes = cutline.read_dataset(arguments.data / "savoias-scenes")
    images = [np.asarray(cutline.load_picture(sample.path)) for sample in scenes.items]
    find_regions(images[0], SegmentationConfig())  # warm-up
    region_counts, durations = [], []
    for pixels in images:
        start_time = time.perf_counter()
        region_counts.append(len(find_regions(pixels, SegmentationConfig()).areas))
        durations.append(time.perf_counter() - start_time)
    peer_counts = np.array(scenes.get_column("pymeanshift_regions"), int)
    seconds = np.mean(durations[:TIMED_IMAGE_COUNT])
    print_metrics(
        "segmenter",
        seconds=seconds,
        spearman=spearmanr(region_counts, peer_counts)[0],
        median_count_ratio=np.median(region_counts / peer_counts),
    )
    if python := arguments.pymeanshift_python:
        paths = [sample.path for sample in scenes.items[:TIMED_IMAGE_COUNT]]
        peer_seconds = measure_script("peer_segmenter.py", *paths, python=python).json
        print_metrics("pymeanshift", seconds=peer_seconds, speedup=peer_seconds / seconds)


def benchmark_ratings(arguments):
    for category in SAVOIAS_CATEGORIES:
        data, model = arguments.data / f"savoias-{category}", arguments.work / category
        result = cutline.complexity.learn(data, model, ratings="rated_complexity", overwrite=True)
        print_metrics(
            category, pearson=[result.pearson, *result.interval], single_feature=result.alone
        )


def benchmark_robustness(arguments):
    """The grayscale copies use different luma weights from the measure's, and are saved as JPEG."""
    datasets = [
        cutline.read_dataset(arguments.data / f"savoias-{name}") for name in SAVOIAS_CATEGORIES
    ]
    paths = [
        sample.path
        for dataset in datasets
        for sample in dataset.items[:PERTURBED_IMAGES_PER_CATEGORY]
    ]
    copy_paths = {"grayscale": [], "upscaled": []}
    for index, image in enumerate(map(cutline.load_picture, paths)):
        grayscale = image.convert("L", (0.2126, 0.7152, 0.0722, 0))
        upscaled = image.resize((2 * image.width, 2 * image.height), Image.Resampling.LANCZOS)
        for name, copy in (("grayscale", grayscale), ("upscaled", upscaled)):
            copy.save(path := arguments.work / f"{name}-{index}.jpg", quality=90)
            copy_paths[name].append(path)
    original, grayscale, upscaled = map(cutline.complexity.measure, (paths, *copy_paths.values()))
    gray_safe_counts = (
        [row.grey_safe_regions for row in result.pictures] for result in (original, grayscale)
    )
    original_counts, upscaled_counts = (
        np.array([row.distinct_regions for row in result.pictures])
        for result in (original, upscaled)
    )
    print_metrics(
        "robustness",
        gray_safe_spearman=spearmanr(*gray_safe_counts)[0],
        published_count_bias=serialize(original.grey_test),
        upscaled_relative_change=np.median(np.abs(upscaled_counts / original_counts - 1)),
    )


def train_caption_model(arguments, name, *flags):
    data, model = arguments.data / "coco-complexity", arguments.work / name
    run = measure_cutline("complexity", "learn", data, "-o", model, "--overwrite", "--json", *flags)
    metrics = {key: run.json[key] for key in ("test", "baseline", "captions_a_second")}
    print_metrics(name, seconds=run.seconds, megabytes=run.peak_megabytes, **metrics)
    return run.json


def benchmark_classification(arguments):
    train_caption_model(arguments, "classification", "--low", 15, "--high", 85)


def benchmark_regression(arguments):
    test_names = set(train_caption_model(arguments, "regression", "--regress")["test_pictures"])
    dataset = cutline.read_dataset(arguments.data / "coco-complexity", find_pictures=False)
    samples = [
        sample
        for sample in dataset.items
        if sample.name in test_names and sample.columns["sample"] == "random"
    ]
    result = cutline.complexity.predict(dataset.with_items(samples), arguments.work / "regression")
    image_indices = np.repeat(np.arange(len(samples)), [len(sample.captions) for sample in samples])
    caption_predictions = [row[result.answer] for row in result.predictions]
    predictions = np.bincount(image_indices, caption_predictions) / np.bincount(image_indices)
    targets = np.array([float(sample.columns["distinct_regions"]) for sample in samples])
    for name, transform in (("counts", np.asarray), ("tanh", lambda counts: np.tanh(counts / 80))):
        correlation = pearsonr(transform(predictions), transform(targets))
        pearson = [correlation[0], *correlation.confidence_interval()]
        print_metrics(f"regression, random rows, {name}", pearson=pearson, images=len(samples))


def benchmark_published_setup(_arguments):
    """Fine-tune all of BERT, in batches of 10 padded to 128 tokens, in Cutline's precision."""
    import torch
    from transformers import AutoModelForSequenceClassification

    from cutline.utils.torch_devices import create_autocast

    model = AutoModelForSequenceClassification.from_pretrained("google-bert/bert-base-uncased")
    optimizer = torch.optim.AdamW(model.train().parameters(), fused=True)

    def run_step():
        token_ids = torch.randint(1000, 20_000, (10, 128))
        with create_autocast(token_ids.device):
            logits = model(token_ids, (torch.arange(128) < 13).expand(10, -1)).logits
        logits.sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    durations = [measure_seconds(run_step) for _ in range(4)]
    print_metrics("published setup", captions_per_second=10 / min(durations[1:]))


PARTS = {
    "segmentation": benchmark_segmentation,
    "ratings": benchmark_ratings,
    "robustness": benchmark_robustness,
    "classification": benchmark_classification,
    "regression": benchmark_regression,
    "published": benchmark_published_setup,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "data", type=Path, help="contains savoias-scenes, savoias-objects and coco-complexity"
    )
    parser.add_argument("work", type=Path, help="a new directory for models")
    parser.add_argument("--pymeanshift-python", help="the Python of an environment that has it")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
