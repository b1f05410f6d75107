"""Per-field caption accuracy on cards and on synthetic labels, with and without OCR.

A model that is already in the work directory is not trained again.
"""

import argparse
import json
import re
import shutil
import string
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import mean

from harness import add_parts_argument, measure_cutline, print_metrics, run_parts
from synthetic_labels import CAPTION_TEMPLATE, DESCRIPTION_TEMPLATE, write_labels

import cutline
from cutline.tokenization.copy_vocabulary import split_words

CARD_FIELD_PATTERNS = {
    "name": r"card named (.*?)(?: with \d+ HP|\.$)",
    "hp": r" with (\d+) HP",
    "type": r"(\w+) Pokémon card named",
}
CARD_RUNS = {
    "cards": (),
    "cards-no-ocr": ("--set", "text=never"),
    "cards-vit-gpt2": ("--recipe", "vit-gpt2", "--set", "epochs=2", "--set", "batch_captions=8"),
}
LABEL_RUNS = {
    "labels": (CAPTION_TEMPLATE, "caption", ()),
    "labels-no-ocr": (CAPTION_TEMPLATE, "caption", ("--set", "text=never")),
    "labels-long": (DESCRIPTION_TEMPLATE, "description", ()),
}


def compile_template(template):
    """Return a regular expression with a named group for each field of a format string."""
    return re.compile(
        "".join(
            re.escape(literal) + (f"(?P<{field}>.*?)" if field else "")
            for literal, field, _, _ in string.Formatter().parse(template)
        )
    )


def extract_field(pattern, caption):
    match = re.search(pattern, caption)
    return match and match[1]


def train_and_caption(name, data, work, train_flags, dataset_flags=()):
    """Return the test split's captions by file name.

    Captioning always starts with an empty cache, and so does the training run named `cards`.
    """
    model, cache = work / name, work / "empty-cache"
    if not model.exists():
        shutil.rmtree(cache, ignore_errors=True)
        is_cold = name == "cards"
        flags = "-o", model, *dataset_flags, *train_flags
        run = measure_cutline("train", data, *flags, cache=cache if is_cold else None)
        print_metrics(
            f"{name} training", seconds=run.seconds, megabytes=run.peak_megabytes, cold=is_cold
        )
    shutil.rmtree(cache, ignore_errors=True)
    flags = "-m", model, "--split", "test", "--json", *dataset_flags
    run = measure_cutline("caption", data, *flags, cache=cache)
    hypotheses = {row["file_name"]: row["caption"] for row in json.loads(run.stdout)["captions"]}
    print_metrics(f"{name} captioning", images_per_second=len(hypotheses) / run.seconds)
    return hypotheses


def score_card_fields(hypotheses, samples, training_names=()):
    """Return each field's accuracy, and the number of references that state the field."""
    outcomes = defaultdict(list)
    for sample in samples:
        hypothesis, reference = hypotheses[sample.name], sample.captions[0]
        outcomes["exact match"].append(hypothesis == reference)
        for field, pattern in CARD_FIELD_PATTERNS.items():
            if extract_field(pattern, reference):
                outcomes[field].append(extract_field(pattern, hypothesis) == sample.columns[field])
        if training_names and sample.columns["name"] not in training_names:
            outcomes["unseen name"].append(outcomes["name"][-1])
    return {field: [mean(values), len(values)] for field, values in outcomes.items()}


def benchmark_cards(name, arguments):
    hypotheses = train_and_caption(name, arguments.data, arguments.work, CARD_RUNS[name])
    cards = cutline.read_dataset(arguments.data)
    training_names = {sample.columns["name"] for sample in cards.select_split("train").items}
    samples = cards.select_split("test").items
    print_metrics(name, **score_card_fields(hypotheses, samples, training_names))


def benchmark_labels(name, arguments):
    if not (data := arguments.work / "synthetic-labels").exists():
        write_labels(data)
    template, column, train_flags = LABEL_RUNS[name]
    dataset_flags = "--caption-column", column
    hypotheses = train_and_caption(name, data, arguments.work, train_flags, dataset_flags)
    dataset = cutline.read_dataset(data, cutline.Reading(caption_column=column))
    pattern, outcomes, exact_matches, lengths = (
        compile_template(template),
        defaultdict(list),
        [],
        [],
    )
    for sample in dataset.select_split("test").items:
        hypothesis, reference = hypotheses[sample.name], sample.captions[0]
        lengths.append(len(split_words(reference)))
        exact_matches.append(hypothesis == reference)
        # If a caption does not match the template, all its fields count as wrong.
        predicted = pattern.fullmatch(hypothesis)
        for field, expected in pattern.fullmatch(reference).groupdict().items():
            outcomes[field].append(bool(predicted) and predicted[field] == expected)
    print_metrics(
        name,
        all_fields=mean(outcome for values in outcomes.values() for outcome in values),
        exact_match=mean(exact_matches),
        tokens=[min(lengths), max(lengths)],
        **{field: mean(values) for field, values in outcomes.items()},
    )


PARTS = {name: partial(benchmark_cards, name) for name in CARD_RUNS} | {
    name: partial(benchmark_labels, name) for name in LABEL_RUNS
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the cards directory")
    parser.add_argument("work", type=Path, help="a directory for the labels and the models")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
