"""A pytest plugin: with CUTLINE_TEST_STRICT=1, a skip that an install could remove is a failure."""

import contextlib
import os

import pytest

NO_GPU = "no GPU"
NO_REAL_DATA = "CUTLINE_TEST_DATA names no directory of real datasets"


def pytest_sessionfinish(session):
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    if not os.environ.get("CUTLINE_TEST_STRICT") or hasattr(session.config, "workerinput"):
        return
    for report in reporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if reason not in (NO_GPU, NO_REAL_DATA):
            reporter.write_line(f"\nCUTLINE_TEST_STRICT: {report.nodeid} was skipped: {reason}")
            session.exitstatus = pytest.ExitCode.TESTS_FAILED


@contextlib.contextmanager
def skip_when_offline():
    """Skip only if the Hugging Face Hub is unreachable. Any other error fails the test."""
    from huggingface_hub.errors import LocalEntryNotFoundError

    try:
        yield
    except Exception as error:
        if isinstance(error, LocalEntryNotFoundError) or isinstance(
            error.__cause__, LocalEntryNotFoundError
        ):
            pytest.skip(f"the Hugging Face Hub is unreachable: {error}")
        raise
