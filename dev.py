"""Install the locked environment into `.venv` with uv, then run a job in it.

This script needs only the standard library. uv finds or downloads the Python in `.python-version`.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import venv
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
UV_VERSION = "0.14.1"
PYTEST_ARGUMENTS = [
    "--numprocesses=2",
    "--dist=loadfile",
    "--no-loadscope-reorder",
    "--durations=25",
]


def get_executable(environment, name):
    return environment / ("Scripts" if os.name == "nt" else "bin") / name


def run_program(environment, name, *arguments, cwd=ROOT):
    if exit_code := subprocess.call([get_executable(environment, name), *arguments], cwd=cwd):
        sys.exit(exit_code)


def run_uv(*arguments):
    environment = ROOT / f".venv-uv-{UV_VERSION}"
    if not any(get_executable(environment, name).exists() for name in ("uv", "uv.exe")):
        venv.create(environment, with_pip=True)
        run_program(environment, "python", "-m", "pip", "install", "--quiet", f"uv=={UV_VERSION}")
    run_program(environment, "uv", *arguments)


def run_demo(arguments):
    run_uv("sync", "--frozen", "--no-dev", "--inexact")
    run_program(ENVIRONMENT, "cutline", "demo", "--overwrite", *arguments, cwd=Path.cwd())


def install_environment(_):
    run_uv("sync", "--locked", "--all-extras")


def run_tests(arguments):
    install_environment([])
    # Compiling each module once, when it is first imported, is faster than compiling them all.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    # Most tests are single-threaded, so two processes are faster than two threads.
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    for command in ("ruff check", "ruff format --check", "lint-imports"):
        run_program(ENVIRONMENT, *command.split())
    with ThreadPoolExecutor() as pool:
        type_check = pool.submit(run_program, ENVIRONMENT, "mypy")
        run_program(ENVIRONMENT, "pytest", *(arguments or PYTEST_ARGUMENTS))
        type_check.result()


def check_installs(_):
    """Install with pip from a wheel and from the last commit's git URL, and run the demo."""
    with tempfile.TemporaryDirectory() as directory:
        run_uv("build", "--quiet", "--wheel", "--out-dir", directory)
        sources = {"wheel": next(Path(directory).glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for name, source in sources.items():
            run_uv("venv", "--quiet", "--seed", environment := Path(directory, name))
            run_program(environment, "pip", "install", "--quiet", "--no-compile", source)
            run_program(environment, "cutline", "demo", "--output", f"{name}-demo", cwd=directory)


def generate_docs(_):
    install_environment([])
    run_program(ENVIRONMENT, "python", "docs/generate_reference.py")


def update_lock(_):
    """Move every library in `uv.lock` to its latest compatible release."""
    run_uv("lock", "--upgrade")


if __name__ == "__main__":
    jobs = {
        "demo": run_demo,
        "sync": install_environment,
        "test": run_tests,
        "installs": check_installs,
        "docs": generate_docs,
        "lock": update_lock,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=jobs)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="passed to cutline or pytest")
    options = parser.parse_args()
    os.environ["UV_PROJECT_ENVIRONMENT"] = str(ENVIRONMENT)
    jobs[options.job](options.arguments)
