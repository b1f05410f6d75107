"""After a kill, a full disk or cache corruption, a command gives the same output or a clear error.

CUTLINE_TEST_ROUNDS repeats the randomized tests with more seeds.
"""

import functools
import json
import os
import random
import re
import shutil
import sys
import time

import pytest
from cli_process import CliProcess, limit_file_size, patch_fast_training
from support import read_directory_contents

from cutline.data.synthetic import write_deck

SEEDS = range(int(os.environ.get("CUTLINE_TEST_ROUNDS", "1")))
DATASET_NAME = "mes cartes d’été"
FAST_OPTIONS = "--set least_steps=60 --set epochs=3 --set text=never --set decoder.width=32"

# Each command's options, and an output file that must be reproduced byte for byte.
COMMANDS = {
    "train": (FAST_OPTIONS, "out/captioner.safetensors"),
    "tune": (f"{FAST_OPTIONS} --trials 2", "out/recipe.toml"),
    "audit": ("", "out/metadata.jsonl"),
    "inspect": ("--by type", "out/clusters.csv"),
    "embed": ("", "out.npy"),
    "caption": ("-m MODEL", "out.jsonl"),
    "complexity measure": ("--size 120", "out.csv"),
    "classify train": ("--label type", "out/weights.safetensors"),
    "export": ("--pictures 10 --most-cost 100", "out/step.onnx"),
}
RESUMABLE_COMMANDS = {"train", "tune", "classify train"}


class Job:
    """One of `COMMANDS`. It runs in `root / "home"`, by default with the cache `root / "cache"`."""

    def __init__(self, name, data, model, hub):
        options, self.result_file = COMMANDS[name]
        source = model if name == "export" else data
        self.output_name = self.result_file.partition("/")[0]
        options = [model if option == "MODEL" else option for option in options.split()]
        options += ["--data", data] if name == "export" else []
        self.arguments = [*name.split(), source, *options, "-o", self.output_name]
        self.retry_flags = ["--overwrite", *["--resume"] * (name in RESUMABLE_COMMANDS)]
        self.hub = hub

    def start(self, root, *flags, cache=None, **options):
        (home := root / "home").mkdir(parents=True, exist_ok=True)
        cache = cache or root / "cache"
        return CliProcess(*self.arguments, *flags, cwd=home, hub=self.hub, cache=cache, **options)

    def read_result(self, root):
        return (root / "home" / self.result_file).read_bytes()

    def assert_retry_gives(self, expected, root, **options):
        self.start(root, *self.retry_flags, **options).wait().assert_success()
        assert self.read_result(root) == expected
        assert not [path for path in (root / "home").glob(".*") if path.is_dir()]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """A read-only dataset, which no test may modify."""
    write_deck(directory := tmp_path_factory.mktemp("data") / DATASET_NAME, 50)
    initial_state = read_directory_contents(directory), directory.stat().st_mtime_ns
    for path in (*directory.iterdir(), directory):
        path.chmod(0o555)
    yield directory
    directory.chmod(0o755)
    assert (read_directory_contents(directory), directory.stat().st_mtime_ns) == initial_state


@pytest.fixture(scope="module")
def encoder_cache(tmp_path_factory, data, hub):
    """A cache that holds only the converted encoder."""
    directory = tmp_path_factory.mktemp("encoder-cache")
    cache = directory / "cache"
    process = CliProcess("embed", data, "-o", "x.npy", cwd=directory, hub=hub, cache=cache)
    process.wait().assert_success()
    shutil.rmtree(cache / "cutline-cache" / "features")
    return cache


@pytest.fixture(scope="module", params=COMMANDS)
def job(request, tmp_path_factory, data, model, hub, encoder_cache):
    """A job with the result, duration and cache of one run without faults."""
    job, root = Job(request.param, data, model, hub), tmp_path_factory.mktemp("é job")
    job.cache, start_time = shutil.copytree(encoder_cache, root / "cache"), time.monotonic()
    job.start(root).wait().assert_success()
    job.expected, job.seconds = job.read_result(root), time.monotonic() - start_time
    return job


def corrupt_files(directory, rng):
    for path in filter(os.path.isfile, sorted(directory.rglob("*"))):
        content = path.read_bytes()
        offset = rng.randrange(len(content) + 1)
        match ("delete", "overwrite", "truncate", "keep")[rng.randrange(4)]:
            case "delete":
                path.unlink()
            case "overwrite":
                path.write_bytes(content[:offset] + rng.randbytes(8) + content[offset + 8 :])
            case "truncate":
                path.write_bytes(content[:offset])


