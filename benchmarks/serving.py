"""Server throughput and memory with 16 clients, compared with batch captioning. Linux only."""

import argparse
import io
import itertools
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import urllib3
from harness import print_machine_info, print_metrics, start_server
from PIL import Image

import cutline

CLIENT_COUNT, IMAGE_COUNT = 16, 400


def create_invalid_body(content, rng):
    match rng.choice(["truncated", "random", "too many bytes", "too many pixels"]):
        case "truncated":
            return content[:900]
        case "random":
            return rng.randbytes(5000)
        case "too many bytes":
            return bytes(51_000_000)
    Image.new("1", (12_000, 12_000)).save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()


def get_resident_megabytes(pool, url):
    from prometheus_client.parser import text_string_to_metric_families

    families = text_string_to_metric_families(pool.request("GET", f"{url}/metrics").data.decode())
    samples = {family.name: family.samples for family in families}
    return samples["process_resident_memory_bytes"][0].value / 1e6


def build_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help=f"a dataset of {IMAGE_COUNT} or more images")
    parser.add_argument("model", type=Path)
    parser.add_argument("--requests", type=int, default=2000)
    return parser


def main(arguments):
    print_machine_info()
    paths = [sample.path for sample in cutline.read_dataset(arguments.data).items]
    model = cutline.load(arguments.model)
    model.caption(paths[-8:])  # warm-up
    start_time = time.perf_counter()
    expected = model.caption(paths[:IMAGE_COUNT])
    batch_throughput = IMAGE_COUNT / (time.perf_counter() - start_time)

    pool = urllib3.PoolManager(maxsize=CLIENT_COUNT)
    with start_server(arguments.model) as (url, _), ThreadPoolExecutor(CLIENT_COUNT) as clients:

        def send_request(index, is_valid=True):
            body = paths[index % IMAGE_COUNT].read_bytes()
            body = body if is_valid else create_invalid_body(body, random.Random(index))
            response = pool.request("POST", f"{url}/caption", body=body)
            if response.status != 200:
                return f"status {response.status}, {'valid' if is_valid else 'invalid'} body"
            is_expected = response.json()[0]["generated_text"] == expected[index % IMAGE_COUNT]
            return "expected caption" if is_expected and is_valid else "unexpected caption"

        start_time = time.perf_counter()
        outcomes = Counter(clients.map(send_request, range(IMAGE_COUNT)))
        throughput = IMAGE_COUNT / (time.perf_counter() - start_time)
        print_metrics(
            "images per second",
            batch=batch_throughput,
            server=throughput,
            ratio=throughput / batch_throughput,
            **outcomes,
        )
        outcomes, megabytes = Counter(), []
        for indices in itertools.batched(range(arguments.requests), IMAGE_COUNT):
            outcomes.update(
                clients.map(lambda index: send_request(index, index % 10 != 9), indices)
            )
            megabytes.append(get_resident_megabytes(pool, url))
        print_metrics("with 10% invalid requests", megabytes=megabytes, **outcomes)


if __name__ == "__main__":
    main(build_parser().parse_args())
