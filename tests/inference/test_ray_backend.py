"""Ray jobs on a local cluster of two workers, with a local mock of S3."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import run_cli

import cutline
from cutline import CutlineError
from cutline.data.object_storage import list_remote_samples

ray = pytest.importorskip("ray")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Ray's clusters are for Linux")

HEAD = """
import ray, sys
context = ray.init("local", num_cpus=2, include_dashboard=False, object_store_memory=10**8)
print(context.address_info["gcs_address"], flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, shared_cache):
    """A cluster on loopback. The bootstrap file stops Ray from querying cloud metadata."""
    (home := tmp_path_factory.mktemp("home")).joinpath("ray_bootstrap_config.yaml").write_text("{}")
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": os.urandom(16).hex(),
            "AWS_ACCESS_KEY_ID": "test",
            "AWS_SECRET_ACCESS_KEY": "test",
            "AWS_EC2_METADATA_DISABLED": "true",
        }.items():
            patch.setenv(name, value)
        options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        environment = os.environ | {"HOME": str(home)}
        with subprocess.Popen([sys.executable, "-c", HEAD], env=environment, **options) as head:
            patch.setenv("RAY_ADDRESS", head.stdout.readline().strip())
            yield head


@pytest.fixture(scope="module")
def photos(deck, tmp_path_factory):
    directory = tmp_path_factory.mktemp("some photos")
    for index, path in enumerate(sorted(deck.glob("*.jpg"))[:12]):
        (subdirectory := directory / ("", "été", "b/c")[index % 3]).mkdir(
            parents=True, exist_ok=True
        )
        shutil.copy(path, subdirectory)
    for name in ("broken.jpg", "._hidden.jpg", "notes.txt"):
        (directory / name).write_text("not an image")
    return directory


@pytest.fixture(scope="module")
def bucket_query(cluster, photos):
    """Upload the photos to the mock, and yield the query string that points s3:// at it."""
    from moto.server import ThreadedMotoServer
    from pyarrow.fs import FileSystem

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    port = server.get_host_and_port()[1]
    query = f"?endpoint_override=127.0.0.1:{port}&scheme=http&region=us-east-1"
    filesystem, _ = FileSystem.from_uri(f"s3://bucket{query}&allow_bucket_creation=true")
    filesystem.create_dir("bucket")
    for path in filter(Path.is_file, photos.rglob("*")):
        with filesystem.open_output_stream(f"bucket/photos/{path.relative_to(photos)}") as stream:
            stream.write(path.read_bytes())
    yield query
    server.stop()


def test_documented_commands_match_local_results(bucket_query, photos, model, tmp_path):
    page = (Path(__file__).parents[2] / "docs" / "ray.md").read_text("utf-8")
    (tmp_path / "model").symlink_to(model)
    for command in (line for line in page.splitlines() if line.startswith("cutline ")):
        arguments = [
            word + bucket_query if word.startswith("s3://") else word
            for word in shlex.split(command)[1:]
        ]
        process = run_cli(*arguments, "--json", cwd=tmp_path)
        assert process.returncode == 0, process.stderr
        [skipped] = json.loads(process.stdout)["skipped"]
        assert (skipped["kind"], skipped["file_name"]) == ("unreadable", "broken.jpg")
    cutline.caption(photos, model, output=tmp_path / "local.parquet")
    cutline.complexity.measure(photos, output=tmp_path / "local.csv")
    for name, local_name in (("captions.parquet", "local.parquet"), ("counts.csv", "local.csv")):
        assert (tmp_path / name).read_bytes() == (tmp_path / local_name).read_bytes()
    embedded, stored = cutline.embed(photos, model), np.load(tmp_path / "vectors.npz")
    assert stored["file_names"].tolist() == embedded.file_names
    assert np.allclose(stored["embeddings"], embedded.vectors, atol=1e-5)


def test_killed_worker_loses_no_rows(cluster, deck, model, tmp_path):
    import psutil

    image_paths, directory = sorted(deck.glob("*.jpg")), tmp_path / "in"
    directory.mkdir()
    for index in range(1500):
        os.link(image_paths[index % len(image_paths)], directory / f"{index:04}.jpg")
    command = [sys.executable, "-m", "cutline", "caption", directory, "-m", model, "--ray"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
        rows = [driver.stdout.readline()]
        descendants = psutil.Process(cluster.pid).children(recursive=True)
        workers = [process for process in descendants if "(_Worker)" in " ".join(process.cmdline())]
        assert len(workers) == 2
        workers[0].kill()
        rows += driver.stdout.readlines()
    expected = cutline.load(model).caption(image_paths)
    assert driver.returncode == 0
    assert rows == [
        f"{index:04}.jpg\t{expected[index % len(image_paths)]}\n" for index in range(1500)
    ]


def test_unsupported_object_storage_options_are_rejected(bucket_query, model):
    address = f"s3://bucket/photos{bucket_query}"
    for options, message in (
        ({}, "ray=True"),
        ({"ray": True, "txt": True}, "cannot write to object storage"),
        ({"ray": True, "split": "test"}, "no split"),
        ({"ray": True, "output": "s3://bucket/out.csv"}, "this machine's disk"),
    ):
        with pytest.raises(CutlineError, match=message):
            cutline.caption(address, model, **options)
    with pytest.raises(CutlineError, match=r"^s3://bucket/none does not exist"):
        next(list_remote_samples(f"s3://key:secret@bucket/none{bucket_query}", False))
