"""Reading the files that list each split's images, such as `train.txt` or `splits.json`."""

import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from cutline.data.dataset import Reading, normalize_split_name
from cutline.data.directories import FileTree, is_image_name
from cutline.data.formats.record import Annotations
from cutline.data.formats.registry import read_annotation_file
from cutline.data.names import get_basename
from cutline.data.split_rule import SplitLists, find_split_word
from cutline.data.tables.text import read_text, split_lines
from cutline.errors import CutlineError

_SPLIT_TABLE_NAME = re.compile(r"(.*[\W_])?splits?\.(json|jsonl|csv|tsv)", re.IGNORECASE)
_TWO_SPLITS = re.compile(r"train[\W_]?(val|test)", re.IGNORECASE)


def is_split_list_name(name: str) -> bool:
    basename = get_basename(name)
    return basename.lower().endswith((".txt", ".lst")) and find_split_word(basename) is not None


def read_split_lists(
    tree: FileTree, names: Iterable[str], tables: Sequence[Annotations], reading: Reading
) -> SplitLists:
    """Read the lists among the files `names`. `tables` are files already read, with no captions."""
    split_lists, tables, list_names = SplitLists(), list(tables), []
    for name in names:
        if is_split_list_name(name) and not _TWO_SPLITS.search(get_basename(name)):
            list_names.append(name)
        elif _SPLIT_TABLE_NAME.fullmatch(get_basename(name)) and all(
            table.name != name for table in tables
        ):
            tree.fetch_files([name])
            with suppress(CutlineError, OSError):  # it holds ratios or other settings
                tables.append(read_annotation_file(tree.get_source_path(name), Reading()))
    tree.fetch_files(list_names)
    for name in list_names:
        with suppress(CutlineError, OSError):
            lines = split_lines(read_text(tree.get_source_path(name), reading.encoding))
            entries = [entry for line in lines if (entry := line.strip().strip('",;'))]
            if all(is_image_name(entry) or len(entry.split()) == 1 for entry in entries[1:10]):
                split_lists.add_names(entries, find_split_word(get_basename(name)) or "")
    for table in tables:
        file_split = find_split_word(table.path.name) if table.format_name == "table" else None
        for record in table.records if not table.has_captions else ():
            if split := record.split or file_split:
                split_lists.add_names([str(record.image)], normalize_split_name(split))
    return split_lists
