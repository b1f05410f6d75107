"""ONNX Runtime sessions, and the encoder backend that uses them."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from cutline.errors import create_corrupt_file_error
from cutline.utils.devices import list_onnx_providers

onnxruntime.disable_telemetry_events()  # in case the host imported it before Cutline


def open_session(graph_path: Path, thread_count: int, device: str = "cpu") -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    options.add_session_config_entry("session.force_spinning_stop", "1")
    try:
        return onnxruntime.InferenceSession(graph_path, options, list_onnx_providers(device))
    except Exception as error:  # ONNX Runtime's errors share no more specific base class.
        raise create_corrupt_file_error(graph_path, error) from None


class SessionPool:
    """The sessions of one graph, opened lazily, one for each thread count."""

    def __init__(self, graph_path: Path, device: str = "cpu") -> None:
        self._graph_path, self._device = graph_path, device
        self._sessions: dict[int, Any] = {}
        self._lock = threading.Lock()

    def get_session(self, thread_count: int) -> Any:
        with self._lock:
            if thread_count not in self._sessions:
                self._sessions[thread_count] = open_session(
                    self._graph_path, thread_count, self._device
                )
        return self._sessions[thread_count]


SessionFactory = Callable[[Path], SessionPool]


class OnnxEncoder:
    """Encodes one image per run, so that an image's features never depend on its batch."""

    def __init__(self, sessions: SessionPool) -> None:
        self._sessions = sessions

    def encode(self, pixels: NDArray[np.uint8], thread_count: int) -> NDArray[np.float16]:
        run = self._sessions.get_session(thread_count).run
        return np.concatenate(
            [run(None, {"pixels": image[None]})[0] for image in pixels], dtype=np.float16
        )
