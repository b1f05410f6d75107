"""The one line that says what was read: the files, the columns and the counts by split."""

from collections import Counter
from collections.abc import Sequence

from cutline.data.dataset import SPLITS, Dataset
from cutline.data.formats.record import Annotations
from cutline.errors import format_truncated_list
from cutline.utils.parameter_names import format_parameter


def format_summary(
    source_name: str, dataset: Dataset, tables: Sequence[Annotations], notes: Sequence[str]
) -> str:
    def join_distinct(values: Sequence[Sequence[str]]) -> str:
        return format_truncated_list(
            list(dict.fromkeys(name for names in values for name in names))
        )

    file_names = [table.name for table in tables if table.name]
    files = f"{format_truncated_list(file_names, 3)} in " if file_names else ""
    details = [join_distinct([[table.format_name] for table in tables])]
    if columns := join_distinct([table.image_columns for table in tables]):
        details.append(f"image column: {columns}")
    if columns := join_distinct([table.caption_columns for table in tables]):
        details.append(f"caption column: {columns}")
    elif columns := join_distinct([table.text_columns for table in tables]):
        details.append(
            f"no caption column; {format_parameter('caption_column')} can name {columns}"
        )
    details += [*notes, *filter(None, [join_distinct([table.notes for table in tables])])]

    split_counts = Counter(sample.split for sample in dataset.items)
    names = sorted(filter(None, split_counts), key=lambda name: ((*SPLITS, name).index(name), name))
    splits = [f"{name} {split_counts[name]:,}" for name in names]
    if splits and split_counts[None]:
        splits.append(f"no split {split_counts[None]:,}")
    caption_count = sum(len(sample.captions) for sample in dataset.items)
    counts = f"{format_count(len(dataset), 'image')}, {format_count(caption_count, 'caption')}"
    split_text = format_truncated_list(splits, 8) or "no splits"
    return f"Read {files}{source_name} ({'; '.join(details)}): {counts}; {split_text}."


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
