"""Runs a processor over any number of images, in constant memory, resuming after a kill."""

import contextlib
import json
import shutil
import sqlite3
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from cutline.data.dataset import Sample, SkippedSample, StrPath
from cutline.data.image_hashing import create_skipped_sample, log_skipped_samples
from cutline.data.table_outputs import check_table_output
from cutline.data.writers import check_output_format, write_rows
from cutline.errors import CutlineError, PictureError
from cutline.inference.jobs.inputs import SampleStream
from cutline.utils.atomic_io import explain_replace_errors
from cutline.utils.progress import create_progress_bar, logger
from cutline.utils.resume import Fingerprint, create_corrupt_checkpoint_error, open_resumable_run

_COMMIT_INTERVAL_SECONDS = 0.5

type Row = dict[str, Any]
type PathProcessor = Callable[[Iterable[Path], int], Iterable[Row | PictureError]]
"""Takes image paths and their approximate count, and yields a result for each, in order."""
type SampleProcessor = Callable[[Iterable[Sample], int], Iterable[Row | PictureError]]
"""A `PathProcessor` bound to where it runs: this process or a Ray cluster."""


def create_local_processor(process_paths: PathProcessor) -> SampleProcessor:
    return lambda samples, count: process_paths((sample.path for sample in samples), count)


class BatchJob:
    """A job whose rows are kept in an SQLite journal until the output is written.

    The journal's table and column names are a stored format. The column `place` is the image's
    position in this run's input, or NULL for an earlier run's row that has not been reused.
    """

    def __init__(
        self, journal: sqlite3.Connection, fingerprint: Fingerprint, temporary_output: Path | None
    ) -> None:
        self._journal = journal
        self.temporary_output = temporary_output  # replaces the output when the job succeeds
        self.row_count = self.excluded_count = 0
        self.skipped: list[SkippedSample] = []
        journal.execute("CREATE TABLE IF NOT EXISTS run (identity)")
        journal.execute("CREATE TABLE IF NOT EXISTS results (key PRIMARY KEY, place, result)")
        for (stored,) in journal.execute("SELECT identity FROM run").fetchall():
            fingerprint.check(json.loads(stored))
        journal.execute("INSERT INTO run VALUES (?)", [json.dumps(fingerprint.serialize())])
        # The number of rows that an interrupted run left.
        self.resumed_count = journal.execute("UPDATE results SET place = NULL").rowcount
        self.commit()

    def commit(self) -> None:
        self._journal.commit()
        self._last_commit_time = time.monotonic()

    def process(
        self,
        stream: SampleStream,
        processor: SampleProcessor,
        label: str,
        is_excluded: Callable[[Path], bool] | None = None,
    ) -> Iterator[tuple[Sample, Row]]:
        """Process the samples that have no row yet, and yield each new row once it is journaled."""
        in_flight: deque[tuple[int, str, Sample]] = deque()
        self.skipped += stream.skipped
        if self.resumed_count:
            logger.info("Resuming after %s images.", f"{self.resumed_count:,}")
        with create_progress_bar(label, stream.count or None, "image") as progress_bar:

            def iterate_pending() -> Iterator[Sample]:
                for position, sample in enumerate(stream.iterate_samples()):
                    key = _compute_journal_key(sample)
                    if self._journal.execute(
                        "UPDATE results SET place = ? WHERE key = ?", [position, key]
                    ).rowcount:
                        self.row_count += 1
                        progress_bar.update()
                    elif is_excluded and is_excluded(sample.path):
                        self.excluded_count += 1
                        progress_bar.update()
                    else:
                        in_flight.append((position, key, sample))
                        yield sample

            for result in processor(iterate_pending(), max(1, stream.count - self.resumed_count)):
                position, key, sample = in_flight.popleft()
                progress_bar.update()
                if isinstance(result, PictureError):
                    self.skipped.append(create_skipped_sample(sample, result))
                    continue
                row = {"file_name": sample.name} | result
                stored_row = json.dumps(row | _describe_sample(sample))
                self._journal.execute(
                    "REPLACE INTO results VALUES (?, ?, ?)", [key, position, stored_row]
                )
                if time.monotonic() - self._last_commit_time > _COMMIT_INTERVAL_SECONDS:
                    self.commit()
                self.row_count += 1
                yield sample, row
        if not self.row_count + self.excluded_count:
            raise_if_unreadable(
                [sample for sample in self.skipped if sample.kind in ("missing", "unreadable")]
            )
        log_skipped_samples(self.skipped)

    def iterate_rows(self) -> Iterator[Row]:
        """Yield new and resumed rows in input order, each with its sample's `id` and `path`."""
        query = "SELECT result FROM results WHERE place NOT NULL ORDER BY place"
        return (json.loads(row) for (row,) in self._journal.execute(query))

    def write_rows(self, columns: Sequence[str], rows: Iterable[Row] | None = None) -> None:
        """Write `rows`, by default the journal's, if the job has an output."""
        if self.temporary_output:
            write_rows(
                self.temporary_output, columns, self.iterate_rows() if rows is None else rows
            )


