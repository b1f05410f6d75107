"""The time and peak memory of `read_dataset`, on large generated tables and on real datasets.

Each reading runs in a new process. To compare with another version, pass its `src` directory as
`--baseline`. The images are empty files, because reading a dataset decodes none.
"""

import argparse
import csv
import json
import statistics
import sys
from pathlib import Path

from harness import add_parts_argument, measure_command, print_metrics, run_parts

_READING_SCRIPT = """import json, sys, time
sys.path[:0] = sys.argv[2:]
import chardet
from cutline import read_dataset
start_time = time.process_time()
dataset = read_dataset(sys.argv[1])
print(json.dumps({"cpu_seconds": time.process_time() - start_time, "images": len(dataset)}))"""
_COLUMNS = ("file_name", "caption", "split", "brand")
_MAX_FILES_PER_DIRECTORY = 10_000


def iterate_rows(row_count, captions_per_image=1, prefix=""):
    for index in range(row_count):
        number = index // captions_per_image
        name = f"{prefix}{number // _MAX_FILES_PER_DIRECTORY:03}/{number:07}.jpg"
        caption = f"A café table, number {index}, with two cups beside an open window."
        yield name, caption, "train" if number % 10 else "test", f"brand {number % 200}"


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(_COLUMNS)
        writer.writerows(rows)


def write_jsonl(path, rows):
    with path.open("w", encoding="utf-8") as file:
        file.writelines(json.dumps(dict(zip(_COLUMNS, row, strict=True))) + "\n" for row in rows)


def write_parquet(path, rows):
    import pyarrow.parquet

    columns = dict(zip(_COLUMNS, zip(*rows, strict=True), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), path)


# The writer, the number of captions for each image, and the prefix of each image's name.
TABLES = {
    "one-caption.csv": (write_csv, 1, ""),
    "one-caption.jsonl": (write_jsonl, 1, ""),
    "one-caption.parquet": (write_parquet, 1, ""),
    "five-captions.csv": (write_csv, 5, ""),
    "urls.csv": (write_csv, 1, "https://images.example/"),
}


def create_images(directory, count):
    if not (marker := directory / f".{count}-images").exists():
        for index, (name, *_) in enumerate(iterate_rows(count)):
            if index % _MAX_FILES_PER_DIRECTORY == 0:
                (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).touch()
        marker.touch()


def print_reading_cost(path, arguments):
    """Alternate between the versions, so that a change in the machine's load affects both."""
    versions = {"cutline": []} | ({"baseline": [arguments.baseline]} if arguments.baseline else {})
    runs = {name: [] for name in versions}
    for _ in range(arguments.repeats):
        for name, source_directory in versions.items():
            command = (sys.executable, "-c", _READING_SCRIPT, path, *source_directory)
            runs[name].append(measure_command(*command, cache=arguments.work / "cache"))
    for name, measurements in runs.items():
        print_metrics(
            f"{name}, {path.name}",
            images=measurements[0].json["images"],
            cpu_seconds=statistics.median(run.json["cpu_seconds"] for run in measurements),
            peak_megabytes=max(run.peak_megabytes for run in measurements),
        )


def measure_tables(arguments):
    directory = arguments.work / f"{arguments.rows}-rows"
    create_images(directory, arguments.rows)
    for name in arguments.tables:
        write_table, captions_per_image, prefix = TABLES[name]
        path = (arguments.work / f"{arguments.rows}-urls" if prefix else directory) / name
        if not path.exists():
            path.parent.mkdir(exist_ok=True)
            write_table(path, iterate_rows(arguments.rows, captions_per_image, prefix))
        print_reading_cost(path, arguments)


def measure_datasets(arguments):
    for name in ("flickr8k", "cards", "footwear"):
        print_reading_cost(arguments.data / name, arguments)


PARTS = {"tables": measure_tables, "datasets": measure_datasets}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of datasets")
    parser.add_argument("work", type=Path, help="a directory for the generated files")
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--tables", nargs="+", choices=TABLES, default=list(TABLES))
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--baseline", type=Path, help="the src directory of another version")
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
