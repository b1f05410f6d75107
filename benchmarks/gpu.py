"""Run the GPU tests and benchmarks within 10 minutes, with no network and no data.

The checkpoints have the real architectures and random weights, and the JPEG files are generated,
so the times carry over and the captions mean nothing. Each part runs in its own process, so that
one failure spoils no other. `--tiny --device cpu` checks this script itself on any machine.
"""

import argparse
import functools
import json
import os
import shutil
import signal
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from gpu_inputs import CHECKPOINT_WRITERS, NEW_TOKEN_COUNT, create_captions, write_photos
from harness import (
    add_parts_argument,
    measure_cutline,
    measure_seconds,
    print_machine_info,
    print_metrics,
)

import cutline

TIME_LIMIT_SECONDS = 570
PEER_BATCH_SIZES = (128, 256)
SERVER_THREAD_COUNT = 16
TEST_FILES = (
    "tests/inference/test_accelerator.py",
    "tests/training/test_devices.py",
    "tests/training/test_replayed_loss.py",
)


def list_photos(arguments, count):
    return sorted((arguments.work / "photos").iterdir())[: 24 if arguments.tiny else count]


def write_input(arguments, name):
    """Write `name` once. The directory gets its name only when it is complete."""
    if (directory := arguments.work / name).exists():
        return
    (partial := directory.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    if name == "photos":
        write_photos(partial, 24 if arguments.tiny else 8000)
    else:
        CHECKPOINT_WRITERS[name](partial, arguments.tiny)
    partial.rename(directory)


def run_tests(arguments):
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *TEST_FILES]
    subprocess.run(command, cwd=Path(__file__).parents[1], check=True)


def measure_latency(caption_image):
    """Return the median milliseconds of a call, after three warm-up calls."""
    return 1000 * statistics.median([measure_seconds(caption_image, i) for i in range(18)][3:])


def compare_captioning(arguments, name, beams, **options):
    from gpu_peer import PeerCaptioner

    from cutline.data.images import load_square_pixels
    from cutline.utils.process_pool import map_image_files

    write_input(arguments, name)
    paths = list_photos(arguments, 4096)
    model = cutline.load(
        arguments.work / name, device=arguments.device, precision="float", **options
    )
    config = model.create_generation_config(beams=beams)
    cold_seconds, *seconds = (
        measure_seconds(lambda: model.caption(paths, beams=beams)) for _ in range(3)
    )
    latency = measure_latency(lambda index: model.caption(paths[index], beams=beams))
    load_pixels = functools.partial(load_square_pixels, size=model.image_size)
    loading_seconds = measure_seconds(
        lambda: [None for _ in map_image_files(load_pixels, paths, len(paths))]
    )
    with ThreadPoolExecutor(SERVER_THREAD_COUNT) as pool:
        for _ in range(2):  # the first pass captures the graphs
            requests = pool.map(lambda path: model.caption_batch([path], config, 1), paths[:512])
            server_seconds = measure_seconds(list, requests)
    print_metrics(
        f"{name} cutline",
        images_per_second=len(paths) / min(seconds),
        first_call_images_per_second=len(paths) / cold_seconds,
        loading_only_images_per_second=len(paths) / loading_seconds,
        threaded_images_per_second=len(paths[:512]) / server_seconds,
        single_milliseconds=latency,
    )

    peer = PeerCaptioner(arguments.work / name, paths, arguments.device)
    peer_captions = peer.caption_all(PEER_BATCH_SIZES[-1], beams)  # also starts the workers
    peer_seconds = min(measure_seconds(peer.caption_all, size, beams) for size in PEER_BATCH_SIZES)
    peer_latency = measure_latency(lambda index: peer.caption_one(index, beams))
    first_words = [
        caption.split()[:1] == expected.split()[:1]
        for caption, expected in zip(model.caption(paths, beams=beams), peer_captions, strict=True)
    ]
    print_metrics(
        f"{name} transformers",
        images_per_second=len(paths) / peer_seconds,
        single_milliseconds=peer_latency,
        bulk_speedup=peer_seconds / min(seconds),
        single_speedup=peer_latency / latency,
        equal_first_word_fraction=statistics.mean(first_words),
    )


