"""Downloads some of the tensors of a safetensors file on the hub, with HTTP range requests."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cutline.utils.cached_artifacts import get_or_build_directory
from cutline.utils.hashing import hash_value
from cutline.utils.hub import translate_download_errors
from cutline.utils.progress import create_progress_bar

WEIGHTS_FILE = "model.safetensors"

_LENGTH_BYTES = 8  # A safetensors file has the header's length, a JSON header, and then the data.
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_MEGABYTE = 1_000_000
_CHUNK_BYTES = 32 * _MEGABYTE
_LISTING_FILE = "listing.json"


@dataclass(frozen=True)
class RemoteWeights:
    """The weights file of one commit of a model."""

    repository: str
    commit: str
    sha256: str
    data_offset: int
    tensors: dict[str, dict[str, Any]]
    """The header's entries, by tensor name."""

    @classmethod
    def open(cls, repository: str, commit: str) -> Self | None:
        """Return None if the weights are sharded, or the server has no ranges or no file hash.

        The result is cached, so only the first call makes requests.
        """

        def write_listing(directory: Path) -> None:
            with translate_download_errors(repository, "model", commit):
                (directory / _LISTING_FILE).write_text(
                    json.dumps(_fetch_listing(repository, commit))
                )

        key = f"tensors-{hash_value([repository, commit])}"
        path = get_or_build_directory("tables", key, None, write_listing) / _LISTING_FILE
        listing = json.loads(path.read_bytes())
        return cls(repository, commit, *listing) if listing else None

    def download_tensors(self, prefix: str, directory: Path) -> None:
        """Write the tensors whose names start with `prefix` as the weights file of `directory`."""
        names = [name for name in self.tensors if name.startswith(prefix)]
        header, byte_count = {}, 0
        spans: list[list[int]] = []
        for name in sorted(names, key=lambda name: self.tensors[name]["data_offsets"]):
            start, end = self.tensors[name]["data_offsets"]
            offsets = [byte_count, byte_count := byte_count + end - start]
            header[name] = self.tensors[name] | {"data_offsets": offsets}
            if spans and spans[-1][1] == start:
                spans[-1][1] = end
            else:
                spans.append([start, end])
        encoded_header = json.dumps(header).encode()
        encoded_header += b" " * (-len(encoded_header) % _LENGTH_BYTES)  # aligns the data
        label = f"Downloading {self.repository}"
        with (
            (directory / WEIGHTS_FILE).open("wb") as file,
            create_progress_bar(label, byte_count // _MEGABYTE, "MB") as progress,
        ):
            file.write(len(encoded_header).to_bytes(_LENGTH_BYTES, "little") + encoded_header)
            for start, end in spans:
                for offset in range(start, end, _CHUNK_BYTES):
                    size = min(_CHUNK_BYTES, end - offset)
                    with translate_download_errors(self.repository, "model", self.commit):
                        url = _get_url(self.repository, self.commit)
                        chunk = _fetch_range(url, self.data_offset + offset, size)
                    file.write(chunk)
                    progress.update(size // _MEGABYTE)


def _get_url(repository: str, commit: str) -> str:
    from huggingface_hub import hf_hub_url

    return hf_hub_url(repository, WEIGHTS_FILE, revision=commit)


def _fetch_listing(repository: str, commit: str) -> tuple[str, int, dict[str, Any]] | None:
    from huggingface_hub import constants, errors, get_hf_file_metadata, utils

    url = _get_url(repository, commit)
    try:
        etag = get_hf_file_metadata(url, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT).etag or ""
    except errors.EntryNotFoundError:
        return None
    # A streamed response is not read, so a server that ignores the range sends no gigabytes.
    with utils.http_stream_backoff("GET", url, **_get_range_options(0, 1)) as response:
        utils.hf_raise_for_status(response)
        if response.status_code != 206 or not re.fullmatch("[0-9a-f]{64}", etag):
            return None
    length = int.from_bytes(_fetch_range(url, 0, _LENGTH_BYTES), "little")
    if length > _MAX_HEADER_BYTES:
        raise ValueError(f"{WEIGHTS_FILE} is not a safetensors file")
    return etag, _LENGTH_BYTES + length, json.loads(_fetch_range(url, _LENGTH_BYTES, length))


def _fetch_range(url: str, offset: int, size: int) -> bytes:
    from huggingface_hub import utils

    response = utils.http_backoff("GET", url, **_get_range_options(offset, size))
    utils.hf_raise_for_status(response)
    if len(response.content) != size:
        raise OSError(f"received {len(response.content):,} bytes of {WEIGHTS_FILE}, not {size:,}")
    return response.content


def _get_range_options(offset: int, size: int) -> dict[str, Any]:
    from huggingface_hub import constants, utils

    headers = {"Range": f"bytes={offset}-{offset + size - 1}", "Accept-Encoding": "identity"}
    return {
        "headers": utils.build_hf_headers(headers=headers),
        "timeout": constants.HF_HUB_DOWNLOAD_TIMEOUT,
    }
