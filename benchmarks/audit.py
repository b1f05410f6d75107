"""Precision and recall of `cutline audit` on planted defects, beside cleanvision and imagededup."""

import argparse
import csv
import sys
from pathlib import Path

from harness import (
    measure_command,
    measure_cutline,
    measure_script,
    print_machine_info,
    print_metrics,
)
from planted_defects import plant_blanks, plant_caption_swaps, plant_duplicates

import cutline

SCALING_PROGRAM = """
import numpy as np
from cutline.features.duplicates.alignment import align_thumbnails
from cutline.features.duplicates.detection import find_look_alikes
rng = np.random.default_rng(0)
embeddings, thumbnails = (rng.standard_normal((100_000, size), np.float32) for size in (768, 108))
def generate_noise(index):
    return np.random.default_rng(index).integers(256, size=(128, 128, 3), dtype=np.uint8)
def measure_difference(pair):
    return align_thumbnails(*map(generate_noise, pair)).difference
find_look_alikes(embeddings, thumbnails, measure_difference)
"""


def measure_audit(directory, *options):
    output = directory.with_name(directory.name + "-audit")
    return measure_cutline("audit", directory, "-o", output, "--overwrite", "--json", *options)


def select_findings(measurement, kind):
    return [finding for finding in measurement.json["findings"] if finding["kind"] == kind]


def benchmark_blanks(data_directory, work_directory, seed):
    card_backs = sorted((data_directory / "card-backs").iterdir())
    dataset, directory = cutline.read_dataset(data_directory / "cards"), work_directory / "blanks"
    planted = plant_blanks(dataset, directory, card_backs, 51, seed)
    for name, options in (("no example", []), ("an example", ["--blank", card_backs[-1]])):
        measurement = measure_audit(directory, "--no-fit", *options)
        flagged = {finding["file_name"] for finding in select_findings(measurement, "blank")}
        print_metrics(
            f"blanks, {name}",
            true_positives=len(flagged & planted),
            false_positives=len(flagged - planted),
        )


def benchmark_duplicates(data_directory, work_directory, name, seed, peer_python):
    dataset, directory = cutline.read_dataset(data_directory / name), work_directory / name
    planted = plant_duplicates(dataset, directory, 200, seed)
    # Reprints of a card, and files that the dataset already repeats, count as the same image.
    image_ids = {
        Path(sample.name).name: sample.columns.get("reprint_group")
        or hash(sample.path.read_bytes())
        for sample in dataset.items
    }
    image_ids |= {copy: image_ids[original] for copy, original in planted.items()}

    def score_pairs(tool, pairs, seconds):
        pairs = {frozenset(Path(path).name for path in pair) for pair in pairs}
        true_pairs = [pair for pair in pairs if len(set(map(image_ids.__getitem__, pair))) == 1]
        print_metrics(
            f"{name}, {tool}",
            recall=len(planted.keys() & set().union(*true_pairs)) / len(planted),
            precision=len(true_pairs) / max(1, len(pairs)),
            seconds=seconds,
        )

    measure_audit(directory, "--no-fit")  # fills the cache
    measurement = measure_audit(directory, "--no-fit")
    findings = select_findings(measurement, "duplicate")
    pairs = [(finding["file_name"], finding["other"]) for finding in findings]
    score_pairs("cutline", pairs, measurement.seconds)
    for peer in ("cleanvision", "imagededup") if peer_python else ():
        measurement = measure_script("peer_duplicates.py", peer, directory, python=peer_python)
        for setting, pairs in measurement.json.items():
            score_pairs(f"{peer} {setting}", pairs, measurement.seconds)


def benchmark_caption_swaps(data_directory, work_directory, seed):
    from scipy.stats import mannwhitneyu

    dataset, directory = cutline.read_dataset(data_directory / "flickr8k"), work_directory / "swaps"
    swapped = plant_caption_swaps(dataset, directory, 0.05, seed)
    measurement = measure_audit(directory)
    swapped_scores, intact_scores = [], []
    fits_path = work_directory / "swaps-audit" / "caption_fit.csv"
    with fits_path.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            is_swapped = (row["file_name"], row["caption"]) in swapped
            (swapped_scores if is_swapped else intact_scores).append(float(row["fit"] or 0))
    findings = select_findings(measurement, "caption_mismatch")
    flagged = {(finding["file_name"], finding["caption"]) for finding in findings}
    pair_count = len(intact_scores) * len(swapped_scores)
    print_metrics(
        "swapped captions",
        auroc=mannwhitneyu(intact_scores, swapped_scores)[0] / pair_count,
        recall=len(flagged & swapped) / len(swapped),
        precision=len(flagged & swapped) / len(flagged),
        seconds=measurement.seconds,
    )


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory with cards, card-backs and flickr8k")
    parser.add_argument("work", type=Path, help="a new directory for the planted datasets")
    parser.add_argument("--seed", type=int, default=1, help="thresholds were chosen on seed 0")
    parser.add_argument("--peer-python", help="an interpreter with cleanvision and imagededup")
    return parser


def main():
    arguments = build_parser().parse_args()
    directories = arguments.data, arguments.work
    print_machine_info()
    benchmark_blanks(*directories, arguments.seed)
    for name in ("cards", "flickr8k"):
        benchmark_duplicates(*directories, name, arguments.seed, arguments.peer_python)
    benchmark_caption_swaps(*directories, arguments.seed)
    measurement = measure_command(sys.executable, "-c", SCALING_PROGRAM)
    print_metrics(
        "100,000 random embeddings",
        seconds=measurement.seconds,
        megabytes=measurement.peak_megabytes,
    )


if __name__ == "__main__":
    main()