def write_table(arguments, name, paths, captions_per_image):
    """An eighth of the images is for validation and an eighth for testing, as in Flickr8k."""
    captions = iter(create_captions(len(paths) * captions_per_image))
    splits = ["train"] * 6 + ["validation", "test"]
    rows = [
        {"file_name": f"photos/{path.name}", "caption": next(captions), "split": splits[index % 8]}
        for index, path in enumerate(paths)
        for _ in range(captions_per_image)
    ]
    (table := arguments.work / f"{name}.json").write_text(json.dumps(rows))
    return table, [row for row in rows if row["split"] == "train"]


def measure_training(arguments, recipe, table, settings):
    """Time the command with no cached features. A first run converts the checkpoint."""
    write_input(arguments, "siglip")  # every recipe uses it, to find near-duplicates
    settings = [*settings, f"encoder.name={arguments.work / 'siglip'}"]
    flags = ["-o", arguments.work / recipe, "--recipe", recipe, "--device", arguments.device]
    flags += ["--overwrite", *(f"--set={setting}" for setting in settings)]
    short_run = ["--set=training.epochs=1", "--set=least_steps=0"]
    warmup_table, _ = write_table(arguments, "warmup", list_photos(arguments, 24), 1)
    if not arguments.tiny:
        measure_cutline("train", warmup_table, *flags, *short_run)
    for directory in (arguments.work / "cache").glob("*/features"):
        shutil.rmtree(directory)
    return measure_cutline("train", table, *flags, *short_run * arguments.tiny).seconds


def compare_adapter_training(arguments):
    """Both times include imports and loading. Only Cutline's includes validation and export."""
    write_input(arguments, "smolvlm")
    table, rows = write_table(arguments, "adapter", list_photos(arguments, 1336), 1)
    settings = [f"adapter.name={arguments.work / 'smolvlm'}", "training.epochs=2", "refit=never"]
    seconds = measure_training(arguments, "adapter", table, settings)

    start_time = time.perf_counter()
    from gpu_peer import PeerCaptioner

    paths = [arguments.work / row["file_name"] for row in rows]
    peer = PeerCaptioner(arguments.work / "smolvlm", paths, arguments.device)
    peer.train_adapter([row["caption"] for row in rows], 2, arguments.work / "peer-adapter")
    peer_seconds = time.perf_counter() - start_time
    print_metrics(
        "adapter training",
        images=len(rows),
        seconds=seconds,
        transformers_seconds=peer_seconds,
        speedup=peer_seconds / seconds,
    )


def measure_compact_training(arguments):
    table, rows = write_table(arguments, "compact", list_photos(arguments, 8000), 5)
    seconds = measure_training(arguments, "compact", table, ["text.read=never"])
    print_metrics("compact training", training_captions=len(rows), seconds=seconds)


PARTS = {
    "vit-gpt2": lambda arguments: compare_captioning(arguments, "vit-gpt2", 3),
    "smolvlm": lambda arguments: compare_captioning(
        arguments, "smolvlm", 1, max_tokens=NEW_TOKEN_COUNT
    ),
    "tests": run_tests,
    "compact": measure_compact_training,
    "adapter": compare_adapter_training,
}


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=lambda text: Path(text).absolute(), help="a scratch directory")
    parser.add_argument("--device", default="cuda", help="cuda, mps or cpu")
    parser.add_argument("--tiny", action="store_true", help="use tiny models and 24 images")
    parser.add_argument("--in-process", action="store_true", help="for a profiler; no time limit")
    add_parts_argument(parser, PARTS)
    return parser


def run_until(command, deadline):
    """Return the exit status, or "timeout" after killing the process and its children."""
    with subprocess.Popen(command, start_new_session=True) as process:
        try:
            return process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            return "timeout"
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)


def main(arguments):
    """Return the exit status."""
    deadline = time.monotonic() + TIME_LIMIT_SECONDS
    os.environ.update(CUTLINE_CACHE=str(arguments.work / "cache"), HF_HUB_OFFLINE="1")
    write_input(arguments, "photos")
    if arguments.in_process:
        for name in arguments.parts:
            PARTS[name](arguments)
        return 0
    print_machine_info()
    exit_statuses = {}
    for name in arguments.parts:
        command = [sys.executable, __file__, *sys.argv[1:], "--in-process", "--parts", name]
        exit_statuses[name] = run_until(command, deadline)
    print_metrics("exit statuses", **exit_statuses)
    return int(any(exit_statuses.values()))


if __name__ == "__main__":
    sys.exit(main(build_parser().parse_args()))
