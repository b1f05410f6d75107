"""The pydantic base of every settings class, and the parsing of KEY=VALUE overrides."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from cutline.errors import CutlineError
from cutline.utils.parameter_names import format_parameter
from cutline.utils.parsing import parse_toml

type Overrides = Mapping[str, Any] | Iterable[str]
"""A mapping from keys to values, or strings of the form `KEY=VALUE`."""


class Settings(BaseModel):
    """Immutable, validated settings. An attribute's docstring is its user-facing description."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False
    )

    @classmethod
    def parse_overrides(cls, overrides: Overrides, label: str) -> dict[str, Any]:
        """Validate case-insensitive `overrides` and return only those keys, with typed values.

        Every field of `cls` must have a default. `label` names the class in error messages.
        """
        values = {
            key.lower(): str(value).strip().lower()
            for key, value in split_overrides(overrides, "settings").items()
        }
        if unknown_keys := [key for key in values if key not in cls.model_fields]:
            raise CutlineError(
                f"{label} has no setting '{unknown_keys[0]}'. "
                f"Its settings are: {', '.join(cls.model_fields)}."
            )
        try:
            return cls.model_validate(values).model_dump(exclude_unset=True)
        except ValidationError as error:
            raise CutlineError(f"Invalid setting {format_validation_error(error)}") from None


def split_overrides(overrides: Overrides, parameter: str) -> dict[str, Any]:
    """Return `overrides` as a dictionary. The value of a `KEY=VALUE` string stays a string."""
    if isinstance(overrides, Mapping):
        return {key.strip(): value for key, value in overrides.items()}
    values = {}
    for assignment in [overrides] if isinstance(overrides, str) else overrides:
        key, separator, value = map(str.strip, assignment.partition("="))
        if not separator:
            raise CutlineError(
                f"{format_parameter(parameter)} takes KEY=VALUE, not '{assignment}'."
            )
        values[key] = value
    return values


def parse_value(text: str) -> Any:
    """Parse `text` as a TOML value. Return it unchanged if it is not one."""
    try:
        return parse_toml(f"value = {text}")["value"]
    except ValueError:
        return text


def format_validation_error(error: ValidationError) -> str:
    """Format the first error as `key=value: reason.`, or `section: reason.` for a whole section."""
    details = min(error.errors(), key=lambda entry: entry["type"] == "missing")
    key = ".".join(map(str, details["loc"][:2]))
    value = "" if isinstance(details["input"], dict) else f"={details['input']!r}"
    return f"{key}{value}: {details['msg'].removeprefix('Value error, ')}."
