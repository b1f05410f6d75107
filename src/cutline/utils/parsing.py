"""JSON and TOML parsing with a limit on nesting depth, so that no later recursion overflows."""

import json
import tomllib
from collections.abc import Callable
from typing import Any

MAX_NESTING_DEPTH = 100


def parse_json(text: str | bytes) -> Any:
    """Raises ValueError if `text` is malformed or exceeds MAX_NESTING_DEPTH."""
    return _parse_with_depth_limit(json.loads, text)


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError if `text` is malformed or exceeds MAX_NESTING_DEPTH."""
    return dict(_parse_with_depth_limit(tomllib.loads, text))


def _parse_with_depth_limit[Text](parse: Callable[[Text], Any], text: Text) -> Any:
    try:
        document = parse(text)
    except RecursionError:
        pass
    else:
        containers = [document] if isinstance(document, dict | list) else []
        for _ in range(MAX_NESTING_DEPTH):
            containers = [
                child
                for parent in containers
                for child in (parent.values() if type(parent) is dict else parent)
                if type(child) is dict or type(child) is list
            ]
            if not containers:
                return document
    raise ValueError(f"nesting is too deep: the limit is {MAX_NESTING_DEPTH} levels")
