"""Raters' answers, and the append-only JSON Lines file that stores them."""

import json
import os
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

from filelock import FileLock

from cutline.errors import CutlineError, check_format_version
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.cache_directory import get_lock_path
from cutline.utils.hashing import hash_value
from cutline.utils.parameter_names import format_parameter
from cutline.utils.parsing import parse_json
from cutline.utils.serialization import Key, deserialize, serialize

ANSWERS_VERSION = 1
RATE, COMPARE, CORRECT, QUIZ = "rate", "compare", "correct", "quiz"
REPLACE, UNDO = "replace", "undo"
"""The modes of a replacement in a caption that nobody has reviewed, and of a withdrawn batch."""
RATINGS = range(1, 6)

_VERSION_KEY = "cutline_answers"
_CAPTION_COUNTS = {RATE: 1, COMPARE: 2, CORRECT: 1, REPLACE: 1, UNDO: 0}


def compute_question_id(mode: str, content_hash: str, captions: Iterable[str]) -> str:
    """Return a hash that reveals no system, and does not change when files are renamed."""
    return hash_value([mode, content_hash, sorted(captions)])


def _format_current_time() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


@dataclass(frozen=True)
class Answer:
    """One line of the answers file."""

    question_id: Annotated[str, Key("question")]
    rater: str
    mode: str
    file_name: str
    captions: Sequence[str]
    """In display order. For a quiz, the classes."""
    value: int | str
    """A rating; the 1-based index of the better caption, or 0 for a tie; the corrected text; the
    chosen class; or the `batch_id` to undo."""
    time: str = field(default_factory=_format_current_time)
    content_hash: Annotated[str | None, Key("image", omit_if_none=True)] = None
    """The image's. Without it, only `question_id` identifies the image."""
    reference: Annotated[str | None, Key("reference", omit_if_none=True)] = None
    """The dataset's caption that `value` replaces. None for a draft."""
    batch_id: Annotated[str | None, Key("batch", omit_if_none=True)] = None
    """Shared by the answers of one bulk action."""

    def __post_init__(self) -> None:
        if self.mode in (CORRECT, REPLACE, UNDO):
            is_valid = isinstance(self.value, str) and bool(self.value)
        else:
            choices: Mapping[str, Container[object]] = {
                RATE: RATINGS,
                COMPARE: range(3),
                QUIZ: self.captions,
            }
            is_valid = self.value in choices.get(self.mode, ())
        texts = [self.question_id, self.rater, self.file_name, *self.captions]
        texts += filter(None, (self.content_hash, self.reference, self.batch_id))
        if not (
            is_valid
            and len(self.captions) == _CAPTION_COUNTS.get(self.mode, len(self.captions))
            and all(isinstance(text, str) for text in texts)
        ):
            raise ValueError(f"{self.value!r} is not a valid answer in mode {self.mode!r}.")


def select_latest_answers(answers: Iterable[Answer]) -> list[Answer]:
    """Return each rater's last answer to each question, in the order of their first answers."""
    return list({(answer.question_id, answer.rater): answer for answer in answers}.values())


@dataclass(frozen=True)
class AnswerFile:
    """The first line has the format version, and each other line has an `Answer`."""

    path: Path

    def read(self) -> list[Answer]:
        """Return every answer, oldest first."""
        if not (content := self.path.read_bytes() if self.path.exists() else b""):
            return []
        header, *lines = _drop_partial_line(content).splitlines()
        try:
            version = parse_json(header)[_VERSION_KEY]
        except (ValueError, KeyError, TypeError):
            version = None
        if not isinstance(version, int):
            raise CutlineError(
                f"{self.path} is not a Cutline answers file. "
                f"Pass another path as {format_parameter('answers')}."
            )
        check_format_version(self.path, version, ANSWERS_VERSION)
        answers = []
        for line_number, line in enumerate(lines, 2):
            try:
                if line.strip():
                    answers.append(deserialize(Answer, parse_json(line)))
            except (ValueError, TypeError, KeyError, AttributeError):
                raise CutlineError(
                    f"{self.path}, line {line_number}, is not a valid answer."
                ) from None
        return answers

    def append(self, answers: Iterable[Answer]) -> None:
        """Append `answers` and sync them to disk. If that fails, none of them is stored."""
        lines = "".join(json.dumps(serialize(answer)) + "\n" for answer in answers).encode()
        with FileLock(get_lock_path(hash_value(str(self.path.resolve())))):
            if not self.path.exists() or not self.path.stat().st_size:
                atomic_write_text(self.path, json.dumps({_VERSION_KEY: ANSWERS_VERSION}) + "\n")
            with self.path.open("rb+") as file:
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":
                    file.seek(0)
                    content = _drop_partial_line(file.read())
                    file.truncate(file.seek(len(content)))
                    file.write(b"" if content.endswith(b"\n") else b"\n")
                size = file.tell()
            try:
                with self.path.open("ab") as file:
                    file.write(lines)
                    file.flush()
                    os.fsync(file.fileno())
            except OSError:
                os.truncate(self.path, size)
                raise


def _drop_partial_line(content: bytes) -> bytes:
    """Drop a last line that a crash or a full disk truncated. Its question is then asked again."""
    complete_lines, newline, last_line = content.rpartition(b"\n")
    try:
        parse_json(last_line)
    except ValueError:
        return complete_lines + newline if newline else content
    return content
