"""What input columns gain and cost, and how well the review flags find wrong captions."""

import argparse
import statistics
import time
from dataclasses import replace
from pathlib import Path

from harness import add_parts_argument, print_metrics, run_parts
from sklearn.metrics import roc_auc_score

import cutline
from cutline.tokenization.facts import FactChecker


def train_model(arguments, name, **options):
    """Reuse the model of an earlier run in the same work directory."""
    if not (model := arguments.work / name).exists():
        result = cutline.train(arguments.data, model, **{"limit": arguments.limit} | options)
        print_metrics(name, seconds=result.seconds, validation=result.verdict.score)
    return model


def read_test_split(arguments):
    return cutline.read_dataset(arguments.data).select_split("test")


def caption_samples(model, samples):
    """Caption from cached features, with no column that the model does not take as input."""
    from cutline.inference.model import ImageWithColumns

    model = cutline.load(model)
    inputs = [
        ImageWithColumns(sample.path, {name: sample.columns[name] for name in model.input_columns})
        for sample in samples
    ]
    return list(model.stream_cached_captions(inputs, model.create_generation_config()))


def score_captions(captions, dataset, facts):
    predictions = {
        sample.name: str(text) for sample, text in zip(dataset.items, captions, strict=True)
    }
    return cutline.score(predictions, dataset, facts=facts, samples=0).measures


def benchmark_quality(arguments):
    test, columns = read_test_split(arguments), arguments.columns
    joined = [" ".join(sample.columns[name] for name in columns) for sample in test.items]
    baseline = score_captions(joined, test, ())["cider"]
    print_metrics("joined columns", cider=baseline)
    visible_columns = [name for name in columns if name != arguments.visible_column]
    for name, options in {
        "all-columns": {"input_columns": columns},
        "few-images": {"input_columns": columns, "limit": arguments.few_images},
        "without-visible-column": {"input_columns": visible_columns},
        "image-only": {"image_only": True},
    }.items():
        captions = caption_samples(train_model(arguments, name, **options), test.items)
        scores = score_captions(captions, test, columns)
        facts = {key: value for key, value in scores.items() if key.startswith("fact")}
        ratio = scores["cider"] / baseline
        print_metrics(name, cider=scores["cider"], ratio=ratio, **facts, samples=captions[:6])
    values = [f"Zq{index}x & d'Or" for index in range(len(test))]
    unseen = [
        replace(sample, columns={**sample.columns, columns[0]: value})
        for sample, value in zip(test.items, values, strict=True)
    ]
    captions = caption_samples(arguments.work / "all-columns", unseen)
    copied = statistics.fmean(value in text for value, text in zip(values, captions, strict=True))
    print_metrics(f"unseen {columns[0]}", copied=copied)


def benchmark_flags(arguments):
    """A fact is wrong if the reference states the row's value and the caption does not."""
    model, test = train_model(arguments, "image-only", image_only=True), read_test_split(arguments)
    captions, labels = caption_samples(model, test.items), {}
    for column in arguments.columns:
        checker = FactChecker(cutline.read_dataset(arguments.data).get_column(column))
        labels[column] = [
            checker.is_correct(caption, cell, sample.captions) is False
            and bool(checker.is_correct(sample.captions[0], cell, sample.captions))
            for sample, caption, cell in zip(
                test.items, captions, test.get_column(column), strict=True
            )
        ]
    labels["any"] = list(map(any, zip(*labels.values(), strict=True)))
    risks = [caption.error_probability for caption in captions]
    doubts = [-caption.confidence for caption in captions]
    for name, is_wrong in labels.items():
        if 0 < sum(is_wrong) < len(is_wrong):
            print_metrics(
                f"wrong {name}",
                fraction=statistics.fmean(is_wrong),
                auroc=roc_auc_score(is_wrong, risks),
                confidence_auroc=roc_auc_score(is_wrong, doubts),
            )
    print_metrics("calibration", mean_error_probability=statistics.fmean(risks))
    others = {path.name: cutline.read_dataset(path).items[:200] for path in arguments.other_data}
    for name, samples in {"test": test.items, **others}.items():
        reasons = [caption.review_reasons for caption in caption_samples(model, samples)]
        fraction = statistics.fmean("unfamiliar_image" in codes for codes in reasons)
        print_metrics(f"unfamiliar in {name}", fraction=fraction)


def benchmark_speed(arguments):
    """The median CPU time of alternating runs, from the image files."""
    test = read_test_split(arguments)
    dataset, durations = test.with_items(test.items[:32]), {"all-columns": [], "image-only": []}
    models = {name: cutline.load(arguments.work / name) for name in durations}
    for _ in range(3):
        for name, model in models.items():
            start_time = time.process_time()
            cutline.caption(dataset, model)
            durations[name].append((time.process_time() - start_time) / len(dataset))
    seconds = {name: statistics.median(values) for name, values in durations.items()}
    print_metrics("captioning", **seconds, ratio=seconds["all-columns"] / seconds["image-only"])


PARTS = {"quality": benchmark_quality, "flags": benchmark_flags, "speed": benchmark_speed}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a dataset with a test split")
    parser.add_argument("work", type=Path, help="a directory for the models")
    parser.add_argument("--columns", nargs="+", required=True, help="in the order of a caption")
    parser.add_argument("--visible-column", help="a column that the image shows, such as a color")
    parser.add_argument("--other-data", nargs="*", type=Path, default=[], help="other subjects")
    parser.add_argument("--limit", type=int, help="the number of training images")
    parser.add_argument("--few-images", type=int, default=200)
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
