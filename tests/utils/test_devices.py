import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from cutline.errors import CutlineError
from cutline.utils import devices, torch_devices
from cutline.utils.device_batches import BatchMerger
from cutline.utils.devices import DeviceConfig, list_onnx_providers

NO_KERNEL = "CUDA error: no kernel image is available for execution on the device"


@pytest.fixture
def unusable_card(monkeypatch):
    def launch_kernel(*_, **__):
        raise RuntimeError(f"{NO_KERNEL}\nCUDA kernel errors might be asynchronously reported")

    monkeypatch.setattr(devices, "might_have_gpu", lambda: True)
    for backend in (torch.cuda, torch.mps):
        monkeypatch.setattr(backend, "is_available", lambda: True)
        monkeypatch.setattr(backend, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", launch_kernel)
    torch_devices._select_device.cache_clear()
    yield
    torch_devices._select_device.cache_clear()


def test_auto_falls_back_to_the_cpu_with_one_warning(unusable_card, caplog):
    assert {DeviceConfig.resolve() for _ in range(2)} == {DeviceConfig("cpu", "int8")}
    assert caplog.text.count("Running on the CPU.") == caplog.text.count(NO_KERNEL) == 1


@pytest.mark.parametrize(("name", "cause"), [("cuda", NO_KERNEL), ("cuda:1", "finds no 'cuda:1'")])
def test_named_device_is_not_replaced(unusable_card, name, cause):
    with pytest.raises(CutlineError, match=f"{cause}.*device='cpu'"):
        DeviceConfig.resolve(name)


def test_torch_threads_follow_the_cpu_quota(tmp_path):
    (tmp_path / "cpu.max").write_text("100000 100000")
    program = f"""import pathlib, torch, cutline.utils.parallel as parallel
parallel._CGROUP_ROOT = pathlib.Path({str(tmp_path)!r})
torch.set_num_threads(64)
import cutline.training.loop
print(torch.get_num_threads())"""
    environment = {key: value for key, value in os.environ.items() if key != "OMP_NUM_THREADS"}
    assert int(subprocess.check_output([sys.executable, "-c", program], env=environment)) == 1


def test_onnx_runtime_uses_cuda_only_if_it_is_installed_and_requested(monkeypatch):
    available = ["CPUExecutionProvider"]
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: available)
    assert list_onnx_providers("cuda") == ["CPUExecutionProvider"]
    available.append("CUDAExecutionProvider")
    assert list_onnx_providers("cpu") == list_onnx_providers("mps") == ["CPUExecutionProvider"]
    (name, options), fallback = list_onnx_providers("cuda:2")
    assert (name, options["device_id"], fallback) == (available[1], 2, available[0])


def test_waiting_calls_are_merged_by_key_and_share_an_error():
    merger, batches, is_released = BatchMerger(), [], threading.Event()

    def submit_rows(key, rows):
        def process_batch(batch):
            batches.append(sorted(batch))
            assert is_released.wait(30)
            return [row // key for row in batch]

        return merger.process_rows(key, rows, process_batch)

    with ThreadPoolExecutor(5) as pool:
        first = pool.submit(submit_rows, 1, [1])
        deadline = time.monotonic() + 30
        while not batches and time.monotonic() < deadline:
            time.sleep(0.001)
        calls = [(2, [4, 6]), (0, [3]), (2, [8]), (0, [5])]
        futures = [pool.submit(submit_rows, *call) for call in calls]
        while len(merger._pending) < len(calls) and time.monotonic() < deadline:
            time.sleep(0.001)
        is_released.set()
    assert sorted(batches) == [[1], [3, 5], [4, 6, 8]]
    assert [future.result() for future in (first, *futures[::2])] == [[1], [2, 3], [4]]
    assert all(isinstance(future.exception(), ZeroDivisionError) for future in futures[1::2])
