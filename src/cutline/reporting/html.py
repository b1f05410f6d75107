"""Renders reports as self-contained HTML pages, with embedded thumbnails and redacted URLs."""

import base64
import functools
import json
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jinja2

from cutline.errors import PictureError, redact_credentials
from cutline.utils.parallel import parallel_map

if TYPE_CHECKING:
    from cutline.data.images import ImageSource


DEFAULT_THUMBNAIL_SIZE = 160


def render_template(template: str, **values: Any) -> str:
    return _get_environment().get_template(template).render(**values)


def encode_thumbnails(paths: Iterable[Path], size: int = DEFAULT_THUMBNAIL_SIZE) -> dict[Path, str]:
    """Return a JPEG data URL for each path. An unreadable image maps to an empty string."""
    existing_paths = [path for path in dict.fromkeys(paths) if os.path.isfile(path)]
    data_urls = parallel_map(lambda path: encode_thumbnail(path, size), existing_paths)
    return defaultdict(str, zip(existing_paths, data_urls, strict=True))


def encode_thumbnail(image: "ImageSource", size: int = DEFAULT_THUMBNAIL_SIZE) -> str:
    from cutline.data.images import encode_jpeg_thumbnail

    try:
        content = encode_jpeg_thumbnail(image, size, quality=70)
    except PictureError:
        return ""
    return "data:image/jpeg;base64," + base64.b64encode(content).decode()


def _redact_value(value: object) -> object:
    """A dataset's columns may hold signed URLs. Markup is the templates' own, and is exempt."""
    is_url_text = type(value) is str and "://" in value
    return redact_credentials(str(value)) if is_url_text else value


def _dump_redacted_json(value: object, **options: Any) -> str:
    def redact_nested(node: object) -> object:
        if isinstance(node, dict):
            return {key: redact_nested(child) for key, child in node.items()}
        if isinstance(node, list | tuple):
            return list(map(redact_nested, node))
        return _redact_value(node)

    return json.dumps(redact_nested(value), **options)


@functools.cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(sorted(Path(__file__).parents[1].glob("*/templates"))),
        autoescape=jinja2.select_autoescape(["html", "svg"]),
        undefined=jinja2.StrictUndefined,
        finalize=_redact_value,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.policies["json.dumps_function"] = _dump_redacted_json
    environment.filters["thousands"] = "{:,}".format
    environment.filters["percent"] = "{:.1%}".format
    environment.filters["fixed"] = lambda value: "-" if value is None else f"{value:.3f}"
    return environment
