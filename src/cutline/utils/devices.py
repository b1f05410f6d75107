"""Resolves the device and precision, importing torch only if there may be a GPU."""

import ctypes
import importlib.util
import platform
import re
import sys
from dataclasses import dataclass
from typing import Any, Literal, Self

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter

type Precision = Literal["int8", "float"]


def might_have_gpu() -> bool:
    if importlib.util.find_spec("torch") is None:
        return False
    if sys.platform == "darwin":
        return platform.machine() == "arm64"
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        return False
    return bool(driver.cuInit(0) == 0)


def list_onnx_providers(device: str) -> list[Any]:
    """Return ONNX Runtime's providers for a float graph. Only onnxruntime-gpu supports CUDA."""
    import onnxruntime

    device_type, _, index = device.partition(":")
    providers: list[Any] = ["CPUExecutionProvider"]
    if device_type == "cuda" and "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        # The default search times every convolution again for each new input size.
        options = {"device_id": int(index or 0), "cudnn_conv_algo_search": "HEURISTIC"}
        providers.insert(0, ("CUDAExecutionProvider", options))
    return providers


def check_device_options(device: str, precision: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:\d+)?", device):
        raise CutlineError(
            f"{format_parameter('device')} must be auto, cpu, cuda, cuda:N or mps, not '{device}'."
        )
    if precision not in ("auto", "int8", "float"):
        raise CutlineError(
            f"{format_parameter('precision')} must be auto, int8 or float, not '{precision}'."
        )


def resolve_precision(device: str, precision: str) -> Precision:
    return "int8" if precision == "int8" or (precision == "auto" and device == "cpu") else "float"


@dataclass(frozen=True)
class DeviceConfig:
    """A concrete device and precision, with no "auto" left."""

    device: str
    precision: Precision

    @classmethod
    def resolve(cls, device: str = "auto", precision: str = "auto") -> Self:
        check_device_options(device, precision)
        if device == "auto" and not might_have_gpu():
            device = "cpu"
        if device != "cpu":
            from cutline.utils.torch_devices import resolve_torch_device

            device = str(resolve_torch_device(device))
        return cls(device, resolve_precision(device, precision))
