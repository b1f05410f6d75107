"""Reader for chat transcripts, as LLaVA, ShareGPT and OpenAI's fine-tuning files store them."""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from cutline.data.cells import parse_literal
from cutline.data.columns import CAPTION_COLUMN_NAMES, IMAGE_COLUMN_NAMES, find_candidate_columns
from cutline.data.formats.annotation_file import AnnotationFile
from cutline.data.formats.record import Annotations, Match
from cutline.data.formats.table import read_rows
from cutline.data.names import normalize_name

_ASSISTANT_ROLES = ("assistant", "gpt", "model", "bot")
_IMAGE_TAG = re.compile(r"<img>([^<]+)</img>")
_IMAGE_COLUMN_NAMES = (*IMAGE_COLUMN_NAMES[:2], "images")


def match(file: AnnotationFile) -> Match:
    return Match.STRUCTURE if file.is_table and _find_column(file) else Match.NONE


def read(file: AnnotationFile) -> Annotations:
    """The caption is the first reply. The image is in a column, or else in a message."""
    table, column = file.table, _find_column(file) or ""
    transcripts = list(map(_list_messages, table.cells[column]))
    replies = [
        [content for role, content in messages if role in _ASSISTANT_ROLES]
        for messages in transcripts
    ]
    cells: dict[str, list[Any]] = {
        column: [_get_text(contents[0]) if contents else "" for contents in replies]
    }
    if not find_candidate_columns(table.columns, _IMAGE_COLUMN_NAMES):
        images = [
            [image for _, content in messages for image in _iterate_images(content)]
            for messages in transcripts
        ]
        cells |= {"image": images} if any(images) else {}
    reading = replace(file.reading, caption_column=column)
    annotations = read_rows(table.with_cells(cells), reading, "conversations")
    if count := sum(len(contents) > 1 for contents in replies):
        annotations.notes.append(f"only the first reply of {count:,} with several")
    return annotations


def _find_column(file: AnnotationFile) -> str | None:
    """Return the column of transcripts, unless another column holds the captions."""
    table, name = file.table, file.reading.caption_column
    columns = [
        column
        for column, values in table.sampled_cells.items()
        if values and _list_messages(values[0])
    ]
    if name:
        return next(
            (column for column in columns if normalize_name(column) == normalize_name(name)), None
        )
    other_columns = [column for column in table.columns if column not in columns]
    if not columns or find_candidate_columns(other_columns, CAPTION_COLUMN_NAMES[:1]):
        return None
    return columns[-1]  # a `completion` follows its `prompt`


def _list_messages(value: Any) -> list[tuple[str, Any]]:
    """Return the role and content of each message in a cell."""
    if isinstance(value, str) and value.startswith("[{"):
        value = parse_literal(value)
    messages = []
    for message in value if isinstance(value, list) else ():
        match message:
            case {"role": str(role), "content": content} | {"from": str(role), "value": content}:
                messages.append((role.lower(), content))
    return messages


def _get_text(content: Any) -> Any:
    if not isinstance(content, list):
        return content
    texts = (part.get("text") if isinstance(part, dict) else part for part in content)
    return "\n".join(text for text in texts if isinstance(text, str))


def _iterate_images(content: Any) -> Iterator[Any]:
    if isinstance(content, str):
        yield from _IMAGE_TAG.findall(content)
    for part in content if isinstance(content, list) else ():
        for key in ("image_url", "image", "url", "path") if isinstance(part, dict) else ():
            if image := part.get(key):
                yield image.get("url") if isinstance(image, dict) else image