def check_batch_output(
    output: StrPath | None,
    overwrite: bool,
    sources: Iterable[object],
    result_columns: Collection[str] = (),
) -> Path | None:
    """Return `output` as a path, once it is known to be a table that may be written."""
    if output is None:
        return None
    check_output_format(path := Path(output))
    check_table_output(path, overwrite, sources, result_columns)
    return path


@contextlib.contextmanager
def open_batch_job(
    output: Path | None, fingerprint: Fingerprint, *, resume: bool = False, overwrite: bool = False
) -> Iterator[BatchJob]:
    """Open a job, which continues an interrupted one unless `overwrite` is set without `resume`."""
    if output is None:
        with _open_journal(None) as journal:
            yield BatchJob(journal, fingerprint, None)
        return
    with open_resumable_run(output, resume or not overwrite) as directory:
        directory.mkdir(parents=True, exist_ok=True)
        temporary_output, job = directory / f"output{output.suffix}", None
        try:
            with _open_journal(directory / "results.sqlite") as journal:
                yield (job := BatchJob(journal, fingerprint, temporary_output))
            with explain_replace_errors(output):
                temporary_output.replace(output)
        finally:
            # An empty journal has nothing to resume, so its fingerprint must not block a rerun.
            if job and not job.resumed_count + job.row_count:
                shutil.rmtree(directory, ignore_errors=True)


@contextlib.contextmanager
def _open_journal(path: Path | None) -> Iterator[sqlite3.Connection]:
    """Open the database at `path`, or a temporary one. It is committed even if the block fails."""
    location = path or "a temporary file"
    try:
        with contextlib.closing(sqlite3.connect(path or "")) as journal:
            try:
                yield journal
            finally:
                journal.commit()
    except sqlite3.OperationalError as error:
        raise CutlineError(f"Cannot store the results in {location}: {error}.") from None
    except sqlite3.DatabaseError as error:
        raise create_corrupt_checkpoint_error(location, error) from None


def raise_if_unreadable(unreadable: Sequence[SkippedSample]) -> None:
    """Explain why a job has no result by its first unreadable image, if there is one."""
    if unreadable:
        other_count = len(unreadable) - 1
        suffix = f" None of the other {other_count:,} could be read." if other_count else ""
        raise CutlineError(f"{unreadable[0]}.{suffix}")


def _describe_sample(sample: Sample) -> Row:
    row: Row = {"id": sample.id, "path": str(sample.path)}
    if sample.input_values:
        row |= {"columns": sample.input_values, "source_location": sample.source_location}
    return row


def _compute_journal_key(sample: Sample) -> str:
    """Include the size, modification time and input values, so that a change is processed again."""
    values = [sample.input_values] if sample.input_values else []
    if sample.remote_file:
        return json.dumps(
            [sample.name, str(sample.path), sample.remote_file.size_and_mtime, *values]
        )
    size_and_mtime = None
    with contextlib.suppress(OSError, ValueError):
        size_and_mtime = (status := sample.path.stat()).st_size, status.st_mtime_ns
    return json.dumps([sample.name, str(sample.path.absolute()), size_and_mtime, *values])
