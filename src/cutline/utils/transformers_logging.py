"""Keeps transformers' own output off the terminal."""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers


@contextlib.contextmanager
def silence_transformers() -> Iterator[None]:
    """Hide transformers' loading report and progress bars, then restore the host's settings."""
    logging: Any = transformers.logging
    verbosity, had_progress_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_progress_bar:
            logging.enable_progress_bar()
