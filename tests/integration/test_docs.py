"""Every command and program in the manual runs on the unmodified product, with tiny models."""

import csv
import functools
import itertools
import json
import os
import re
import runpy
import shlex
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow.parquet
import pytest
import urllib3
from cli_process import CliProcess, set_environment_variables
from mock_endpoint import start_mock_endpoint
from PIL import Image
from support import write_jsonl, write_random_image
from tiny_models import create_snapshot_directory, save_checkpoint

import cutline
from cutline.data.synthetic import write_deck

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
IMAGE_COUNT = 60

# Prefixes of the lines that are not run here, each with the reason or the test that covers it.
EXCLUDED_PREFIXES = {
    "cutline push": "sharing/test_push.py",
    "docker ": "serving/test_dockerfile.py",
    "python3 dev.py": "it runs these tests",
    "python benchmarks/": "test_benchmark_accepts_its_documented_arguments",
    "pip install": "exporting/test_export.py",
    "uv tool install": "another project's command",
    "torchrun": "training/test_devices.py",
    "ray start": "inference/test_ray_backend.py",
    "embedding-atlas": "another project's command",
    "from transformers import": "another project's program",
    "--": "an option without a command",
}
# Options appended to the commands that match, to shorten them.
EXTRA_ARGUMENTS = {
    r"^cutline (train|tune) (?!.*(scst|epochs))": "--set=epochs=1",
    r"^cutline train .*(scst|cptr)": "--set=self_critical.epochs=1",
    r"^cutline (train|tune) ": "--set=least_steps=20",
    r"^cutline tune": "--trials=1",
    r"^cutline complexity measure": "--size=120",
    r"--trials 200": "--trials=2",
    r"^cutline overfit": "--steps=2",
}


def list_code_blocks(page):
    """Yield the language and text of each shell command and each Python program."""
    for language, text in re.findall(r"```(sh|python)\n(.*?)```", page.read_text("utf-8"), re.S):
        lines = text.replace("\\\n", " ").splitlines() if language == "sh" else [text]
        yield from ((language, line) for line in lines)


def list_runnable_blocks(page):
    return [
        (language, text)
        for language, text in list_code_blocks(page)
        if not text.startswith(tuple(EXCLUDED_PREFIXES)) and "--ray" not in text
    ]


@pytest.fixture(scope="module")
def example_directory(tmp_path_factory, hub):
    """The datasets, files and models that the pages refer to."""
    directory = tmp_path_factory.mktemp("examples")
    write_deck(cards := directory / "cards", IMAGE_COUNT)
    rows = list(csv.DictReader((cards / "metadata.csv").read_text().splitlines()))
    (cards / "metadata.csv").unlink()
    for index, row in enumerate(rows):
        row["series"] = row["style"]
        row |= {"rated_complexity": index % 7, "distinct_regions": index % 4 * 30}
        # Reversed, so that the caption quotes no printed text and OCR stays off.
        row["caption"] = f"An image of type {row['type'][::-1].lower()}"
        row["split"] = ("train", "train", "train", "validation", "test")[index % 5]
        Image.open(cards / row["file_name"]).reduce(3).save(cards / row["file_name"])
        (scans := directory / "scans" / row["style"]).mkdir(parents=True, exist_ok=True)
        shutil.copy(cards / row["file_name"], scans)
    write_jsonl(cards / "metadata.jsonl", rows)
    for name in ("DATA", "NEW_DATA", "my-images", "new-photos", "photos"):
        shutil.copytree(cards, directory / name)
    hub_dataset = create_snapshot_directory(hub, "TheFusion21/PokemonCards", "dataset")
    shutil.copytree(cards, hub_dataset, dirs_exist_ok=True)
    for name in ("photo", "new", "a", "b"):
        shutil.copy(cards / "card-000.jpg", directory / f"{name}.jpg")
    write_random_image(directory / "uncaptioned" / "new.jpg")
    for name in ("captions.jsonl", "drafts.jsonl", "old.jsonl", "new.jsonl"):
        predictions = [{"file_name": row["file_name"], "caption": f"A {name} card"} for row in rows]
        write_jsonl(directory / name, predictions)
    (directory / "predictions.json").write_text(json.dumps(predictions))
    (directory / "sentences.txt").write_text("A red card\nA busy street\n")
    (workbook := openpyxl.Workbook()).active.append(["sku", "description"])
    for index, row in enumerate(rows):
        workbook.active.append([Path(row["file_name"]).stem, row["caption"] if index % 6 else None])
    workbook.save(directory / "stock.xlsx")
    save_checkpoint(directory / "CHECKPOINT")
    arguments = "train", "cards", "-o", "model", "--set=epochs=2"
    CliProcess(*arguments, cwd=directory, hub=hub).wait().assert_success()
    shutil.copytree(directory / "model", directory / "other-model")
    return directory


