"""The columns and generation options in a request's query string and form fields."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, Json, ValidationError

from cutline.data.input_columns import select_input_values
from cutline.errors import CutlineError
from cutline.inference.generation import GenerationConfig
from cutline.inference.model import Model

MAX_REQUESTED_CAPTIONS = 10
MAX_FIELD_LENGTH = 10_000

type _Cell = str | int | float | list[str] | None


class _Fields(BaseModel):
    columns: Json[dict[str, _Cell]] | None = Field(
        None, description="A JSON object with the value of each column that /info lists."
    )
    num_captions: int | None = Field(
        None, ge=1, le=MAX_REQUESTED_CAPTIONS, description="The number of distinct captions."
    )
    prefix: str | None = Field(None, description="Text that starts each caption.")
    banned_words: str = Field("", description="Words never to write, separated by commas.")
    max_words: int | None = Field(None, ge=1, description="The most words in a caption.")
    max_characters: int | None = Field(None, ge=1, description="The most characters in a caption.")


QUERY_PARAMETERS: list[dict[str, Any]] = [
    {
        "name": name,
        "in": "query",
        "description": field.description,
        "schema": {"type": "integer" if field.annotation == int | None else "string"},
    }
    for name, field in _Fields.model_fields.items()
]


@dataclass(frozen=True)
class RequestOptions:
    config: GenerationConfig
    columns: Mapping[str, str]


def parse_request_options(
    pairs: Iterable[tuple[str, str]], model: Model, defaults: GenerationConfig
) -> RequestOptions:
    """A field that is no option is a column. Banned words add to the server's own."""
    values: dict[str, list[str]] = {}
    for name, value in pairs:
        values.setdefault(name, []).append(value)
    fields = {name: ("," if name == "banned_words" else "; ").join(values[name]) for name in values}
    if oversized := [name for name, value in fields.items() if len(value) > MAX_FIELD_LENGTH]:
        raise CutlineError(f"{oversized[0]} has over {MAX_FIELD_LENGTH:,} characters, the limit.")
    try:
        options = _Fields.model_validate({name: fields[name] for name in fields if fields[name]})
    except ValidationError as error:
        detail = error.errors()[0]
        raise CutlineError(f"{detail['loc'][0]} is invalid. {detail['msg']}.") from None
    row = {name: value for name, value in fields.items() if name not in _Fields.model_fields}
    columns = select_input_values(
        "The request",
        row | (options.columns or {}),
        model.input_columns,
        model.checked_columns,
        "Send it as a query parameter or a form field.",
    )
    overrides = options.model_dump(exclude={"columns"}, exclude_none=True)
    overrides["banned_words"] = [*(defaults.banned_words or ()), options.banned_words]
    return RequestOptions(model.create_generation_config(**vars(defaults) | overrides), columns)
