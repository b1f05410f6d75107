"""The scoring that `score` and `evaluate` share, once each caption is matched to its sample."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cutline.data.columns import bin_numeric_values
from cutline.data.dataset import Dataset, Reading, Sample, StrPath
from cutline.data.in_memory import DataSource
from cutline.data.loading import read_dataset
from cutline.data.names import normalize_name
from cutline.data.table_outputs import check_table_output
from cutline.data.writers import check_output_format, write_rows
from cutline.errors import CutlineError
from cutline.evaluation.bootstrap import (
    compute_corpus_scores,
    compute_interval,
    resample_scores,
    run_paired_test,
)
from cutline.evaluation.metrics.hash_index import Floats, Ints
from cutline.evaluation.metrics.health import compute_caption_health
from cutline.evaluation.metrics.language import is_probably_english
from cutline.evaluation.metrics.ptb_tokenizer import tokenize
from cutline.evaluation.metrics.references import (
    METRICS,
    NO_CIDER_MESSAGE,
    References,
    Statistics,
    build_mean_statistics,
    compute_scores,
)
from cutline.evaluation.results import FACT_PREFIX, ImageScores, Scores, Slice
from cutline.tokenization.facts import FactChecker
from cutline.utils.atomic_io import atomic_write_text
from cutline.utils.parameter_names import format_parameter
from cutline.utils.progress import logger
from cutline.utils.version import __version__

DEFAULT_RESAMPLE_COUNT = 1000
MAX_RESAMPLE_COUNT = 100_000


@dataclass(kw_only=True)
class Scorer:
    """The options that `score` documents. `resample_count` is its `samples`."""

    facts: Sequence[str]
    by: Sequence[str]
    pairs: bool
    frequencies: DataSource | None
    similarity: bool
    resample_count: int
    seed: int
    output: StrPath | None
    report: StrPath | None
    device: str
    reading: Reading

    def __post_init__(self) -> None:
        self.facts, self.by = (
            [columns] if isinstance(columns, str) else columns for columns in (self.facts, self.by)
        )
        if not 0 <= self.resample_count <= MAX_RESAMPLE_COUNT:
            raise CutlineError(
                f"{format_parameter('samples', self.resample_count)} must be from 0 to "
                f"{MAX_RESAMPLE_COUNT:,}."
            )
        if self.seed < 0:
            raise CutlineError(f"{format_parameter('seed', self.seed)} must be at least 0.")

    def check_outputs(self, overwrite: bool, *inputs: object) -> None:
        if self.output is not None:
            check_output_format(Path(self.output))
        for path in filter(None, (self.output, self.report)):
            check_table_output(Path(path), overwrite, [*inputs, self.frequencies])

    def check_columns(self, dataset: Dataset) -> None:
        for column in (*self.facts, *self.by):
            dataset.get_column(column)

    def score_captions(
        self,
        dataset: Dataset,
        samples: Sequence[Sample],
        captions: Sequence[str],
        *,
        training_caption_hashes: Collection[str],
        warnings: Sequence[str],
        missing: Sequence[str],
        extra: Sequence[str] = (),
        baseline_captions: Sequence[str] | None = None,
        input_columns: Sequence[str] = (),
    ) -> Scores:
        """Score one caption for each sample, log the warnings, and write the outputs.

        `dataset` has every split, because all of them define a fact's known values.
        """
        self.check_columns(dataset)
        # There is a row for each image, or with `pairs` a row for each reference.
        rows = [
            (image_index, row_references)
            for image_index, sample in enumerate(samples)
            for row_references in (zip(sample.captions) if self.pairs else [sample.captions])
        ]
        image_indices = np.array([image_index for image_index, _ in rows])
        references = self._index_references([row_references for _, row_references in rows])
        metrics = [
            name
            for name in METRICS
            if name != "cider" or len(samples) > 1 or self.frequencies is not None
        ]

        def compute_statistics(system_captions: Sequence[str]) -> Statistics:
            row_captions = [system_captions[image_index] for image_index, _ in rows]
            row_counts = np.bincount(image_indices)[image_indices, None]
            return references.compute_statistics(row_captions, None, metrics) | {
                name: build_mean_statistics(values[image_indices]) / row_counts
                for name, values in self._score_images(dataset, samples, system_captions).items()
            }

        statistics = compute_statistics(captions)
        scores, resampled, paired_tests = compute_corpus_scores(statistics), {}, {}
        if self.resample_count and len(samples) > 1:
            resampled = resample_scores(statistics, image_indices, self.resample_count, self.seed)
        if baseline_captions is not None:
            if not resampled:
                raise CutlineError(
                    f"{format_parameter('against')} requires two or more images, and "
                    f"{format_parameter('samples')} above 0."
                )
            baseline = compute_statistics(baseline_captions)
            baseline_resampled = resample_scores(
                baseline, image_indices, self.resample_count, self.seed
            )
            paired_tests = {
                name: run_paired_test(
                    scores[name], value, resampled[name], baseline_resampled[name]
                )
                for name, value in compute_corpus_scores(baseline).items()
            }

        warnings = list(warnings)
        if "cider" not in scores:
            warnings.append(f"{NO_CIDER_MESSAGE} Pass one as {format_parameter('frequencies')}.")
        if not is_probably_english(references.tokens):
            warnings.append(
                "The references do not appear to be English. METEOR's stems, synonyms and "
                "paraphrases, and the detection of dangling endings, are for English only."
            )
        fact_names = {column: FACT_PREFIX + column for column in self.facts}
        result = Scores(
            pictures=len(samples),
            scores={
                **{
                    name: value for name, value in scores.items() if name not in fact_names.values()
                },
                "cider": scores.get("cider"),
            },
            facts={column: scores[name] for column, name in fact_names.items()},
            fact_pictures={
                column: round(statistics[name][:, 1].sum()) for column, name in fact_names.items()
            },
            intervals={name: compute_interval(resampled[name]) for name in scores if resampled},
            against=paired_tests,
            slices={
                column: _score_slices(
                    dataset.get_column(column, samples), statistics, image_indices
                )
                for column in self.by
            },
            health=compute_caption_health(
                captions, list(map(tokenize, captions)), references.tokens, training_caption_hashes
            ),
            signature=self._format_signature(samples, references),
            warnings=warnings,
            missing=list(missing),
            extra=list(extra),
            input_columns=list(input_columns),
            input_facts=[
                fact
                for fact in self.facts
                if normalize_name(fact) in map(normalize_name, input_columns)
            ],
            per_picture=[
                ImageScores(samples[index].name, captions[index], row_references, row_scores)
                for (index, row_references), row_scores in zip(
                    rows, _score_rows(statistics), strict=True
                )
            ],
        )
        for warning in warnings:
            logger.warning("%s", warning)
        self._write_outputs(result, samples)
        return result

    def _index_references(self, references: Sequence[Sequence[str]]) -> References:
        if self.frequencies is None:
            return References(references)
        samples = read_dataset(self.frequencies, find_pictures=False).items
        frequency_source = References([sample.captions for sample in samples if sample.captions])
        return References(references, frequency_source.frequencies)

    def _score_images(
        self, dataset: Dataset, samples: Sequence[Sample], captions: Sequence[str]
    ) -> dict[str, Floats]:
        """The metrics that have one value for each image, even with `pairs`."""
        scores = {}
        if self.similarity:
            from cutline.evaluation.image_text_similarity import compute_similarities

            scores["siglip_similarity"] = compute_similarities(
                samples, captions, self.device, self.reading
            )
        for column in self.facts:
            checker = FactChecker(dataset.get_column(column))
            cells, references = dataset.get_column(column, samples), (s.captions for s in samples)
            outcomes = list(map(checker.is_correct, captions, cells, references))
            if set(outcomes) == {None}:
                raise CutlineError(f"No scored image has a value in column '{column}'.")
            scores[FACT_PREFIX + column] = np.array(outcomes, np.float64)
        return scores

    def _format_signature(self, samples: Sequence[Sample], references: References) -> str:
        counts = {len(sample.captions) for sample in samples}
        frequency_source = "own" if self.frequencies is None else "stored"
        settings = {
            "cutline": __version__,
            "pictures": len(samples),
            "refs": "pairs" if self.pairs else min(counts) if len(counts) == 1 else "varied",
            "tokens": "ptb-lower",
            "bleu": "closest",
            "meteor": "1.5-en-norm",
            "cider": "d",
            "frequencies": f"{frequency_source}-{references.frequencies.image_count}",
            "samples": self.resample_count,
            "seed": self.seed,
        }
        return "|".join(f"{name}:{value}" for name, value in settings.items())

    def _write_outputs(self, result: Scores, samples: Sequence[Sample]) -> None:
        if self.output is not None:
            rows = [
                {"file_name": row.file_name, "caption": row.caption, "reference": row.references[0]}
                | row.scores
                for row in result.per_picture
            ]
            write_rows(
                Path(self.output),
                ["file_name", "caption", *["reference"] * self.pairs, *result.measures],
                rows,
            )
        if self.report is not None:
            from cutline.evaluation.report import render_scores_report

            atomic_write_text(
                Path(self.report),
                render_scores_report(result, {sample.name: sample.path for sample in samples}),
            )


def _score_rows(statistics: Statistics) -> list[dict[str, float | None]]:
    """Each row's sentence-level scores, with None for an undefined one."""
    scores = compute_scores(statistics)
    table = np.column_stack(list(scores.values()))
    rows = np.where(np.isnan(table), np.array(None), table).tolist()
    return [dict(zip(scores, row, strict=True)) for row in rows]


def _score_slices(
    cells: list[str], statistics: Statistics, image_indices: Ints
) -> dict[str, Slice]:
    """The scores for each value of a column, largest slice first. `cells` is per image."""
    values, rows_by_value = bin_numeric_values(cells), defaultdict(list)
    for row, image_index in enumerate(image_indices.tolist()):
        rows_by_value[values[image_index]].append(row)
    slices = {
        value: Slice(
            len(set(image_indices[rows].tolist())),
            compute_corpus_scores(statistics, np.array(rows)),
        )
        for value, rows in rows_by_value.items()
    }
    return dict(sorted(slices.items(), key=lambda entry: (-entry[1].pictures, entry[0])))