@pytest.mark.skipif(sys.platform == "win32", reason="no limit on a file's size")
@pytest.mark.parametrize("seed", SEEDS)
def test_output_is_unchanged_by_a_corrupt_cache_a_kill_and_a_full_disk(job, tmp_path, seed):
    rng = random.Random(f"{job.arguments[0]}{seed}")
    shutil.copytree(job.cache, tmp_path / "cache")
    corrupt_files(tmp_path / "cache" / "cutline-cache" / ("" if seed % 2 else "features"), rng)
    child = job.start(tmp_path)
    child.process.join(rng.uniform(0.05, 0.9) * job.seconds)
    child.process.kill()
    assert "Traceback" not in child.wait().stderr
    if (tmp_path / "home" / job.output_name).exists():
        assert job.read_result(tmp_path) == job.expected
    fill_disk = functools.partial(limit_file_size, int(2 ** rng.uniform(11, 18)))
    result = job.start(tmp_path, *job.retry_flags, before=fill_disk).wait()
    if result.exit_code:
        assert re.search("too large|disk", result.get_error_line())
    job.assert_retry_gives(job.expected, tmp_path)


@pytest.mark.parametrize("seed", SEEDS)
def test_concurrent_commands_share_an_empty_cache(data, model, hub, tmp_path, seed):
    embed, audit = Job("embed", data, model, hub), Job("audit", data, model, hub)
    children = [
        job.start(tmp_path / str(index), cache=tmp_path)
        for index, job in enumerate((embed, embed, audit))
    ]
    for child in children:
        child.wait().assert_success()
    expected = embed.read_result(tmp_path / "0")
    assert embed.read_result(tmp_path / "1") == expected
    embed.assert_retry_gives(expected, tmp_path / "later", cache=tmp_path)


def test_offline_error_names_the_model_that_is_not_downloaded(data, tmp_path):
    result = CliProcess("embed", data, "-o", "x.npy", cwd=tmp_path, hub=tmp_path).wait()
    assert re.search("google/siglip.*Check the name and the network", result.get_error_line())


def test_markup_and_formulas_are_escaped_in_every_output(data, hub, tmp_path):
    import openpyxl

    markup = "=1+1 <script>alert(1)</script><img src=x onerror=alert(1)>"
    rows = [
        {
            "file_name": str(path),
            "caption": f"{markup} {index % 3}",
            "label": f"{markup} {index % 2}",
            "distinct_regions": index % 2 * 90,
            "rated": index % 5,
        }
        for index, path in enumerate(sorted(data.glob("*.jpg")))
    ]
    (tmp_path / "in.json").write_text(json.dumps(rows))
    for command in (
        "audit in.json -o audit --allow-outside --stratify label",
        f"train audit -o model {FAST_OPTIONS}",
        "caption audit -m model -o captions.csv",
        "evaluate model audit --by label --facts label --report scores.html",
        "inspect audit -m model -o inspection --by label --split all",
        "classify train audit -o classifier --kind pixels",
        "classify predict audit -m classifier -o classes.xlsx",
        "classify stress in.json -m classifier -o stress --allow-outside --damage blurred",
        "complexity learn audit -o learned --by label --epochs 1 --regress",
        "complexity predict in.json -m learned -o predicted.csv --allow-outside",
    ):
        child = CliProcess(*command.split(), cwd=tmp_path, hub=hub, before=patch_fast_training)
        child.wait().assert_success()
    pages = [*tmp_path.rglob("*.html"), *tmp_path.rglob("*.svg")]
    assert sum("alert(1)" in page.read_text("utf-8") for page in pages) >= 6
    for page in pages:
        assert "<script>alert" not in (text := page.read_text("utf-8")), page
        assert "<img src=x" not in text, page
    for table in tmp_path.rglob("*.csv"):
        assert not re.search(r'(^|,)"?=', table.read_text("utf-8"), re.M), table
    sheet = openpyxl.load_workbook(tmp_path / "classes.xlsx").active
    formula_like = [cell for row in sheet for cell in row if str(cell.value).startswith("=")]
    assert {cell.data_type for cell in formula_like} == {"s"}
