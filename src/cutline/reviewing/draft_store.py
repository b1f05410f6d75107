"""The directory beside the answers file that keeps the drafts and the retrained model."""

import contextlib
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from cutline.reviewing.drafts import Draft
from cutline.reviewing.entries import CaptionEntry
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.input_guard import MANIFEST_FILE
from cutline.utils.parsing import parse_json
from cutline.utils.serialization import deserialize, serialize

type EntryDraft = tuple[CaptionEntry, Draft]

_CORRUPTION_ERRORS = (OSError, ValueError, KeyError, TypeError, AttributeError)


@dataclass(frozen=True)
class Retraining:
    """The outcome of the latest retrain."""

    generation: int
    kind: str
    image_count: int
    is_usable: bool


@dataclass(frozen=True)
class DraftStore:
    """All of it can be computed again, so a corrupt record counts as missing."""

    directory: Path

    @property
    def model_directory(self) -> Path:
        return self.directory / "model"

    @property
    def log_path(self) -> Path:
        return self.directory / "worker.log"

    @property
    def _drafts_path(self) -> Path:
        return self.directory / "drafts.jsonl"

    @property
    def _retraining_path(self) -> Path:
        return self.directory / "retraining.json"

    def create_directory(self) -> None:
        """The manifest keeps dataset discovery out, should the directory be inside a dataset."""
        self.directory.mkdir(parents=True, exist_ok=True)
        (self.directory / MANIFEST_FILE).touch()

    def read_retraining(self) -> Retraining | None:
        with contextlib.suppress(*_CORRUPTION_ERRORS):
            if self.model_directory.is_dir():
                return deserialize(Retraining, parse_json(self._retraining_path.read_bytes()))
        return None

    def write_retraining(self, retraining: Retraining, drafts: Iterable[EntryDraft]) -> None:
        """Also reduce the drafts file to `drafts`, so that it does not grow with each retrain."""
        atomic_write_text(self._retraining_path, json.dumps(serialize(retraining)))
        atomic_write_text(self._drafts_path, "".join(map(_format_line, drafts)))

    def append_drafts(self, drafts: Iterable[EntryDraft]) -> None:
        with self._drafts_path.open("a", encoding="utf-8") as file:
            file.writelines(map(_format_line, drafts))

    def read_drafts(self, entries: Sequence[CaptionEntry], generation: int) -> Iterator[EntryDraft]:
        """Yield the drafts up to `generation` whose image files are unchanged, oldest first."""
        if not self._drafts_path.exists():
            return
        by_name = {entry.image.sample.name: entry for entry in entries if entry.reference is None}
        with self._drafts_path.open("rb") as file:
            for line in file:
                with contextlib.suppress(*_CORRUPTION_ERRORS):
                    name, signature, fields = parse_json(line)
                    entry, draft = by_name[name], deserialize(Draft, fields)
                    if draft.generation <= generation and signature == _read_signature(entry):
                        yield entry, draft


def _format_line(pair: EntryDraft) -> str:
    """The line break leads, so that a line that a crash truncated does not corrupt the next."""
    entry, draft = pair
    return "\n" + json.dumps([entry.image.sample.name, _read_signature(entry), serialize(draft)])


def _read_signature(entry: CaptionEntry) -> list[int] | None:
    try:
        status = os.stat(entry.image.sample.path)
    except OSError:
        return None
    return [status.st_size, status.st_mtime_ns]
