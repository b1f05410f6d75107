"""Write the HTML report of an inspection, and its plots as SVG files."""

import re
from collections.abc import Mapping, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np

from cutline.data.dataset import Sample
from cutline.evaluation.clustering import sample_indices
from cutline.features.similarity import Vectors
from cutline.inspection.cluster_labels import label_clusters
from cutline.inspection.results import InspectionResult, ModelInspection
from cutline.inspection.scatter_plot import (
    Coloring,
    color_by_cluster,
    color_by_column,
    project_pca,
    project_umap,
    scale_to_unit_square,
)
from cutline.models.model_directory import REPORT_FILE
from cutline.reporting.html import encode_thumbnails, render_template

_MAX_PLOTTED_IMAGES, _MAX_COLOR_COLUMNS, _MAX_CAPTION_LENGTH = 1000, 30, 400
_GALLERY_MEMBER_COUNT, _NEIGHBOR_COUNT = 7, 6
_THUMBNAIL_SIZE, _PREVIEW_SIZE = 128, 420


def write_report(
    directory: Path,
    result: InspectionResult,
    samples: Sequence[Sample],
    columns: Mapping[str, Sequence[str]],
    use_umap: bool,
) -> None:
    plotted = sample_indices(len(samples), _MAX_PLOTTED_IMAGES).tolist()
    galleries = [_select_gallery(model) for model in result.models]
    query_neighbors = [
        [neighbor.index for neighbor in neighbors]
        for model in result.models
        for neighbors in model.neighbours.values()
    ]
    displayed = list(dict.fromkeys(chain(plotted, *chain(*galleries), *query_neighbors)))
    column_colorings = [
        color_by_column(name, [values[index] for index in plotted])
        for name, values in islice(columns.items(), _MAX_COLOR_COLUMNS)
    ]
    captions = [sample.captions for sample in samples]
    projection, project = ("UMAP", project_umap) if use_umap else ("PCA", project_pca)
    panels = [  # one per model, side by side
        {
            "model": model,
            "gallery": gallery,
            "labels": label_clusters(model.found.labels.tolist(), captions, columns),
            "projection": projection,
            "plotted_indices": plotted,
            "points": scale_to_unit_square(project(model.vectors[plotted])).tolist(),
            "colorings": [
                color_by_cluster(model.found.labels[plotted].tolist(), model.found.k),
                *column_colorings,
            ],
            "neighbors": _find_plotted_neighbors(model.vectors, displayed, len(plotted)),
        }
        for model, gallery in zip(result.models, galleries, strict=True)
    ]
    thumbnails = encode_thumbnails((samples[index].path for index in displayed), _THUMBNAIL_SIZE)
    images = {
        index: {
            "name": samples[index].name,
            "caption": "".join(samples[index].captions[:1])[:_MAX_CAPTION_LENGTH],
            "source": thumbnails[samples[index].path],
        }
        for index in displayed
    }
    query_paths = {name: Path(name) for name in result.models[0].neighbours}
    attention_paths = [
        attention.sample.path for model in result.models for attention in model.attention_maps
    ]
    html = render_template(
        "inspection.html",
        result=result,
        panels=panels,
        images=images,
        query_paths=query_paths,
        previews=encode_thumbnails([*attention_paths, *query_paths.values()], _PREVIEW_SIZE),
    )
    (directory / REPORT_FILE).write_text(html, "utf-8", "backslashreplace")
    _write_plots(directory / "plots", panels)


def _write_plots(directory: Path, panels: list[dict[str, Any]]) -> None:
    """Write the silhouette curve, and a scatter plot by cluster and by each scored column."""
    directory.mkdir()
    for panel, prefix in zip(panels, ("", "against-"), strict=False):
        plots: dict[str, Coloring | None] = {"silhouette": None}
        for coloring in panel["colorings"][: 1 + len(panel["model"].found.by)]:
            name = "map-by-" + re.sub(r"\W+", "-", coloring.name.casefold())[:60]
            plots[f"{name}-{len(plots)}" if name in plots else name] = coloring
        for name in plots:
            svg = render_template("plot.svg", panel=panel, coloring=plots[name])
            svg = re.sub(r"[\x00-\x08\x0b-\x1f]", " ", svg)  # XML forbids control characters
            (directory / f"{prefix}{name}.svg").write_text(svg, "utf-8", "backslashreplace")


def _select_gallery(model: ModelInspection) -> list[list[int]]:
    """For each cluster, return its medoid and then members at evenly spaced distance ranks."""
    gallery = []
    for label, medoid in enumerate(model.found.medoid_indices):
        members = np.setdiff1d(np.flatnonzero(model.found.labels == label), [medoid])
        members = members[np.argsort(-(model.vectors[members] @ model.vectors[medoid]))]
        ranks = np.linspace(0, len(members) - 1, min(_GALLERY_MEMBER_COUNT, len(members)))
        gallery.append([medoid, *members[ranks.round().astype(int)].tolist()])
    return gallery


def _find_plotted_neighbors(
    vectors: Vectors, indices: list[int], plotted_count: int
) -> dict[int, list[int]]:
    """Map each of `indices` to its nearest neighbors among the first `plotted_count` of them."""
    similarities = vectors[indices] @ vectors[indices[:plotted_count]].T
    np.fill_diagonal(similarities, -np.inf)
    nearest = np.argsort(-similarities)[:, : min(_NEIGHBOR_COUNT, plotted_count - 1)]
    return dict(zip(indices, np.take(indices, nearest).tolist(), strict=True))
