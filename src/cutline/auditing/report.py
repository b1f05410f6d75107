"""The reports of an audit: an HTML page and two CSV files."""

from collections import defaultdict
from collections.abc import Collection
from pathlib import Path

from cutline.auditing.findings import FINDING_KINDS, AuditResult, CaptionFit, Finding
from cutline.data.dataset import Dataset
from cutline.data.writers import write_rows
from cutline.reporting.html import encode_thumbnails, render_template
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.serialization import list_serialized_fields, serialize

_MAX_FINDINGS_PER_KIND = 60
_TABLE_KINDS = {"missing", "unreadable", "unmatched_row", "unmatched_picture", "class_imbalance"}
"""Kinds that have no image to show."""


def write_reports(
    result: AuditResult, dataset: Dataset, dropped_kinds: Collection[str], directory: Path
) -> None:
    for name, row_type, rows in (
        ("findings.csv", Finding, result.findings),
        ("caption_fit.csv", CaptionFit, result.fits),
    ):
        columns = [field.key for field in list_serialized_fields(row_type)]
        write_rows(directory / name, columns, map(serialize, rows))
    samples = {sample.name: sample for sample in dataset.items}
    findings_by_kind = {
        kind: [f for f in result.findings if f.kind == kind][:_MAX_FINDINGS_PER_KIND]
        for kind in result.counts
    }
    names = {
        name
        for kind in findings_by_kind.keys() - _TABLE_KINDS
        for finding in findings_by_kind[kind]
        for name in (finding.file_name, finding.other)
        if name in samples
    }
    thumbnails = encode_thumbnails(samples[name].path for name in names)
    page = render_template(
        "audit.html",
        result=result,
        dataset_name=dataset.source.resolve().name,
        findings_by_kind=findings_by_kind,
        descriptions=FINDING_KINDS,
        dropped_kinds={*dropped_kinds, "missing", "unreadable"},
        table_kinds=_TABLE_KINDS,
        thumbnails=defaultdict(str, {name: thumbnails[samples[name].path] for name in names}),
        captions=defaultdict(str, {name: "".join(samples[name].captions[:1]) for name in names}),
    )
    atomic_write_text(directory / "report.html", page)
