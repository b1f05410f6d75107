"""The errors that Cutline raises for a cause that the user can fix."""

import re
from collections.abc import Sequence
from pathlib import Path

# Separators are matched loosely, because Path() collapses "://" to ":/" or ":\".
_USER_INFO = re.compile(
    r"""
    \b(
        (?:s3a?|gs|gcs|abfss?):[/\\]+ (?= [^\s/\\:]* : )
    ) \S+ @                                       # no ports here, and a secret may hold / or @
    | \b(
        (?!abfs) [a-z][a-z0-9]{1,15}: [/\\]+
    ) (?:
        [^\s/\\?\#:@\[]* : (?!\d+(?:[\s/\\?\#:]|$)) (?:[^/\n]*|[^\s@]*) @     # user:password@
        | [^\s/\\?\#@]+ @                                                     # token@
    ) (?:[^\s/\\?\#@]* @)*
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SECRET_PARAMETER = re.compile(
    r"""
    ( [?&;\#] (?:
        [\w.-]{0,40}?
        (?:sig|token|key|secret|pass|pwd|auth|credential|policy|session|hmac|hash|jwt|access|sas)
        [\w.-]{0,40}
        | s | hm | oh | code | hdnts | verify
    ) = ) [^\s&\#'"<>]* [^\s&\#'"<>:,.)]
    """,
    re.IGNORECASE | re.VERBOSE,
)


def redact_credentials(text: str) -> str:
    """Remove user info, and mask signatures and tokens, in every URL in `text`."""
    return _SECRET_PARAMETER.sub(r"\1***", _USER_INFO.sub(r"\1\2", text))


class CutlineError(Exception):
    """Invalid input or an invalid setting. The message names the cause, with URLs redacted."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_credentials(message))


class PictureError(CutlineError):
    """An image cannot be read. Functions that process many images skip it and continue.

    Args:
        name: The image's file name or URL, also available as an attribute.
        reason: Why it cannot be read, also available as an attribute.
    """

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name = redact_credentials(name)
        self.reason = redact_credentials(reason)

    def __reduce__(self) -> tuple[type, tuple[str, str]]:
        """Support pickling, so that the error can cross a process boundary."""
        return type(self), (self.name, self.reason)


def format_truncated_list(names: Sequence[object], max_count: int = 5) -> str:
    """Join the first `max_count` of `names`, and count the rest."""
    prefix = ", ".join(str(name) for name in names[:max_count])
    return prefix if len(names) <= max_count else f"{prefix} and {len(names) - max_count:,} more"


def check_format_version(description: object, version: int, max_version: int) -> None:
    if version > max_version:
        raise CutlineError(
            f"{description} has format {version}, and this Cutline reads up to {max_version}. "
            "Upgrade Cutline."
        )


def create_corrupt_file_error(file: Path, error: Exception) -> CutlineError:
    cause = str(error).strip().partition("\n")[0]
    return CutlineError(f"{file} is damaged ({cause}).")
