"""Runs a batch job's processor on the workers of a Ray cluster."""

import contextlib
import functools
import itertools
import json
import logging
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from cutline.data.dataset import RemoteFile, Sample, StrPath
from cutline.data.object_storage import download_remote_file
from cutline.errors import CutlineError, PictureError
from cutline.inference.jobs.batch_job import PathProcessor, Row, SampleProcessor
from cutline.inference.model import ImageWithColumns
from cutline.utils.devices import check_device_options
from cutline.utils.parallel import (
    catch_image_errors,
    map_valid_rows,
    parallel_map,
    set_max_cpu_cores,
)
from cutline.utils.parameter_names import format_parameter

_MAX_BATCH_SIZE, _MAX_GPU_BATCH_SIZE = 64, 1024
_MAX_CONCURRENT_DOWNLOADS = 8
_MAX_TASK_RETRIES = 5
_ROUND_SIZE_PER_WORKER, _ROUND_SIZE_PER_GPU = 2000, 20_000
"""Images. The workers start once per round, and the driver holds one round in memory."""

type _ImageLocation = str | tuple[str, str]
"""A local path, or a remote file's URI and key."""


def create_ray_processor(
    create_processor: Callable[[], PathProcessor], device: str = "cpu"
) -> SampleProcessor:
    """Each worker calls `create_processor` once. Ray retries a lost worker's batches on another."""

    def process_samples(samples: Iterable[Sample], _: int) -> Iterator[Row | PictureError]:
        with _connect_to_cluster():
            yield from _process_in_rounds(create_processor, iter(samples), device == "cuda")

    return process_samples


def resolve_worker_device(device: str) -> str:
    check_device_options(device, "auto")
    if device not in ("auto", "cpu", "cuda"):
        raise CutlineError(
            f"With {format_parameter('ray', True)}, {format_parameter('device')} must be cpu or "
            f"cuda, not '{device}'."
        )
    return "cpu" if device == "auto" else device


def resolve_model_for_workers(model: StrPath | None) -> str | None:
    """Make a path absolute, since workers have another working directory. Keep a hub ID."""
    if model is None:
        return None
    path = Path(model).expanduser()
    return str(path.absolute()) if path.exists() else Path(model).as_posix()


