"""Training and captioning on Flickr8k, compared with transformers and optimum."""

import argparse
import json
import shutil
import statistics
from pathlib import Path

from harness import (
    add_parts_argument,
    measure_cutline,
    measure_script,
    measure_seconds,
    print_metrics,
    run_parts,
)

import cutline

PHOTO_SIZE = (1600, 1200)
PHOTO_COUNT = 256


def evaluate_test_split(model, data, precision="int8"):
    return cutline.evaluate(model, data, device="cpu", precision=precision).scores


def train_on_subset(arguments, image_count, name, *flags):
    """Train on `image_count` images with one caption each, and validate on a tenth as many."""
    dataset, work = cutline.read_dataset(arguments.data), arguments.work
    rows = [
        {"file_name": str(sample.path), "caption": sample.captions[0], "split": split}
        for split, size in (("train", image_count), ("validation", image_count // 10))
        for sample in dataset.select_split(split).items[:size]
    ]
    (table := work / f"{name}.json").write_text(json.dumps(rows))
    model = work / name
    measure_cutline("train", table, "-o", model, "--allow-outside", *flags, cache=work / "cache")
    return model


def write_large_photos(arguments, count):
    """Upscale `count` test images. Returns a JSON list of them for the peers, and their paths."""
    (directory := arguments.work / "photos").mkdir(parents=True, exist_ok=True)
    pairs = []
    for sample in cutline.read_dataset(arguments.data).select_split("test").items[:count]:
        path = directory / sample.name
        cutline.load_picture(sample.path).resize(PHOTO_SIZE).save(path, quality=90)
        pairs.append((str(path), sample.captions[0]))
    (pairs_path := arguments.work / "pairs.json").write_text(json.dumps(pairs))
    return pairs_path, [path for path, _ in pairs]


def time_captioning(model, photos):
    """Return a loaded model's seconds per image, for single images and for one large batch."""
    latencies = [measure_seconds(model.caption, photo) for photo in photos[:41]]
    model.caption(photos[:2])  # reopens the ONNX sessions with one thread each
    return {
        "single": statistics.median(latencies[1:]),
        "batch": measure_seconds(model.caption, photos) / len(photos),
    }


def time_peer_captioning(pairs_path, export_directory, optimum_python):
    """Return the fastest peer's seconds per image, with the keys of `time_captioning`."""
    paths = pairs_path, export_directory
    peers = measure_script("peer_captioner.py", "transformers", *paths).json
    if optimum_python:
        peers |= measure_script("peer_captioner.py", "optimum", *paths, python=optimum_python).json
    print_metrics("peers, seconds per image by batch size", **peers)
    return {
        "single": min(by_batch_size["1"] for by_batch_size in peers.values()),
        "batch": min(min(by_batch_size.values()) for by_batch_size in peers.values()),
    }


def benchmark_training(arguments):
    """Train from an empty cache. Model downloads are not timed, for Cutline or for the peer."""
    data, work, recipe = arguments.data, arguments.work, arguments.recipe
    shutil.rmtree(cache := work / "cache", ignore_errors=True)
    run = measure_cutline("train", data, "-o", work / recipe, "--recipe", recipe, cache=cache)
    scores = evaluate_test_split(work / recipe, data)
    print_metrics(f"train {recipe}", seconds=run.seconds, megabytes=run.peak_megabytes, test=scores)

    samples = cutline.read_dataset(data).select_split("train").items
    pairs = [(str(sample.path), sample.captions[0]) for sample in samples[:64]]
    (pairs_path := work / "steps.json").write_text(json.dumps(pairs))
    peer = measure_script("peer_fine_tuning.py", pairs_path, "--modes", "all weights")
    epoch_seconds = sum(len(sample.captions) for sample in samples) / peer.json["all weights"]
    print_metrics("peer epoch", seconds=epoch_seconds, speedup=epoch_seconds / run.seconds)


def benchmark_captioning(arguments):
    pairs_path, photos = write_large_photos(arguments, PHOTO_COUNT)
    model = arguments.work / arguments.recipe
    peer_seconds = time_peer_captioning(pairs_path, arguments.work, arguments.optimum_python)
    seconds = time_captioning(cutline.load(model), photos)
    speedups = {mode: peer_seconds[mode] / seconds[mode] for mode in seconds}
    print_metrics("caption", seconds=seconds, speedup=speedups)
    directory_run = measure_cutline("caption", arguments.work / "photos", "-m", model)
    print_metrics(
        "whole process, seconds",
        help=measure_cutline("--help", repeats=7).seconds,
        single_image=measure_cutline("caption", photos[0], "-m", model, repeats=7).seconds,
        per_image_in_directory=directory_run.seconds / len(photos),
    )


def benchmark_subsets(arguments):
    for image_count in (500, 5000):
        model = train_on_subset(
            arguments, image_count, f"from-{image_count}", "--recipe", "compact"
        )
        print_metrics(f"{image_count} images", test=evaluate_test_split(model, arguments.data))


def benchmark_fast_recipe(arguments):
    _, photos = write_large_photos(arguments, PHOTO_COUNT)
    model = train_on_subset(arguments, 500, "fast-500", "--recipe", "fast")
    print_metrics(
        "fast, 500 images",
        seconds=time_captioning(cutline.load(model), photos),
        test=evaluate_test_split(model, arguments.data),
    )


def benchmark_precision(arguments):
    float_model = train_on_subset(arguments, 500, "float-500", "--set", "precision=float")
    models = {"int8, all images": arguments.work / arguments.recipe, "float, 500": float_model}
    for name, model in models.items():
        cider = {
            precision: evaluate_test_split(model, arguments.data, precision)["cider"]
            for precision in ("int8", "float")
        }
        print_metrics(f"CIDEr by inference precision, trained on {name}", **cider)


PARTS = {
    "train": benchmark_training,
    "caption": benchmark_captioning,
    "subsets": benchmark_subsets,
    "fast": benchmark_fast_recipe,
    "precision": benchmark_precision,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the Flickr8k directory")
    parser.add_argument("work", type=Path, help="a new directory for models and the cache")
    parser.add_argument("--recipe", default="compact")
    parser.add_argument("--optimum-python", help="the Python of an environment that has optimum")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