def count_rows(path):
    match path.suffix:
        case ".parquet":
            return pyarrow.parquet.read_metadata(path).num_rows
        case ".xlsx":
            return openpyxl.load_workbook(path).active.max_row - 1
        case ".npy":
            return len(np.load(path))
    return len(path.read_text("utf-8").splitlines()) - (path.suffix == ".csv")


def check_output(path, arguments):
    """A table has a row for each input image, and a model captions an image."""
    if path.is_file():
        assert count_rows(path) == IMAGE_COUNT // (5 if "--split" in arguments else 1)
        return
    manifest = (path / ".cutline-files").read_text("utf-8").splitlines()
    assert manifest
    assert all((path / name).exists() for name in manifest)
    if "cutline.json" in manifest:
        model = cutline.load(path, device="cpu")
        columns = dict.fromkeys(model.input_columns, "60") or None
        caption = model.caption(path.parent / "photo.jpg", columns=columns)
        assert 0 < caption.confidence <= 1


class PageRunner:
    """Runs the code blocks of one page in order, in `directory`."""

    def __init__(self, directory, hub):
        self.directory, self.hub, self.server = directory, hub, None
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = str(listener.getsockname()[1])

    def start_process(self, *arguments, **options):
        return CliProcess(*arguments, cwd=self.directory, hub=self.hub, **options)

    def run_block(self, language, text):
        text = text.replace("localhost:8000", f"localhost:{self.port}")
        if language == "python":
            if 'cutline.train("cards", "model"' in text:
                shutil.rmtree(self.directory / "model")
            self.start_process(code=text).wait().assert_success()
        elif text.startswith("curl"):
            command = [*shlex.split(text, comments=True), "-sf"]
            response = subprocess.check_output(command, cwd=self.directory)
            expected = cutline.load(self.directory / "model").caption(self.directory / "photo.jpg")
            assert json.loads(response)[0]["generated_text"] == expected
        else:
            self.run_command(text)

    def run_command(self, line):
        words = shlex.split(line, comments=True)
        variables = list(itertools.takewhile(lambda word: "=" in word, words))
        program, *arguments = words[len(variables) :]
        assert program == "cutline"
        arguments += [
            extra for pattern, extra in EXTRA_ARGUMENTS.items() if re.search(pattern, line)
        ]
        output = self.directory / arguments[arguments.index("-o") + 1] if "-o" in words else None
        if output:  # A page may show several ways to write one output.
            shutil.rmtree(output) if output.is_dir() else output.unlink(missing_ok=True)
        if arguments[0] in ("serve", "review"):
            self.start_server(arguments, variables)
        elif arguments[0] == "overfit":  # Two steps are too few, so it must report a failure.
            assert "caption" in self.start_process(*arguments).wait().get_error_line()
        else:
            result = self.start_process(*arguments).wait().assert_success()
            assert output or result.stdout or "--txt" in arguments
        if output:
            check_output(output, arguments)

    def start_server(self, arguments, variables):
        self.stop_server()
        arguments = [word.replace("0.0.0.0", "127.0.0.1") for word in arguments]
        before = functools.partial(set_environment_variables, variables)
        self.server = self.start_process(*arguments, "--port", self.port, before=before)
        while "http://" not in self.server.read_log("stderr") and self.server.process.is_alive():
            time.sleep(0.05)
        assert urllib3.request("GET", f"http://127.0.0.1:{self.port}").status == 200
        if arguments[0] == "review":
            self.stop_server()

    def stop_server(self):
        if self.server:
            server, self.server = self.server, None
            if server.process.is_alive():
                os.kill(server.process.pid, signal.SIGINT)
            server.wait().assert_success()


@pytest.mark.skipif(os.name == "nt", reason="the pages are written for a POSIX shell")
@pytest.mark.parametrize(
    "page", list(filter(list_runnable_blocks, PAGES)), ids=lambda page: page.stem
)
def test_page_runs_from_top_to_bottom(page, example_directory, hub, tmp_path, monkeypatch):
    if page.stem == "cache":
        monkeypatch.setenv("CUTLINE_CACHE", str(tmp_path / "cache"))
    runner = PageRunner(shutil.copytree(example_directory, tmp_path / "home"), hub)
    try:
        with start_mock_endpoint() as endpoint:
            for language, text in list_runnable_blocks(page):
                print(text)
                runner.run_block(language, text.replace("http://localhost:11434", endpoint.url))
    finally:
        runner.stop_server()


def test_benchmark_accepts_its_documented_arguments(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")
    lines = [text for page in PAGES for _, text in list_code_blocks(page)]
    commands = [shlex.split(line) for line in lines if line.startswith("python benchmarks/")]
    assert len(commands) > 8
    for _, script, *arguments in commands:
        runpy.run_path(ROOT / script)["build_parser"]().parse_args(arguments)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            anchors = [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]
            assert anchor in anchors, f"{path.name} has no section {anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_source_paths_exist(page):
    for name in re.findall(r"`((?:\w+/)+\w+\.py)`", page.read_text("utf-8")):
        assert (ROOT / name).exists() or (ROOT / "src" / "cutline" / name).exists(), name
