"""Measure the wall time and peak memory of a subprocess, and print benchmark results."""

import contextlib
import json
import os
import platform
import signal
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

# A child process inherits its parent's peak RSS, so the command runs under a small launcher.
_LAUNCHER_SCRIPT = """import resource, subprocess, sys
exit_code = subprocess.call(sys.argv[1:])
print("\\n", resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
sys.exit(exit_code)"""
RSS_UNITS_PER_MEGABYTE = 1e6 if sys.platform == "darwin" else 976.6  # bytes on macOS, else KiB


@dataclass(frozen=True)
class Measurement:
    seconds: float
    peak_megabytes: float
    stdout: str

    @property
    def json(self):
        """The last line of `stdout`, parsed."""
        return json.loads(self.stdout.strip().rpartition("\n")[2])


def measure_command(*command, cache=None, repeats=1) -> Measurement:
    """Return the median time of `repeats` runs, with the memory and output of the last one.

    `cache` is Cutline's cache directory.
    """
    environment = os.environ | ({"CUTLINE_CACHE": str(cache)} if cache else {})
    command, durations = [sys.executable, "-S", "-c", _LAUNCHER_SCRIPT, *map(str, command)], []
    for _ in range(repeats):
        start_time = time.perf_counter()
        output = subprocess.check_output(command, env=environment, text=True)
        durations.append(time.perf_counter() - start_time)
    stdout, _, peak_rss = output.rstrip().rpartition("\n")
    peak_megabytes = int(peak_rss) / RSS_UNITS_PER_MEGABYTE
    return Measurement(statistics.median(durations), peak_megabytes, stdout)


def measure_cutline(*arguments, **options) -> Measurement:
    return measure_command(sys.executable, "-m", "cutline", *arguments, **options)


def measure_script(name, *arguments, python=None, **options) -> Measurement:
    """Run the script `name` from this directory, under the interpreter `python` if given."""
    script_path = Path(__file__).with_name(name)
    return measure_command(python or sys.executable, script_path, *arguments, **options)


def print_metrics(name, /, **metrics):
    """Print one line of JSON, with floats rounded to five significant digits."""
    rounded = json.loads(json.dumps(metrics), parse_float=lambda text: float(f"{float(text):.5g}"))
    print(f"{name}: {json.dumps(rounded)}", flush=True)


def print_machine_info():
    print_metrics(
        "machine",
        system=platform.platform(),
        cores=os.cpu_count(),
        python=platform.python_version(),
    )


def add_parts_argument(parser, parts):
    parser.add_argument(
        "--parts", nargs="+", choices=parts, default=list(parts), help="run only these parts"
    )


def run_parts(parts, arguments):
    """Call `parts[name](arguments)` for each name in `arguments.parts`."""
    arguments.work.mkdir(parents=True, exist_ok=True)
    print_machine_info()
    for name in arguments.parts:
        parts[name](arguments)


def measure_seconds(function, *arguments):
    start_time = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start_time


@contextlib.contextmanager
def start_server(model):
    """Run `cutline serve` on a free local port, and yield its URL and process ID."""
    command = [sys.executable, "-m", "cutline", "serve", "-m", model, "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        assert server.stderr
        try:
            yield server.stderr.readline().split()[-1], server.pid
        finally:
            server.send_signal(signal.SIGINT)
