"""The files and splits that a dataset declares, by the conventions of Hugging Face `datasets`."""

import posixpath
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cutline.data.dataset import Reading, normalize_split_name
from cutline.data.directories import FileTree, is_image_name
from cutline.data.names import get_basename, get_directory
from cutline.data.tables import TableFile
from cutline.data.tables.text import read_text, split_lines
from cutline.errors import CutlineError, format_truncated_list
from cutline.utils.parameter_names import format_parameter

CARD_NAME = "README.md"

_DATASET_DICT_NAME = "dataset_dict.json"
_FRONT_MATTER = re.compile(r"\s*---[ \t]*\n(.*?)\n---", re.DOTALL)
_GLOB_TOKEN = re.compile(r"(?:\*\*/)+|\*+|\?|\[!?[^\]]+\]|.", re.DOTALL)
_MAX_FRONT_MATTER_LENGTH = 5_000_000
_MAX_WILDCARDS = 6
_COMPANION_SUFFIXES = (".txt", ".caption", ".json")


@dataclass
class Selection:
    """The files of a directory that make up the dataset."""

    names: list[str]
    splits: dict[str, str] = field(default_factory=dict)
    """The declared split of each file that has one."""
    declaration: str = ""
    """What declares the files, if anything does."""
    class_names: dict[str, dict[str, str]] = field(default_factory=dict)
    """For each column of class indices, the name of each index."""
    warnings: list[str] = field(default_factory=list)


def select_files(tree: FileTree, reading: Reading) -> Selection:
    """Apply `data_files`, or else the dataset's own declaration, to the files of `tree`."""
    root, names = tree.root, tree.names
    card = _read_card(root / CARD_NAME) if CARD_NAME in names else {}
    configs = _list_configs(root / CARD_NAME, card) or _infer_configs(card, names)
    if reading.dataset_config and reading.dataset_config not in configs:
        available = format_truncated_list(list(configs), 20) or "none"
        raise CutlineError(
            f"{format_parameter('dataset_config', reading.dataset_config)} is not a config of this "
            f"dataset. Its {CARD_NAME} declares: {available}."
        )
    selection = Selection(list(names))
    if configs and (reading.dataset_config or not reading.data_files):
        name = reading.dataset_config or _choose_default_config(root / CARD_NAME, configs)
        selection = _apply_config(root / CARD_NAME, name, configs[name], names)
        selection.class_names = _read_class_names(card, name)
        if not selection.names and len(configs) == 1 and not reading.dataset_config:
            selection = Selection(list(names), warnings=selection.warnings)  # the card is outdated
        elif not selection.names:
            raise CutlineError(
                f"{selection.warnings[0]} Choose another config with "
                f"{format_parameter('dataset_config')}, "
                f"or files with {format_parameter('data_files')}."
            )
    elif _DATASET_DICT_NAME in names:
        tree.fetch_files([_DATASET_DICT_NAME])
        selection = _apply_dataset_dict(root / _DATASET_DICT_NAME, names)
    if patterns := reading.data_files:
        patterns = [patterns] if isinstance(patterns, str) else patterns
        if not (matches := match_patterns(selection.names, patterns)):
            raise CutlineError(
                f"{format_parameter('data_files', patterns)} matches no file in {root}."
            )
        selection.names = _add_companions(matches, selection.names)
    return selection


def match_patterns(names: Iterable[str], patterns: Sequence[str]) -> list[str]:
    """In a pattern, `**` matches across directories and `*` does not. One with no `/` is for the
    top level.
    """
    try:
        regex = re.compile("|".join(map(_translate_glob, patterns)), re.DOTALL)
    except re.error as error:
        raise CutlineError(f"Invalid glob in {format_truncated_list(patterns)}: {error}.") from None
    return list(filter(regex.fullmatch, names))


def _translate_glob(pattern: str) -> str:
    def translate_token(match: re.Match[str]) -> str:
        token = match[0]
        if token.startswith("**"):
            return "(?:.*/)?" if token.endswith("/") else ".*"
        if len(token) > 1:
            return token.replace("[!", "[^", 1)
        return {"*": "[^/]*", "?": "[^/]"}.get(token) or re.escape(token)

    if len(re.findall(r"\*+", pattern)) > _MAX_WILDCARDS:  # each multiplies the matching time
        raise CutlineError(f"The glob '{pattern}' has over {_MAX_WILDCARDS} wildcards, the limit.")
    regex = _GLOB_TOKEN.sub(translate_token, posixpath.normpath(pattern.replace("\\", "/")))
    return regex if re.search(r"[*?\[]", pattern) else f"{regex}(?:/.*)?"  # it may be a directory


def _add_companions(selected: Sequence[str], names: Sequence[str]) -> list[str]:
    """Annotation files may name any image. Images keep their sidecar and `metadata.*` files."""
    included, images = set(selected), list(filter(is_image_name, selected))
    if not images:
        return [name for name in names if name in included or is_image_name(name)]
    stems = {*images, *(name.rpartition(".")[0] for name in images)}
    directories = set(map(get_directory, images))
    ancestors = {parent for name in directories for parent in Path(name, "_").parents}
    return [
        name
        for name in names
        if name in included
        or (name.endswith(_COMPANION_SUFFIXES) and name.rpartition(".")[0] in stems)
        or (get_basename(name).startswith("metadata.") and Path(name).parent in ancestors)
    ]


