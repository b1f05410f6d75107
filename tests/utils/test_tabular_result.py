import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import cutline
from cutline.auditing.findings import AuditResult, Finding
from cutline.utils.tabular_result import TabularResult


@dataclass
class HistoryResult(TabularResult):
    _rows_field = "history"
    history: list[dict]


def create_audit_result(findings):
    return AuditResult(Path("clean"), 9, 8, {"train": 8}, {}, findings, [])


def test_nested_and_missing_keys_become_columns():
    result = HistoryResult([{"train": {"loss": 2}}, {"train": {"loss": 1.5}, "reward": 3}])
    assert result.to_polars().to_dict(as_series=False) == {
        "train.loss": [2, 1.5],
        "reward": [None, 3],
    }
    assert result.to_pandas()["train.loss"].tolist() == [2, 1.5]


def test_result_without_rows_keeps_its_columns():
    expected = create_audit_result([Finding("tiny", "a.jpg")]).to_polars().columns
    assert list(create_audit_result([]).to_pandas().columns) == expected


def test_display_is_escaped_and_bounded():
    findings = [Finding("tiny", f"<img>{index}.jpg", "x" * 9999) for index in range(1000)]
    markup = create_audit_result(findings)._repr_html_()
    assert "&lt;img&gt;9.jpg" in markup
    assert "train: 8" in markup
    assert "<img>" not in markup
    assert len(markup) < 10_000


def test_scores_have_a_column_for_each_metric():
    result = cutline.score(["a dog runs", "a cat"], [["A dog runs."], ["Two birds.", "Birds."]])
    rows = result.to_pandas().to_dict("records")
    assert [row["rouge_l"] for row in rows] == [1, 0]
    assert rows[1]["references"] == ["Two birds.", "Birds."]
    assert "0.5000 (0.0000 to 1.0000)" in result._repr_html_()


def test_missing_library_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "polars", None)
    with pytest.raises(cutline.CutlineError, match="pip install polars"):
        HistoryResult([]).to_polars()
