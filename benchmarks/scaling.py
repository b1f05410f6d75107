"""Time and memory of every command, its Python function and the server, by dataset size."""

import argparse
import contextlib
import logging
import operator
import os
import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3
from harness import (
    RSS_UNITS_PER_MEGABYTE,
    measure_cutline,
    measure_seconds,
    print_machine_info,
    print_metrics,
    start_server,
)
from synthetic_scenes import write_scenes

import cutline

DATASETS = {"small": ((160, 120), 2), "photos": ((4000, 3000), 12)}
"""The image size, and the number of shapes, which gives captions of 15 or 85 words."""

CACHING_COMMANDS = "embed audit train overfit tune evaluate inspect classify.train".split()
CLIENT_COUNT = 8


def list_calls(data, outputs, models):
    """Return each function's name, arguments and keywords. Its command takes those as flags."""
    model, classifier = models / "train", models / "classify.train"
    captions, answers = outputs / "caption.jsonl", outputs / "answers.jsonl"
    answers.touch()

    def add_output(name, *arguments, suffix="", **options):
        return name, arguments, options | {"output": outputs / f"{name}{suffix}", "overwrite": True}

    return [
        add_output("embed", data, suffix=".npy"),
        add_output("audit", data),
        add_output("train", data),
        ("overfit", [data], {}),
        add_output("tune", data, trials=1),
        add_output("caption", data, suffix=".jsonl", model=model),
        ("score", [captions, data], {}),
        ("evaluate", [model, data], {}),
        add_output("inspect", data, model=model, split="all", by="label"),
        add_output("export", model, data=data, pictures=20, most_cost=10),
        ("review", [data], {"predictions": captions, "answers": answers, "summary": True}),
        add_output("complexity.measure", data, suffix=".csv"),
        add_output("complexity.learn", data, regress=True, epochs=1),
        add_output("complexity.predict", data, suffix=".csv", model=models / "complexity.learn"),
        add_output("classify.train", data),
        add_output("classify.predict", data, suffix=".csv", model=classifier),
        add_output("classify.stress", data, model=classifier, damage=["blurred"]),
    ]


def measure_as_command(name, arguments, options):
    """Returns None if the command fails."""
    command = ["--quiet", *name.split("."), *arguments]
    for key, value in options.items():
        values = [] if value is True else value if isinstance(value, list) else [value]
        command += [f"--{key.replace('_', '-')}", *values]
    try:
        run = measure_cutline(*command)
    except subprocess.CalledProcessError:
        return None
    return {"seconds": run.seconds, "megabytes": run.peak_megabytes}


def measure_as_function(name, arguments, options):
    """Run in this process, where earlier calls have already imported most dependencies."""
    function = operator.attrgetter(name)(cutline)
    return measure_seconds(lambda: function(*arguments, **options))


def measure_server(model, paths):
    """Measure from the server's start to its last response. Linux only."""
    start_time, pool = time.perf_counter(), urllib3.PoolManager(maxsize=CLIENT_COUNT)
    with start_server(model) as (url, process_id):

        def post_image(path):
            return pool.request("POST", f"{url}/caption", body=path.read_bytes()).status

        with ThreadPoolExecutor(CLIENT_COUNT) as clients:
            assert set(clients.map(post_image, paths)) == {200}
        seconds, status = time.perf_counter() - start_time, Path(f"/proc/{process_id}/status")
        peak_rss = int(status.read_text().partition("VmHWM:")[2].split()[0])
    return {"seconds": seconds, "megabytes": peak_rss / RSS_UNITS_PER_MEGABYTE}


@contextlib.contextmanager
def hide_cached_features(cache):
    """Converted encoders and METEOR's index stay. Features cached within the block are kept."""
    features, backup = cache / "features", cache / "features-backup"
    features.mkdir(parents=True, exist_ok=True)
    features.rename(backup)
    yield
    shutil.copytree(backup, features, dirs_exist_ok=True)
    shutil.rmtree(backup)


def benchmark_dataset(dataset_name, image_count, base_count, arguments):
    work, prefix = arguments.work, f"{dataset_name} {image_count}"
    data = write_scenes(
        work / f"{dataset_name}-{image_count}", image_count, *DATASETS[dataset_name]
    )
    (outputs := work / f"outputs-{dataset_name}-{image_count}").mkdir(exist_ok=True)
    models = outputs if image_count > 1 else work / f"outputs-{dataset_name}-{base_count}"
    is_brief = arguments.brief and image_count > base_count
    for name, *call in list_calls(data, outputs, models):
        if arguments.commands and name not in arguments.commands:
            continue
        metrics = {}
        if name in CACHING_COMMANDS and (name == "embed" or not is_brief):
            with hide_cached_features(work / "cache" / "cutline-cache"):
                metrics["cold"] = measure_as_command(name, *call)
        metrics["warm"] = measure_as_command(name, *call) if metrics.get("cold", True) else None
        if metrics["warm"] and not is_brief:
            metrics["python"] = measure_as_function(name, *call)
        print_metrics(f"{prefix} {name}", **metrics)
    if not arguments.commands or "serve" in arguments.commands:
        paths = sorted(data.glob("*.jpg"))
        print_metrics(f"{prefix} serve", **measure_server(models / "train", paths))


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a directory for the images, outputs and cache")
    parser.add_argument("--small", type=int, default=100, help="base number of 160x120 images")
    parser.add_argument("--photos", type=int, default=30, help="base number of 12-megapixel images")
    parser.add_argument(
        "--times",
        type=int,
        nargs="+",
        default=[1, 0, 10],
        help="multiples of the base numbers; 0 means a single image",
    )
    parser.add_argument("--commands", nargs="+", help="such as train or classify.predict")
    parser.add_argument(
        "--brief", action="store_true", help="above the base number, run each command only once"
    )
    return parser


def main(arguments):
    os.environ["CUTLINE_CACHE"] = str(arguments.work / "cache")
    logging.getLogger("cutline").setLevel(logging.ERROR)
    print_machine_info()
    for multiple in arguments.times:
        for name, base_count in (("small", arguments.small), ("photos", arguments.photos)):
            if base_count:
                benchmark_dataset(name, multiple * base_count or 1, base_count, arguments)


if __name__ == "__main__":
    main(build_parser().parse_args())
