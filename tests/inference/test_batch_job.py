import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
import time
import tracemalloc

import pytest
from support import read_jsonl, run_cli

import cutline
from cutline import CutlineError, Reading
from cutline.inference.jobs.batch_job import create_local_processor, open_batch_job
from cutline.inference.jobs.inputs import SampleStream
from cutline.utils.resume import Fingerprint, get_checkpoint_directory


def format_image_name(index):
    return f"{index // 100:03}/{index:05}.jpg"


def link_images(image_paths, directory, count):
    for index in range(count):
        (path := directory / format_image_name(index)).parent.mkdir(parents=True, exist_ok=True)
        os.link(image_paths[index % len(image_paths)], path)
    return directory


def interrupt_after(row_count):
    rows = []

    def record_row(row):
        rows.append(row)
        if len(rows) == row_count:
            raise KeyboardInterrupt

    return record_row


def count_journal_rows(path):
    if not path.exists() or path.stat().st_size <= 20_000:
        return 0
    with contextlib.closing(sqlite3.connect(path)) as database:
        return database.execute("SELECT count(*) FROM results").fetchone()[0]


def test_killed_run_resumes_with_no_row_lost_or_repeated(model, deck, tmp_path):
    image_paths, output = sorted(deck.glob("*.jpg")), tmp_path / "out.jsonl"
    directory = link_images(image_paths, tmp_path / "photos", 2500)
    arguments = ["caption", directory, "-m", model, "-o", output]
    journal = get_checkpoint_directory(output) / "results.sqlite"
    with subprocess.Popen([sys.executable, "-m", "cutline", *arguments]) as process:
        while not count_journal_rows(journal) and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    assert not output.exists()
    assert "Resuming after" in run_cli(*arguments).stderr
    captions = cutline.load(model).caption(image_paths)
    assert [(row["file_name"], row["caption"]) for row in read_jsonl(output)] == [
        (format_image_name(index), captions[index % len(captions)]) for index in range(2500)
    ]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.jsonl", "photos"]


def test_resumed_run_follows_changed_files_and_rejects_changed_options(model, deck, tmp_path):
    image_paths, output = sorted(deck.glob("*.jpg")), tmp_path / "out.csv"
    (directory := tmp_path / "in").mkdir()
    for path in image_paths[:12]:
        shutil.copy(path, directory)
    with pytest.raises(KeyboardInterrupt):
        cutline.caption(directory, model, output=output, on_caption=interrupt_after(6))
    with pytest.raises(CutlineError, match="Cannot resume: beams changed from 3 to 1"):
        cutline.caption(directory, model, output=output, beams=1)
    (directory / image_paths[0].name).unlink()
    shutil.copy(image_paths[40], directory / image_paths[1].name)
    shutil.copy(image_paths[41], directory / "added.jpg")
    new_rows = []
    resumed = cutline.caption(directory, model, output=output, on_caption=new_rows.append)
    assert resumed.captions == cutline.caption(directory, model).captions
    assert len(new_rows) == 8


def test_resumed_output_keeps_the_rows_of_images_with_a_txt_file(model, deck, tmp_path):
    directory = link_images(sorted(deck.glob("*.jpg")), tmp_path / "in", 9)
    output = tmp_path / "out.jsonl"
    with pytest.raises(KeyboardInterrupt):
        cutline.caption(directory, model, output=output, txt=True, on_caption=interrupt_after(4))
    cutline.caption(directory, model, output=output, txt=True)
    sidecar_captions = [path.read_text().strip() for path in sorted(directory.rglob("*.txt"))]
    assert [row["caption"] for row in read_jsonl(output)] == sidecar_captions
    assert len(sidecar_captions) == 9


def test_memory_does_not_grow_with_the_image_count(deck, tmp_path):
    processor = create_local_processor(lambda paths, _: ({"caption": "word " * 50} for _ in paths))

    def measure_peak_bytes(image_count):
        directory = link_images([deck / "card-000.jpg"], tmp_path / str(image_count), image_count)
        tracemalloc.start()
        with open_batch_job(tmp_path / f"{image_count}.csv", Fingerprint({})) as job:
            stream = SampleStream.from_inputs(directory, None, Reading())
            assert sum(1 for _ in job.process(stream, processor, "")) == image_count
            job.write_rows(["file_name", "caption"])
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    measure_peak_bytes(10)  # warm up imports and caches
    assert measure_peak_bytes(5000) < measure_peak_bytes(500) + 1_500_000
