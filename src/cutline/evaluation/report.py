"""The HTML report of `score` and `evaluate`."""

from collections.abc import Mapping
from pathlib import Path

from cutline.evaluation.results import FACT_PREFIX, Scores
from cutline.reporting.html import encode_thumbnails, render_template

_MAX_ROWS = 1000


def render_scores_report(result: Scores, paths: Mapping[str, Path]) -> str:
    """List the images, lowest score first. Above `_MAX_ROWS`, those in the middle are omitted."""
    sort_metric = "meteor" if result.scores["cider"] is None else "cider"
    rows = sorted(result.per_picture, key=lambda row: row.scores[sort_metric] or 0)
    if len(rows) > _MAX_ROWS:
        rows = rows[: _MAX_ROWS * 9 // 10] + rows[-_MAX_ROWS // 10 :]
    return render_template(
        "scores.html",
        result=result,
        rows=rows,
        paths=paths,
        thumbnails=encode_thumbnails(paths[row.file_name] for row in rows),
        columns=[name for name in rows[0].scores if name not in ("bleu_1", "bleu_2", "bleu_3")],
        sort_metric=sort_metric,
        input_measures=[FACT_PREFIX + column for column in result.input_facts],
    )
