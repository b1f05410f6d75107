"""Interpreter shutdown after a command."""

import subprocess
import sys


def test_exit_is_silent_after_loading_native_extensions():
    """Triton, which torch loads in training, reports leaks unless it is collected at exit."""
    code = """
import contextlib
with contextlib.suppress(ImportError):
    import triton
from cutline.cli.app import main
main()
"""
    result = subprocess.run([sys.executable, "-c", code, "--version"], capture_output=True)
    assert (result.returncode, result.stdout[:7], result.stderr) == (0, b"cutline", b"")
