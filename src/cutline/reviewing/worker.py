"""Runs a `Drafter` in a low-priority subprocess, so that a model cannot slow or crash the page.

The protocol is one JSON line for each call, `[method, arguments]`, and one for each reply.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from cutline.errors import CutlineError

_NICENESS = 10


class Worker(Protocol):
    def call(self, method: str, **arguments: Any) -> Any:
        """Call a method of `Drafter`. Raises CutlineError if it fails."""

    def stop(self) -> None:
        """Free the worker's memory, and abort any running call. A later call starts it again."""


class WorkerProcess:
    def __init__(self, options: Mapping[str, str | None], log_path: Path) -> None:
        """`options` are the arguments of `Drafter`."""
        self._command = [sys.executable, "-P", "-m", __name__, json.dumps(options)]
        self._log_path = log_path
        self._process: subprocess.Popen[bytes] | None = None

    def call(self, method: str, **arguments: Any) -> Any:
        self._process = process = self._process or self._start_process()
        assert process.stdin
        assert process.stdout
        try:
            process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            process.stdin.flush()
            reply = json.loads(process.stdout.readline())
        except (OSError, ValueError):
            self.stop()
            raise CutlineError(f"The model's process ended. See {self._log_path}.") from None
        if "error" in reply:
            raise CutlineError(reply["error"])
        return reply["result"]

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            with contextlib.suppress(OSError), process:  # closes the pipes, and waits
                pass

    def _start_process(self) -> "subprocess.Popen[bytes]":
        with self._log_path.open("ab") as log_file:
            return subprocess.Popen(
                self._command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log_file,
                creationflags=getattr(subprocess, "BELOW_NORMAL_PRIORITY_CLASS", 0),
            )


def _serve_calls(options: Mapping[str, Any]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the parent too, which stops this
    if sys.platform != "win32":
        os.nice(_NICENESS)
        threading.Thread(target=_exit_with_parent, args=[os.getppid()], daemon=True).start()
    replies = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's print is not a reply

    from cutline.reviewing.drafter import Drafter

    drafter = Drafter(**options)
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reply = {"result": getattr(drafter, method)(**arguments)}
        except (CutlineError, OSError, ModuleNotFoundError) as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), file=replies, flush=True)


def _exit_with_parent(parent_id: int) -> None:
    """End a long call if the parent was killed. An idle worker ends when its input closes."""
    while os.getppid() == parent_id:
        time.sleep(1)
    os._exit(1)


if __name__ == "__main__":
    _serve_calls(json.loads(sys.argv[1]))
