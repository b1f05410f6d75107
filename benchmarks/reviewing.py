"""The review loop, with a dataset's references in place of a person.

order:   CIDEr on the validation images after 50 corrections, for each order and seed.
retrain: the time of a retrain on 100 corrections, and the page's response times meanwhile.
open:    the time from the command to the first caption, for 50,000 images.
"""

import argparse
import contextlib
import io
import json
import random
import resource
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import urllib3
from harness import add_parts_argument, print_metrics, run_parts
from PIL import Image

import cutline
from cutline.reviewing.answers import AnswerFile
from cutline.reviewing.corrections import CorrectionSet
from cutline.reviewing.draft_loop import DraftLoop
from cutline.reviewing.draft_store import DraftStore
from cutline.reviewing.drafter import Drafter
from cutline.reviewing.leases import LeaseTable
from cutline.reviewing.questions import QuestionSet

# For each order: whether it spreads, and the correction counts at which Retrain is pressed.
ORDERS = {
    "random": (False, [50]),
    "spread": (True, [50]),
    "flags, then random": (False, [25, 50]),
    "flags, then spread": (True, [25, 50]),
}
MAX_COLLECTION_SIZE, COLLECTION_FRACTION = 500, 5 / 6
RETRAIN_CORRECTION_COUNT, LARGE_IMAGE_COUNT = 100, 50_000


class InProcessWorker:
    """The pretrained model's drafts are left empty: the references replace them anyway."""

    def __init__(self, recipe):
        self.drafter = Drafter(recipe)

    def call(self, method, **arguments):
        if method == "draft_captions" and arguments["model"] is None:
            return [{"caption": ""} for _ in arguments["rows"]]
        return json.loads(json.dumps(getattr(self.drafter, method)(**arguments)))

    def stop(self):
        pass


def simulate_review(dataset, order, seed, recipe, directory):
    """Return the validation CIDEr of the model that the last retrain leaves."""
    samples = dataset.select_split("train").items
    count = min(MAX_COLLECTION_SIZE, int(COLLECTION_FRACTION * len(samples)))
    samples = random.Random(seed).sample(samples, count)
    references = {sample.name: sample.captions[0] for sample in samples}
    collection = dataset.with_items(replace(sample, captions=()) for sample in samples)
    corrections = CorrectionSet(
        QuestionSet.from_dataset(collection), AnswerFile(directory / "answers.jsonl"), []
    )
    uses_spread, retrain_counts = ORDERS[order]
    store, worker = DraftStore(directory), InProcessWorker(recipe)
    loop = DraftLoop(
        corrections, LeaseTable(corrections), store, worker, model=None, uses_spread=uses_spread
    )
    loop.load_stored_state()
    for start, end in zip([0, *retrain_counts], retrain_counts, strict=False):
        while loop.run_step():
            pass
        for entry in corrections.list_pending()[: end - start]:
            reference = references[entry.image.sample.name]
            corrections.save_caption(entry, "script", entry.text, reference, entry.text)
        loop.request_retrain()
        loop.run_step()
        assert not loop.get_status().error
    validation = dataset.select_split("validation").items
    rows = [{"path": str(sample.path), "columns": sample.columns} for sample in validation]
    drafts = worker.drafter.draft_captions(str(store.model_directory), rows)
    scorer = cutline.References([sample.captions for sample in validation])
    scores = scorer.score([draft["caption"] for draft in drafts], metrics=["cider"])
    return float(scores["cider"].mean())


def measure_orders(arguments):
    for path in arguments.data:
        dataset = cutline.read_dataset(path)
        if arguments.no_columns:
            dataset = dataset.with_items(replace(sample, columns={}) for sample in dataset.items)
        for order in arguments.orders:
            scores = []
            for seed in range(arguments.seeds):
                with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
                    scores.append(
                        simulate_review(dataset, order, seed, arguments.recipe, Path(directory))
                    )
            print_metrics(f"{path.name}, {order}", cider=scores, mean=statistics.fmean(scores))


def get_child_cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


@contextlib.contextmanager
def start_review(data, directory, *options):
    """Run `cutline review` in `directory`. Yield a function that calls its API as the page does."""
    command = [sys.executable, "-m", "cutline", "review", data.resolve(), "--port", "0", *options]
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, cwd=directory, stdout=subprocess.DEVNULL
    ) as server:
        try:
            url = next(line for line in server.stderr if line.startswith("Review at")).split()[-1]
            page = urllib3.request("GET", url).data.decode()
            headers = {"X-Review": page.partition('data-fingerprint="')[2].partition('"')[0]}

            def call_api(path, method="POST", **fields):
                body = json.dumps({"rater": "script", "client": "script"} | fields)
                response = urllib3.request(
                    method, f"{url}api/{path}", body=body, headers=headers, timeout=60
                )
                assert response.status == 200, response.data
                return response.json() if method == "POST" else None

            yield call_api
        finally:
            server.send_signal(signal.SIGTERM)


