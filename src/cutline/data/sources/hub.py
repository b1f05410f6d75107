"""Downloading the files of a Hugging Face dataset repository that a reading needs."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Self
from urllib.parse import unquote

from cutline.data.dataset import StrPath
from cutline.data.directories import FileTree, is_system_file
from cutline.data.formats.registry import is_annotation_name
from cutline.data.sources.archives import is_archive_name
from cutline.data.sources.declared_files import CARD_NAME
from cutline.utils.hub import HUB_NAME, download_snapshot, translate_download_errors
from cutline.utils.parallel import parallel_map
from cutline.utils.progress import create_progress_bar

# Separators are matched loosely, because Path() collapses "://" to ":/".
_DATASET_ID = re.compile(
    r"(?P<scheme>(?:hf:/+|https:/+(?:huggingface|hf)\.co/)datasets/)?"
    rf"(?P<name>{HUB_NAME.pattern})"
    r"(?:(?:@|(?(scheme)/(?:tree|blob|resolve)/|@))(?P<revision>refs/(?:convert|pr)/[^/]+|[^/\s]+))?"
    r"(?(scheme)(?:/(?P<path>.*))?|/?)"
)
_MAX_CONCURRENT_DOWNLOADS = 8


@dataclass(frozen=True)
class HubDatasetId:
    name: str
    revision: str | None
    path: str
    """A file, a directory or a glob in the repository, or an empty string for all of it."""

    @classmethod
    def parse(cls, source: StrPath) -> Self | None:
        """Parse `OWNER/NAME[@REVISION]`, or its `hf://` or web URL. None if it is a local path."""
        text = source if isinstance(source, str) else Path(source).as_posix()
        if os.path.exists(text) or not (match := _DATASET_ID.fullmatch(text)):
            return None
        # If the directory 'data' exists, 'data/crads' is a typo and not the name of a dataset.
        is_typo = (
            Path(match["name"]).parent.exists() or is_annotation_name(text) or is_archive_name(text)
        )
        if is_typo and not match["scheme"]:
            return None
        revision = match["revision"] and unquote(match["revision"])
        return cls(match["name"], revision, unquote(match["path"] or "").strip("/"))


class HubTree(FileTree):
    """A repository's files at one commit. Each is listed, and downloaded only when fetched."""

    def __init__(self, dataset_id: HubDatasetId) -> None:
        from huggingface_hub import get_cached_repo_tree
        from huggingface_hub.errors import CachedRepoTreeNotFoundError

        name, revision = dataset_id.name, dataset_id.revision
        # The second pattern makes the snapshot exist for offline use if there is no card.
        super().__init__(
            download_snapshot(name, "dataset", [CARD_NAME, ".gitattributes"], revision)
        )
        self._dataset_id = dataset_id
        self._remote_names: set[str] = set()
        try:
            files = get_cached_repo_tree(name, repo_type="dataset", revision=self.root.name)
        except CachedRepoTreeNotFoundError:  # offline, with a snapshot that another client made
            return
        paths = (file.path.split("/") for file in files)
        visible = [parts for parts in paths if not any(map(is_system_file, parts))]
        # The order is that of `walk_directory`.
        self.names = [
            "/".join(parts) for parts in sorted(visible, key=lambda parts: (parts[:-1], parts[-1]))
        ]
        self._remote_names = set(self.names)
        self._virtual_names.update(self.names)

    def fetch_files(self, names: Iterable[str]) -> None:
        from huggingface_hub import hf_hub_download

        repository, commit = self._dataset_id.name, self.root.name

        def download_file(name: str) -> None:
            hf_hub_download(repository, name, repo_type="dataset", revision=commit)

        missing = [
            name
            for name in dict.fromkeys(names)
            if name in self._remote_names and not (self.root / name).exists()
        ]
        if not missing:
            return
        with (
            translate_download_errors(repository, "dataset", self._dataset_id.revision),
            create_progress_bar("Downloading", len(missing), "file") as progress_bar,
        ):
            for _ in parallel_map(download_file, missing, _MAX_CONCURRENT_DOWNLOADS):
                progress_bar.update()
