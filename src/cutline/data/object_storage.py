"""Listing and downloading images in object storage, through Arrow's file systems."""

import contextlib
import functools
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import quote

from cutline.data.dataset import RemoteFile, Sample
from cutline.data.directories import MAX_IMAGE_BYTES, is_image_name, is_system_file
from cutline.errors import CutlineError, PictureError, redact_credentials
from cutline.utils.atomic_io import EXCLUDED_DIRECTORY_MARKERS
from cutline.utils.parameter_names import format_command, format_parameter

_REMOTE_SCHEME = re.compile(r"(?:s3|gs|gcs|abfss?)://")
_SECRET_KEY = re.compile(r"^(\w+://[^/:@]*:)(.*?)(?=@[\w.-]+(?:[/?]|$))")


def is_remote(source: object) -> bool:
    return isinstance(source, str) and bool(_REMOTE_SCHEME.match(source))


def reject_remote_source(source: object) -> None:
    if is_remote(source):
        raise CutlineError(
            f"{redact_uri(str(source))} is in object storage, which only "
            f"{format_command('caption')}, {format_command('embed')} and "
            f"{format_command('complexity measure')} read, with {format_parameter('ray', True)}."
        )


def list_remote_samples(uri: str, use_full_names: bool) -> Iterator[Sample]:
    """Yield the images under `uri`, with the names and order that a local directory gives."""
    from pyarrow.fs import FileSelector, FileType

    def walk_prefix(prefix: str) -> Iterator[Any]:
        entries = file_system.get_file_info(FileSelector(prefix))
        entries.sort(key=lambda entry: entry.base_name)
        if prefix == root or EXCLUDED_DIRECTORY_MARKERS.isdisjoint(
            entry.base_name for entry in entries
        ):
            entries = [entry for entry in entries if not is_system_file(entry.base_name)]
            yield from (
                entry for entry in entries if entry.is_file and is_image_name(entry.base_name)
            )
            for entry in entries:
                yield from walk_prefix(entry.path) if entry.type == FileType.Directory else ()

    with _translate_errors(uri):
        file_system, root = _open_file_system(uri)
        scheme, root_info = uri.partition("://")[0], file_system.get_file_info(root)
        use_full_names = use_full_names or root_info.is_file
        for file in [root_info] if root_info.is_file else walk_prefix(root):
            full_name = f"{scheme}://{file.path}"
            name = full_name if use_full_names else file.path.removeprefix(f"{root}/")
            remote_file = RemoteFile(uri, file.path, (file.size, file.mtime_ns))
            yield Sample(name, Path(full_name), remote_file=remote_file)


def download_remote_file(file: RemoteFile, path: Path) -> Path:
    """Download `file` to `path`. An outage is not a `PictureError`, so it skips no image."""
    with _translate_errors(file.uri):
        try:
            with _open_file_system(file.uri)[0].open_input_file(file.key) as stream:
                if stream.size() > MAX_IMAGE_BYTES:
                    raise PictureError(
                        file.key, f"it has over {MAX_IMAGE_BYTES:,} bytes, the limit"
                    )
                content = stream.read()
        except FileNotFoundError:
            raise PictureError(file.key, "the file is missing") from None
    path.write_bytes(content)
    return path


def redact_uri(uri: str) -> str:
    return redact_credentials(_quote_secret_key(uri)).partition("?")[0]


def _quote_secret_key(uri: str) -> str:
    """Percent-encode an AWS secret key, whose '/' would otherwise end the URI's authority."""
    return _SECRET_KEY.sub(lambda match: match[1] + quote(match[2], safe="%"), uri)


@functools.cache
def _open_file_system(uri: str) -> tuple[Any, str]:
    from pyarrow.fs import FileSystem

    file_system, root = FileSystem.from_uri(_quote_secret_key(uri))
    return file_system, posixpath.normpath(root)


@contextlib.contextmanager
def _translate_errors(uri: str) -> Iterator[None]:
    """Raise file system errors as a CutlineError that holds no credentials."""
    try:
        yield
    except FileNotFoundError:
        raise CutlineError(f"{redact_uri(uri)} does not exist.") from None
    except (OSError, ValueError, NotImplementedError) as error:
        cause = str(error).replace(_quote_secret_key(uri), redact_uri(uri))
        raise CutlineError(f"Cannot read {redact_uri(uri)}: {cause}") from None
