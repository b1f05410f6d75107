"""Training with no flags on a small dataset, and the adapter's speed beside transformers + PEFT."""

import argparse
import json
import shutil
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


def read_samples(arguments, *splits):
    dataset = cutline.read_dataset(arguments.data, cutline.Reading(images=arguments.images))
    return [sample for sample in dataset.items if sample.split in splits]


def run_peer(arguments, task, samples, adapter_name):
    pairs = [(str(sample.path), sample.captions[0]) for sample in samples]
    (pairs_path := arguments.work / "pairs.json").write_text(json.dumps(pairs))
    return measure_script("peer_adapter.py", task, pairs_path, arguments.work / adapter_name)


def benchmark_training(arguments):
    """Both sides learn from the same captions, from an empty cache. Downloads are not timed."""
    shutil.rmtree(cache := arguments.work / "cache", ignore_errors=True)
    flags = ["--json", "--overwrite", *(["--images", arguments.images] if arguments.images else [])]
    model = arguments.work / "model"
    run = measure_cutline("train", arguments.data, "-o", model, *flags, cache=cache)
    verdict = run.json["verdict"]
    print_metrics("train", seconds=run.seconds, megabytes=run.peak_megabytes, verdict=verdict)
    peer = run_peer(arguments, "train", read_samples(arguments, "train", "validation"), "peer")
    speedup = peer.seconds / run.seconds
    print_metrics("peer", seconds=peer.seconds, megabytes=peer.peak_megabytes, speedup=speedup)


def benchmark_captioning(arguments):
    """Both sides run the adapter that Cutline trained, with 3 beams."""
    samples, work = read_samples(arguments, "test")[: arguments.timed_images], arguments.work
    cutline.export(work / "model", work / "export", format="transformers", overwrite=True)
    peer_seconds = run_peer(arguments, "caption", samples, "export").json["seconds_per_image"]
    model, paths = cutline.load(work / "model"), [sample.path for sample in samples]
    model.caption(paths[:2])
    seconds = measure_seconds(model.caption, paths) / len(paths)
    print_metrics("caption", seconds=seconds, peer=peer_seconds, speedup=peer_seconds / seconds)


def benchmark_quality(arguments):
    reading = cutline.Reading(images=arguments.images)
    scores = cutline.evaluate(arguments.work / "model", arguments.data, reading=reading)
    print_metrics("test", **scores.scores, repeating=scores.health.repeating)


def benchmark_peer_quality(arguments):
    samples = read_samples(arguments, "test")
    captions = run_peer(arguments, "caption", samples, "peer").json["captions"]
    references = cutline.References([sample.captions for sample in samples])
    print_metrics("peer test", cider=float(references.score(captions)["cider"].mean()))


PARTS = {
    "train": benchmark_training,
    "caption": benchmark_captioning,
    "quality": benchmark_quality,
    "peer-quality": benchmark_peer_quality,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with train, validation and test splits")
    parser.add_argument("work", type=Path, help="a directory for models and the cache")
    parser.add_argument("--images", type=Path, help="the dataset's image directory")
    parser.add_argument("--timed-images", type=int, default=16)
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
