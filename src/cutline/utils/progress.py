"""The 'cutline' logger, and progress bars on standard error that follow its level."""

import logging
import sys
from typing import Any

from cutline.errors import redact_credentials


def _redact_record(record: logging.LogRecord) -> bool:
    if (redacted := redact_credentials(message := record.getMessage())) != message:
        record.msg, record.args = redacted, ()
    return True


logger = logging.getLogger("cutline")
logger.addFilter(_redact_record)


def create_progress_bar(label: str, total: int | None, unit: str, initial_count: int = 0) -> Any:
    """Create a tqdm bar that appears after a second, and updates rarely in a log file."""
    from tqdm import tqdm

    return tqdm(
        desc=label,
        total=total,
        initial=initial_count,
        unit=f" {unit}",
        delay=1,
        mininterval=0.2 if sys.stderr.isatty() else 15,
        maxinterval=60,
        smoothing=0.02,
        disable=logger.level > logging.INFO,
    )


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
