"""Run commands in child processes, forked from a server that has done the slow imports."""

import contextlib
import multiprocessing
import os
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_HAS_FORKSERVER = "forkserver" in multiprocessing.get_all_start_methods()
_CONTEXT = multiprocessing.get_context("forkserver" if _HAS_FORKSERVER else "spawn")
if _HAS_FORKSERVER:
    _CONTEXT.set_forkserver_preload(["preload_imports"])
    os.environ["PYTHONPATH"] = os.pathsep.join(
        filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])
    )


@dataclass(frozen=True)
class ProcessResult:
    exit_code: int
    stdout: str
    stderr: str

    def assert_success(self):
        assert self.exit_code == 0, self.stderr[-3000:]
        assert "Traceback" not in self.stderr
        return self

    def get_error_line(self):
        """Assert a clean failure, and return its error message."""
        assert self.exit_code == 1, self.stderr[-3000:]
        assert "Traceback" not in self.stderr, self.stderr[-3000:]
        last_line = self.stderr.splitlines()[-1]
        assert last_line.startswith("Error: ")
        return last_line


class CliProcess:
    """Run `cutline ARGUMENTS` offline, with `hub` as the Hugging Face cache.

    `before` is called first in the child process. If `code` is given, that Python source runs
    instead of the command.
    """

    def __init__(self, *arguments, cwd, hub, cache=None, before=None, code=None):
        self._logs = tempfile.TemporaryDirectory()
        cache = cache or os.environ["CUTLINE_CACHE"]
        child_arguments = list(map(str, arguments)), self._logs.name, cwd, hub, cache, before, code
        self.process = _CONTEXT.Process(target=_run_in_child, args=child_arguments)
        self.process.start()

    def read_log(self, name):
        path = Path(self._logs.name, name)
        return path.read_text("utf-8", "replace") if path.exists() else ""

    def wait(self):
        self.process.join(600)
        self.process.kill()
        with self._logs:
            return ProcessResult(
                self.process.exitcode, self.read_log("stdout"), self.read_log("stderr")
            )


def _run_in_child(arguments, log_directory, cwd, hub, cache, before, code):
    from huggingface_hub import constants

    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(Path(log_directory, name), os.O_WRONLY | os.O_CREAT), descriptor)
    os.chdir(cwd)
    os.environ["CUTLINE_CACHE"], constants.HF_HUB_CACHE = str(cache), str(hub)
    sys.addaudithook(_block_network)
    if before:
        before()
    if code:
        return exec(code, {})
    from cutline.cli.app import main

    sys.argv = ["cutline", *arguments]
    return main()


def _block_network(event, arguments):
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", "localhost"):
        raise socket.gaierror(socket.EAI_AGAIN, "Temporary failure in name resolution")


def set_environment_variables(settings):
    os.environ.update(assignment.split("=") for assignment in settings)


def patch_fast_training():
    """Train for one epoch."""
    from cutline.training.config import TrainingSettings

    TrainingSettings.count_epochs = lambda self, steps_per_epoch: min(self.epochs, 1)


def limit_file_size(size):
    import resource

    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def _refuse_open_files(event, arguments):
    """Emulate Windows, which does not rename, replace or remove an open or mapped file."""
    if event not in ("os.rename", "os.remove", "shutil.rmtree"):
        return
    open_paths = [
        line.split(None, 5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()
    ]
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):
            open_paths.append(os.readlink(f"/proc/self/fd/{descriptor}"))
    for path in map(os.path.abspath, arguments[: 1 + (event == "os.rename")]):
        if "/locks/" not in path and any(
            f"{open_path}/".startswith(f"{path}/") for open_path in open_paths
        ):
            raise PermissionError(13, "Access is denied", path)


def emulate_windows_file_locks():
    sys.addaudithook(_refuse_open_files)