def answer_next(call_api, references):
    """Open the next caption, load its image and save it. Return the seconds that it all took."""
    start_time = time.perf_counter()
    item = call_api("corrections/open")["item"]
    call_api(f"images/{item['image']}/large", "GET")
    texts = {"proposal": item["proposal"], "previous_text": item["text"]}
    call_api("corrections/save", index=item["index"], text=references(item["name"]), **texts)
    return time.perf_counter() - start_time


def summarize_durations(durations):
    return {"median_ms": 1000 * statistics.median(durations), "max_ms": 1000 * max(durations)}


def measure_retrain(arguments):
    """The predictions file stands for the first drafts, so that only the retrain uses the CPU."""
    for path in arguments.data:
        samples = cutline.read_dataset(path).select_split("train").items[:MAX_COLLECTION_SIZE]
        references = {str(sample.path.resolve()): sample.captions[0] for sample in samples}
        with tempfile.TemporaryDirectory(dir=arguments.work) as name:
            table, drafts = Path(name, "images.jsonl"), Path(name, "drafts.jsonl").resolve()
            rows = [
                {"file_name": str(sample.path.resolve()), **sample.columns} for sample in samples
            ]
            table.write_text("".join(json.dumps(row) + "\n" for row in rows))
            drafts.write_text(
                "".join(json.dumps({"file_name": key, "caption": "x"}) + "\n" for key in references)
            )
            cpu_seconds = get_child_cpu_seconds()
            with start_review(table, name, "--predictions", drafts, "--allow-outside") as call_api:
                for _ in range(RETRAIN_CORRECTION_COUNT):
                    answer_next(call_api, references.get)
                start_time, durations = time.perf_counter(), []
                call_api("retrain")
                while (loop := call_api("progress")["loop"])["activity"] == "training":
                    if len(durations) < len(samples) - RETRAIN_CORRECTION_COUNT:
                        durations.append(answer_next(call_api, references.get))
                    time.sleep(2)
                seconds = time.perf_counter() - start_time
            assert not loop["error"], loop["error"]
            print_metrics(
                f"{path.name}, retrain",
                kind=loop["retraining"]["kind"],
                seconds=seconds,
                cpu_seconds=get_child_cpu_seconds() - cpu_seconds,
                next_image_and_save=summarize_durations(durations),
            )


def measure_opening(arguments):
    if not (data := arguments.work / "large").exists():
        Image.effect_noise((224, 224), 20).save(content := io.BytesIO(), "JPEG")
        for index in range(LARGE_IMAGE_COUNT):
            (directory := data / str(index // 1000)).mkdir(parents=True, exist_ok=True)
            (directory / f"{index}.jpg").write_bytes(content.getvalue() + str(index).encode())
    with tempfile.TemporaryDirectory(dir=arguments.work) as directory:
        start_time, cpu_seconds = time.perf_counter(), get_child_cpu_seconds()
        with start_review(data, directory, "--no-draft") as call_api:
            call_api("corrections/open")
            seconds = time.perf_counter() - start_time
            answers = [answer_next(call_api, str) for _ in range(10)]
            searches = []
            for number in range(5):
                start_time = time.perf_counter()
                call_api("grid/search", filter={"query": f"{number}7"})
                searches.append(time.perf_counter() - start_time)
        print_metrics(
            "open",
            seconds=seconds,
            cpu_seconds_until_exit=get_child_cpu_seconds() - cpu_seconds,
            next_image_and_save=summarize_durations(answers),
            search=summarize_durations(searches),
        )


PARTS = {"order": measure_orders, "retrain": measure_retrain, "open": measure_opening}


def build_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("work", type=Path, help="a directory for temporary files")
    parser.add_argument("data", type=Path, nargs="*", help="datasets with a validation split")
    parser.add_argument("--recipe", default="retrieval", help="the recipe of the order part")
    parser.add_argument("--orders", nargs="+", choices=ORDERS, default=list(ORDERS))
    parser.add_argument("--no-columns", action="store_true", help="order by the images alone")
    parser.add_argument("--seeds", type=int, default=3)
    add_parts_argument(parser, PARTS)
    return parser


if __name__ == "__main__":
    run_parts(PARTS, build_parser().parse_args())