def count_cpus_per_gpu(nodes: Iterable[dict[str, Any]]) -> int:
    """Return the CPUs to reserve with each GPU, so that an actor fits on every node with one."""
    resources = [node["Resources"] for node in nodes if node["Alive"]]
    counts = (int(node.get("CPU", 0) // node["GPU"]) for node in resources if node.get("GPU"))
    return min(counts, default=0)


@contextlib.contextmanager
def _connect_to_cluster() -> Iterator[None]:
    """Use the caller's connection if there is one. Otherwise connect for the block."""
    try:
        import ray.data
    except ImportError:
        raise CutlineError(
            f"{format_parameter('ray', True)} requires an extra: pip install 'cutline[ray]'."
        ) from None
    with contextlib.ExitStack() as stack:
        if not ray.is_initialized():
            try:
                ray.init("auto", logging_level=logging.ERROR, log_to_driver=False)
            except ConnectionError:
                raise CutlineError(
                    "Cannot connect to a Ray cluster. "
                    "Start one with 'ray start --head', or set RAY_ADDRESS."
                ) from None
            ray_logger = logging.getLogger("ray.data")
            stack.callback(ray_logger.setLevel, ray_logger.level)
            stack.callback(setattr, ray._private.worker, "_worker_logs_enabled", True)
            stack.callback(ray.shutdown)
            ray_logger.setLevel(logging.CRITICAL)
            # Ray has no public way to keep its lost-worker warnings out of standard output.
            ray._private.worker._worker_logs_enabled = False
        yield


def _process_in_rounds(
    create_processor: Callable[[], PathProcessor], samples: Iterator[Sample], use_gpus: bool
) -> Iterator[Row | PictureError]:
    """Size each round by the cluster's current resources, so that autoscaling takes effect."""
    import ray.data
    from ray.exceptions import RayError

    resource_name = "GPU" if use_gpus else "CPU"
    round_size = _ROUND_SIZE_PER_GPU if use_gpus else _ROUND_SIZE_PER_WORKER
    max_batch_size = _MAX_GPU_BATCH_SIZE if use_gpus else _MAX_BATCH_SIZE
    while True:
        resources = ray.cluster_resources()
        if not (worker_count := int(resources.get(resource_name, 0))):
            raise CutlineError(f"The Ray cluster has no {resource_name}.")
        round_samples = list(itertools.islice(samples, worker_count * round_size))
        if not round_samples:
            return
        cpu_count = count_cpus_per_gpu(ray.nodes()) if use_gpus else 1
        batch_size = max(1, min(max_batch_size, len(round_samples) // (4 * worker_count)))
        entries = [(_get_location(sample), sample.input_values) for sample in round_samples]
        requests = [{"json": json.dumps(batch)} for batch in itertools.batched(entries, batch_size)]
        dataset = ray.data.from_items(requests, override_num_blocks=len(requests))
        dataset.context.execution_options.preserve_order = True
        dataset.context.enable_progress_bars = False
        outputs = dataset.map_batches(
            _Worker,
            fn_constructor_args=(create_processor, max(1, cpu_count)),
            batch_size=1,
            compute=ray.data.ActorPoolStrategy(size=min(worker_count, len(requests))),
            num_cpus=cpu_count,
            num_gpus=int(use_gpus),
            max_task_retries=_MAX_TASK_RETRIES,
        )
        responses = (
            response for output in outputs.iter_rows() for response in json.loads(output["json"])
        )
        try:
            yield from itertools.starmap(
                _decode_response, zip(round_samples, responses, strict=True)
            )
        except RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise CutlineError(f"Ray stopped the job: {cause} Run it again to resume.") from error


class _Worker:
    """A Ray actor. Each row of its input and output is one batch, encoded as JSON."""

    def __init__(self, create_processor: Callable[[], PathProcessor], thread_count: int) -> None:
        set_max_cpu_cores(thread_count)
        self._get_processor = functools.cache(create_processor)

    def __call__(self, requests: dict[str, Any]) -> dict[str, Any]:
        batches = map(json.loads, requests["json"])
        return {"json": [json.dumps(self._process_batch(batch)) for batch in batches]}

    def _process_batch(self, entries: list[tuple[_ImageLocation, dict[str, str]]]) -> list[Row]:
        locations = [location for location, _ in entries]
        with tempfile.TemporaryDirectory() as download_directory:

            @catch_image_errors
            def fetch_image(index: int) -> Any:
                """Only a captioning job has values, and its processor takes them."""
                location, values = entries[index]
                if isinstance(location, str):
                    path = Path(location)
                else:
                    destination = Path(download_directory, str(index))
                    path = download_remote_file(RemoteFile(*location), destination)
                return ImageWithColumns(path, values) if values else path

            try:
                paths = parallel_map(fetch_image, range(len(locations)), _MAX_CONCURRENT_DOWNLOADS)
                results = map_valid_rows(
                    list(paths), lambda batch: list(self._get_processor()(batch, len(batch)))
                )
            except (CutlineError, OSError) as error:
                return [{"fatal_error": str(error)}] * len(locations)
        return list(map(_encode_response, locations, results))


def _get_location(sample: Sample) -> _ImageLocation:
    if sample.remote_file:
        return sample.remote_file.uri, sample.remote_file.key
    return str(sample.path.absolute())


def _encode_response(location: _ImageLocation, result: Row | PictureError) -> Row:
    if isinstance(result, PictureError):
        is_missing = isinstance(location, str) and not os.path.exists(location)
        return {"image_error": result.reason, "is_missing": is_missing}
    return {"row": result}


def _decode_response(sample: Sample, response: Row) -> Row | PictureError:
    if "fatal_error" in response:
        raise CutlineError(f"On a Ray worker: {response['fatal_error']}")
    if response.get("is_missing") and sample.path.exists():
        raise CutlineError(
            f"{sample.path} does not exist on a Ray worker. Use object storage or a shared disk."
        )
    if "image_error" in response:
        return PictureError(sample.name, response["image_error"])
    return dict(response["row"])
