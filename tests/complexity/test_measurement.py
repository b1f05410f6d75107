import json
import shutil

import numpy as np
from PIL import Image
from support import run_cli

import cutline
from cutline import Reading
from cutline.complexity.config import CaptionModelConfig
from cutline.complexity.training_data import load_count_dataset


def test_measured_counts_are_reported_and_slice_scores(mosaics, tmp_path):
    table, report = tmp_path / "counts.csv", tmp_path / "counts.html"
    options = "-o", table, "--report", report, "--size", 280, "--json"
    result = json.loads(run_cli("complexity", "measure", mosaics, *options).stdout)
    assert [row["distinct_regions"] for row in result["pictures"][:4]] == [1, 2, 3, 4]
    assert result["grey_test"]["median_in_grey"] < result["grey_test"]["median_in_colour"]
    assert report.read_text("utf-8").count("data:image/jpeg") >= 48
    scores = cutline.score(
        mosaics / "metadata.jsonl", mosaics, by=["complexity"], reading=Reading(join=[table])
    )
    assert set(scores.slices["complexity"]) == {"low", "middle", "high"}


def test_native_skips_resizing(mosaics):
    """Each of the four tiles has 4,800 pixels at native size, and 78,400 after resizing."""
    resized, native = (
        cutline.complexity.measure(mosaics / "03.png", min_region=10_000, native=native).pictures[0]
        for native in (False, True)
    )
    assert (resized.regions, native.regions) == (4, 1)


def test_greyscale_image_has_the_level_and_target_of_its_color_original(mosaics, tmp_path):
    directory = shutil.copytree(mosaics, tmp_path / "data")
    Image.open(directory / "48.png").convert("L").save(directory / "48.png")
    rows = cutline.complexity.measure(directory, size=280).pictures
    assert (rows[48].grey, rows[48].complexity) == (True, "high")
    data = load_count_dataset(cutline.read_dataset(directory), CaptionModelConfig(), Reading())
    assert data.counts[48] > np.percentile(data.counts, 66)
