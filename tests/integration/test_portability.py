"""Windows and macOS behavior, as far as Linux can emulate it."""

import multiprocessing
import os
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest
from cli_process import CliProcess, emulate_windows_file_locks
from support import read_jsonl, run_cli

import cutline
from cutline import CutlineError, PictureError
from cutline.data.synthetic import write_deck
from cutline.utils.atomic_io import atomic_write_directory

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@linux_only
def test_open_files_are_never_renamed_or_removed(hub, tmp_path):
    write_deck(tmp_path / "data", 30)
    fast_options = "--set least_steps=30 --set epochs=2 --set text=never"
    for command in (
        f"train data -o model {fast_options}",
        "export model -o exported --pictures 3 --most-cost 100",
        "caption data -m exported -o rows.xlsx",
        "embed data -o rows.parquet",
        "classify train data --label type -o classifier --kind pixels --trials 2",
        "cache clear",
    ):
        child = CliProcess(
            *command.split(),
            cwd=tmp_path,
            hub=hub,
            cache=tmp_path,
            before=emulate_windows_file_locks,
        )
        child.wait().assert_success()
    # filelock's Windows backend removes lock files on release, but its Unix backend runs here.
    leftovers = [*tmp_path.rglob(".cutline-*-*"), *tmp_path.glob(".*.checkpoint")]
    assert [path for path in leftovers if path.suffix != ".lock"] == []


def test_output_locked_by_another_program_keeps_its_content_and_checkpoint(
    model, deck, tmp_path, monkeypatch
):
    def deny_access_to_outputs(move):
        def move_unless_locked(source, target):
            if {Path(source).name, Path(target).name} & {"rows.jsonl", "directory"}:
                raise PermissionError(13, "Access is denied", source)
            return move(source, target)

        return move_unless_locked

    (output := tmp_path / "rows.jsonl").write_text("old")
    with atomic_write_directory(tmp_path / "directory") as directory:
        (directory / "kept").touch()
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", deny_access_to_outputs(os.replace))
        patch.setattr(os, "rename", deny_access_to_outputs(os.rename))
        with pytest.raises(CutlineError, match="another program has it open"):
            cutline.caption(deck, model, output=output, overwrite=True)
        with (
            pytest.raises(CutlineError, match="another program has it open"),
            atomic_write_directory(tmp_path / "directory", overwrite=True),
        ):
            pass
    assert (output.read_text(), (tmp_path / "directory" / "kept").exists()) == ("old", True)
    new_captions = []
    cutline.caption(
        deck, model, output=output, overwrite=True, resume=True, on_caption=new_captions.append
    )
    assert (len(read_jsonl(output)), new_captions) == (150, [])


def test_results_and_errors_are_returned_from_a_spawned_process(model, deck):
    image_path = deck / "card-000.jpg"
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(cutline.caption, image_path, model).result() == cutline.caption(
            image_path, model
        )
        with pytest.raises(PictureError, match="missing"):
            pool.submit(cutline.load_picture, "none.jpg").result()


@pytest.mark.parametrize("encoding", ["ascii", "cp437"])
def test_legacy_console_encoding_accepts_any_file_name(model, deck, tmp_path, encoding):
    shutil.copy(deck / "card-000.jpg", tmp_path / "猫.jpg")
    (tmp_path / "犬.jpg").write_text("corrupt")
    environment = os.environ | {"PYTHONIOENCODING": encoding}
    result = run_cli("caption", tmp_path, "-m", model, env=environment)
    assert (result.returncode, result.stdout.split("\t")[0]) == (0, "猫.jpg")
    assert "Skipped \\u72ac.jpg" in result.stderr
    assert "\\u72ac" in run_cli("score", "犬.json", tmp_path, env=environment).stderr