def _read_card(path: Path) -> dict[str, Any]:
    try:
        text = "\n".join(split_lines(read_text(path)))
    except CutlineError:  # a file that is not text in one encoding is no dataset card
        return {}
    front_matter = _FRONT_MATTER.match(text)
    if not front_matter or not re.search("^(configs|dataset_info):", front_matter[1], re.MULTILINE):
        return {}
    import yaml

    class Loader(yaml.SafeLoader):
        """Reads each scalar as a string, so that the config `no` is not False."""

        yaml_implicit_resolvers: dict[Any, Any] = {}  # noqa: RUF012

    try:
        if len(front_matter[1]) > _MAX_FRONT_MATTER_LENGTH:
            raise ValueError(f"it has over {_MAX_FRONT_MATTER_LENGTH:,} characters, the limit")
        card = yaml.load(front_matter[1], Loader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        cause = " ".join(str(error).split())
        raise CutlineError(f"{path}: cannot read the YAML header ({cause}).") from None
    return card if isinstance(card, dict) else {}


def _list_configs(path: Path, card: dict[str, Any]) -> dict[str, dict[str, Any]]:
    configs = {}
    entries = card.get("configs")
    for entry in entries if isinstance(entries, list) else ():
        match entry:
            case {"config_name": str(name)}:
                configs[name] = entry
            case str():  # an older card only lists the names that its loading script defines
                pass
            case _:
                raise CutlineError(f"{path}: each entry of 'configs' needs a 'config_name'.")
    return configs


def _infer_configs(card: dict[str, Any], names: Sequence[str]) -> dict[str, dict[str, Any]]:
    """An older card names its configs only in `dataset_info`, and each has its own directory."""
    infos = card["dataset_info"] if isinstance(card.get("dataset_info"), list) else []
    declared = [info.get("config_name") for info in infos if isinstance(info, dict)]
    directories = sorted({name.partition("/")[0] for name in names if "/" in name}) if infos else []
    return {name: {"data_dir": name} for name in directories if name in declared}


def _choose_default_config(path: Path, configs: dict[str, dict[str, Any]]) -> str:
    defaults = [
        name
        for name, config in configs.items()
        if len(configs) == 1
        or name == "default"
        or config.get("default") in ("true", "True", "yes")
    ]
    if len(defaults) != 1:
        raise CutlineError(
            f"{path} declares several configs: {format_truncated_list(list(configs), 20)}. "
            f"Choose one with {format_parameter('dataset_config')}."
        )
    return defaults[0]


def _apply_config(path: Path, name: str, config: dict[str, Any], names: Sequence[str]) -> Selection:
    data_directory, entries = config.get("data_dir") or "", config.get("data_files") or "**"
    selection = Selection([], declaration=f"config {name}")
    selected: dict[str, set[str | None]] = {}
    for entry in entries if isinstance(entries, list) else [entries]:
        split, patterns = _parse_data_files_entry(path, entry)
        if not isinstance(data_directory, str):
            raise CutlineError(f"{path}: 'data_dir' must be a directory's name.")
        patterns = [posixpath.join(data_directory, pattern) for pattern in patterns]
        if not (matches := match_patterns(names, patterns)):
            selection.warnings.append(
                f"{path} declares {format_truncated_list(patterns)}, but no file matches."
            )
        for match in matches:
            selected.setdefault(match, set()).add(split)
    selection.names = _add_companions(list(selected), names) if selected else []
    selection.splits = {
        name: split for name, (split, *others) in selected.items() if split and not others
    }
    return selection


def _parse_data_files_entry(path: Path, entry: Any) -> tuple[str | None, list[str]]:
    match entry:
        case str():
            return None, [entry]
        case {"split": str(split), "path": str(pattern)}:
            return normalize_split_name(split), [pattern]
        case {"split": str(split), "path": [*patterns]} if set(map(type, patterns)) == {str}:
            return normalize_split_name(split), patterns
    raise CutlineError(f"{path}: each entry of 'data_files' must be a glob, or a split and a path.")


def _read_class_names(card: dict[str, Any], config_name: str) -> dict[str, dict[str, str]]:
    infos = card.get("dataset_info")
    class_names = {}
    for info in infos if isinstance(infos, list) else [infos]:
        if not isinstance(info, dict) or info.get("config_name", config_name) != config_name:
            continue
        for feature in info["features"] if isinstance(info.get("features"), list) else ():
            match feature:
                case {
                    "name": str(column),
                    "dtype": {"class_label": {"names": list() | dict() as names}},
                }:
                    pairs = names.items() if isinstance(names, dict) else enumerate(names)
                    class_names[column] = {
                        str(index): name for index, name in pairs if isinstance(name, str)
                    }
    return class_names


def _apply_dataset_dict(path: Path, names: Sequence[str]) -> Selection:
    """`save_to_disk` writes a directory for each split."""
    match TableFile(path).json:
        case {"splits": [*splits]} if set(map(type, splits)) == {str}:
            declared = {
                name: normalize_split_name(directory)
                for name in names
                if (directory := get_directory(name)) in splits and name.endswith(".arrow")
            }
            return Selection(_add_companions(list(declared), names), declared, _DATASET_DICT_NAME)
    raise CutlineError(f"{path} must list the names of the splits under 'splits'.")
