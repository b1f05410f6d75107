"""Reader for images with no table: captions in sidecar files, and labels in directory names."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from cutline.data.cells import is_text
from cutline.data.dataset import Reading
from cutline.data.directories import FileTree
from cutline.data.formats.record import Annotations, Record
from cutline.data.formats.table import read_rows
from cutline.data.names import get_directory
from cutline.data.split_rule import classify_directories
from cutline.data.tables import Table, TableFile, format_cell, read_text

_SENTENCE_END = re.compile(r"""[^\s][.!?。！？]["'”)*]*$""")
_SENTENCE_BREAK = re.compile(r"\w\w[.!?][\"'”)]? +[^\W\da-z]|[。！？]\w")
_MARKUP = re.compile(r"#+ |[-*•] |\*\*")
_IMAGE_COLUMN = "\0image"
_MAX_COLUMN_LENGTH = 10_000


def read_image_directory(
    tree: FileTree, images: Sequence[str], sidecars: Mapping[str, str], reading: Reading
) -> Annotations:
    """`sidecars` maps each image that has a caption file to it."""
    roles = classify_directories(map(get_directory, images))
    uses_labels = (reading.caption_column or "").casefold() == "label"
    tree.fetch_files(sidecars.values())
    texts = {
        image: read_text(tree.get_source_path(name), reading.encoding)
        for image, name in sidecars.items()
    }
    captions, records = _split_captions(texts), []
    for name in images:
        role = roles[get_directory(name)]
        records.append(
            Record(
                name,
                (role.label,)
                if role.label and uses_labels
                else captions.get(name, ("",) * bool(texts)),
                tree.format_source_path(sidecars.get(name, name)),
                {"label": role.label} if role.label else {},
            )
        )
    format_name = (
        f"images and {len(set(sidecars.values())):,} caption files" if sidecars else "images"
    )
    annotations = Annotations(tree.root, records, format_name)
    annotations.caption_columns = ["label"] if uses_labels else []
    annotations.directory_splits = {directory: role.split for directory, role in roles.items()}
    return annotations


def read_json_sidecars(
    tree: FileTree, directory: Annotations, sidecars: Mapping[str, str], reading: Reading
) -> Annotations | None:
    """Add the fields of each image's `a.json` to `directory`. None if they hold no captions."""
    tree.fetch_files(sidecars.values())
    rows = []
    for record in directory.records:
        name = sidecars.get(str(record.image))
        content = name and TableFile(tree.get_source_path(name), encoding=reading.encoding).json
        fields = (
            content
            if isinstance(content, dict)
            else {"caption": content}
            if is_text(content)
            else {}
        )
        short_fields = {
            key: value
            for key, value in fields.items()
            if "caption" in key or len(str(value)) <= _MAX_COLUMN_LENGTH
        }
        rows.append({**record.columns, **short_fields, _IMAGE_COLUMN: record.image})
    table = Table.from_rows(tree.root, rows)
    annotations = read_rows(table, replace(reading, picture_column=_IMAGE_COLUMN))
    if not annotations.has_captions:
        return None
    for record in annotations.records:
        record.source_location = str(
            tree.get_source_path(sidecars.get(name := str(record.image), name))
        )
    return replace(
        directory,
        records=annotations.records,
        format_name=f"images and {len(sidecars):,} JSON files",
        caption_columns=annotations.caption_columns,
    )


def _split_captions(texts: Mapping[str, str]) -> dict[str, tuple[str, ...]]:
    """Each line is a caption, unless the file is prose, as half of the multi-line files are."""
    lines = {
        name: text.replace("\r\r\n", "\n").strip().splitlines() for name, text in texts.items()
    }
    filled_lines = {name: tuple(filter(None, map(format_cell, lines[name]))) for name in texts}
    multiline = [name for name in texts if len(filled_lines[name]) > 1]
    has_blank_line = {name for name in multiline if len(filled_lines[name]) < len(lines[name])}
    prose = {name for name in multiline if _is_prose(filled_lines[name], name in has_blank_line)}
    paragraphs = {
        name for name in has_blank_line if any(map(_SENTENCE_END.search, filled_lines[name]))
    }
    if len(prose | paragraphs) * 2 >= len(multiline):
        prose = set(multiline)
    return {
        name: ("\n".join(map(format_cell, lines[name])),)
        if name in prose
        else filled_lines[name] or ("",)
        for name in texts
    }


def _is_prose(lines: Sequence[str], has_blank_line: bool) -> bool:
    """Whether `lines` are paragraphs, a heading or sentence with a list, or wrapped sentences."""
    if has_blank_line and any(map(_SENTENCE_BREAK.search, lines)):
        return True
    if any(map(_MARKUP.match, lines)) and not all(map(_MARKUP.match, lines[:2])):
        return True
    is_wrapped = (
        not _SENTENCE_END.search(lines[0])
        and len(lines[0]) >= 50
        and lines[0][-1] != "."
        and lines[1][0].islower()
    )
    return is_wrapped and lines[0][0].isupper() and bool(_SENTENCE_END.search(lines[-1]))
