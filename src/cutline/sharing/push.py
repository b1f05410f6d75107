"""`cutline.push`: upload a model to a repository on the Hugging Face hub."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi, get_token
from huggingface_hub.errors import HfHubHTTPError

from cutline.data.dataset import StrPath
from cutline.errors import CutlineError, format_truncated_list
from cutline.models.model_directory import ModelDirectory
from cutline.sharing.model_files import collect_model_files
from cutline.utils.hub import LOGIN_HINT, download_snapshot, parse_model_id
from cutline.utils.input_guard import MANIFEST_FILE
from cutline.utils.parameter_names import format_parameter
from cutline.utils.version import __version__


@dataclass(frozen=True)
class PushResult:
    """The result of `push`."""

    repository: str
    """The repository's name, as OWNER/NAME."""
    revision: str
    """The commit hash. `OWNER/NAME@REVISION` always loads this version."""
    url: str
    """The repository's web page."""
    private: bool
    """Whether the repository is private."""
    files: list[str]
    """The model's files in the repository."""
    bytes: int
    """The total size of those files."""


def push(
    model: StrPath,
    repository: str,
    *,
    public: bool = False,
    publish_captions: bool = False,
    message: str | None = None,
    overwrite: bool = False,
) -> PushResult:
    """Upload a model or an export to the Hugging Face hub, as one commit.

    The token comes from `hf auth login` or the variable HF_TOKEN.

    Args:
        model: The directory of a Cutline captioning model or ONNX export.
        repository: `OWNER/NAME`, or `OWNER/NAME@BRANCH`. Either is created if it does not exist.
        public: Whether the repository is public. An existing one's visibility must match.
        publish_captions: Allow a public upload of a model that stores its training captions.
        message: The commit message.
        overwrite: Replace files in the repository that are not from an earlier `push`.

    Returns:
        The repository, the commit and the uploaded files.

    Raises:
        CutlineError: The model is incomplete, the upload would publish or replace something
            without the parameter that allows it, the token is missing or lacks write access, or
            a request fails.
    """
    directory = ModelDirectory.open(Path(model).expanduser())
    try:
        name, branch = parse_model_id(repository)
    except CutlineError:
        raise CutlineError(
            f"The repository must be OWNER/NAME or OWNER/NAME@BRANCH, not '{repository}'."
        ) from None
    if public and directory.contains_captions and not publish_captions:
        raise CutlineError(
            f"{model} stores its training captions, and anyone could read them in a public "
            f"repository. Omit {format_parameter('public', True)}, or pass "
            f"{format_parameter('publish_captions', True)}."
        )
    contents = collect_model_files(directory, f"{name}@{branch}" if branch else name)
    if not get_token():
        raise CutlineError(f"Uploading requires a token with write access: {LOGIN_HINT}.")

    api = HfApi()
    with _translate_upload_errors(name):
        url = api.create_repo(name, private=not public, exist_ok=True)
        _check_visibility(name, bool(api.model_info(name).private), public)
        if branch and branch != "main":
            api.create_branch(name, branch=branch, exist_ok=True)
        info = api.model_info(name, revision=branch)
        existing_names = {sibling.rfilename for sibling in info.siblings or ()}
        pushed_names = _list_pushed_files(name, info.sha, existing_names)
        if not overwrite:
            _check_replaced_files(name, contents, existing_names - pushed_names)
        commit = api.create_commit(
            name,
            [
                *(CommitOperationAdd(path, content) for path, content in contents.items()),
                *map(CommitOperationDelete, sorted(pushed_names - contents.keys())),
            ],
            commit_message=message or f"Upload a model with Cutline {__version__}",
            revision=branch,
            parent_commit=info.sha,
        )
    sizes = (
        content.stat().st_size if isinstance(content, Path) else len(content)
        for content in contents.values()
    )
    return PushResult(name, commit.oid, str(url), not public, sorted(contents), sum(sizes))


def _check_visibility(name: str, is_private: bool, public: bool) -> None:
    """The visibility is never changed, because that would expose or hide earlier commits too."""
    parameter = format_parameter("public", True)
    if is_private and public:
        raise CutlineError(
            f"The repository '{name}' is private. Omit {parameter}, or make the repository public "
            "in its settings, which also publishes its earlier commits."
        )
    if not is_private and not public:
        raise CutlineError(
            f"The repository '{name}' is public. Pass {parameter} to upload to it, or name another."
        )


def _list_pushed_files(name: str, commit: str | None, existing_names: set[str]) -> set[str]:
    """Return the files of the model that the last `push` uploaded, if there was one."""
    if MANIFEST_FILE not in existing_names:
        return set()
    snapshot = download_snapshot(name, "model", [MANIFEST_FILE], commit, show_progress=False)
    manifest = snapshot / MANIFEST_FILE
    return {MANIFEST_FILE, *manifest.read_text("utf-8", "replace").splitlines()} & existing_names


def _check_replaced_files(
    name: str, contents: Mapping[str, object], other_names: Collection[str]
) -> None:
    if replaced := sorted(path for path in contents if path in other_names):
        raise CutlineError(
            f"The repository '{name}' has files that Cutline did not upload: "
            f"{format_truncated_list(replaced)}. Pass {format_parameter('overwrite', True)} to "
            "replace them."
        )


@contextmanager
def _translate_upload_errors(name: str) -> Iterator[None]:
    try:
        yield
    except CutlineError:
        raise
    except Exception as error:  # The hub's client raises its HTTP library's errors as they are.
        cause, hint = str(error).strip().partition("\n")[0], ""
        if isinstance(error, HfHubHTTPError):
            cause = f"status {error.response.status_code}: {error.server_message or cause}"
            if error.response.status_code in (401, 403):
                hint = f" The token needs write access to it: {LOGIN_HINT}."
        raise CutlineError(f"Uploading to '{name}' failed ({cause}).{hint}") from error
