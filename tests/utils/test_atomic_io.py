import pytest

from cutline import CutlineError
from cutline.utils.atomic_io import (
    acquire_write_lock,
    atomic_write_directory,
    atomic_write_file,
    check_output_directory,
)
from cutline.utils.input_guard import guard_inputs


def test_failed_write_keeps_the_existing_file(tmp_path):
    (tmp_path / "a.txt").write_text("old")

    def write_partially():
        with atomic_write_file(tmp_path / "a.txt") as temporary_path:
            temporary_path.write_text("half")
            raise OSError("disk full")

    with pytest.raises(OSError, match="disk full"):
        write_partially()
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_only_an_unmodified_output_directory_is_replaced(tmp_path):
    with atomic_write_directory(tmp_path / "out") as directory:
        (directory / "a").write_text("1")
    with pytest.raises(CutlineError, match="Pass overwrite=True"):
        check_output_directory(tmp_path / "out", overwrite=False)
    with atomic_write_directory(tmp_path / "out", overwrite=True) as directory:
        (directory / "b").write_text("2")
    assert not (tmp_path / "out" / "a").exists()
    (tmp_path / "out" / "notes.txt").write_text("mine")
    with pytest.raises(CutlineError, match=r"notes\.txt"):
        check_output_directory(tmp_path / "out", overwrite=True)
    with pytest.raises(CutlineError, match="did not write it"):
        check_output_directory(tmp_path, overwrite=True)


def test_output_check_requires_the_input_guard(tmp_path):
    with pytest.raises(RuntimeError, match="guard_inputs"):
        check_output_directory(tmp_path / "out", overwrite=False)
    with guard_inputs():
        check_output_directory(tmp_path / "out", overwrite=False)


def test_second_writer_is_rejected_and_no_lock_file_remains(tmp_path, empty_cache):
    with (
        acquire_write_lock(tmp_path / "out", "run"),
        pytest.raises(CutlineError, match="Another process"),
    ):
        acquire_write_lock(tmp_path / "out", "run").__enter__()
    assert list(tmp_path.iterdir()) == []
