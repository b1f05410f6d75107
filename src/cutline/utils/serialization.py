"""Dataclasses to and from JSON values, under keys that do not change when a field is renamed."""

import dataclasses
import functools
import os
import typing
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class Key:
    """The serialized name of a field: `hidden_size: Annotated[int, Key("width")]`.

    A field without one is serialized under its own name. One with `repr=False` is omitted.
    """

    name: str
    omit_if_none: bool = False
    """For a field added to a stored or hashed class, whose existing values must not change."""


@dataclasses.dataclass(frozen=True)
class SerializedField:
    name: str
    key: str
    annotation: Any
    omit_if_none: bool


@functools.cache
def list_serialized_fields(dataclass_type: type[Any]) -> list[SerializedField]:
    fields = []
    for field in dataclasses.fields(dataclass_type):
        annotation, key = field.type, Key(field.name)
        if typing.get_origin(annotation) is typing.Annotated:
            annotation, *metadata = typing.get_args(annotation)
            key = next((entry for entry in metadata if isinstance(entry, Key)), key)
        if field.repr:
            fields.append(SerializedField(field.name, key.name, annotation, key.omit_if_none))
    return fields


def serialize(value: Any) -> Any:
    """Convert `value` to dictionaries, lists and scalars. A path becomes a string."""
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, Mapping):
        return {key: serialize(member) for key, member in value.items()}
    if isinstance(value, list | tuple):
        return [serialize(member) for member in value]
    if dataclasses.is_dataclass(value):
        dataclass_type: type = type(value)
        fields = list_serialized_fields(dataclass_type)
        return {
            field.key: serialize(member)
            for field in fields
            if (member := getattr(value, field.name)) is not None or not field.omit_if_none
        }
    return os.fspath(value) if isinstance(value, os.PathLike) else str(value)


def deserialize[T](dataclass_type: type[T], stored: Mapping[str, Any]) -> T:
    """Invert `serialize` for a dataclass of scalars, tuples and (optional) such dataclasses.

    Raises KeyError for an unknown key, and TypeError for a missing one.
    """
    fields = {
        field.key: field for field in list_serialized_fields(typing.cast(type, dataclass_type))
    }
    arguments = {}
    for key, value in stored.items():
        field = fields[key]
        for option in (field.annotation, *typing.get_args(field.annotation)):
            if isinstance(option, type) and dataclasses.is_dataclass(option) and value is not None:
                value = deserialize(option, value)
        arguments[field.name] = tuple(value) if isinstance(value, list) else value
    return dataclass_type(**arguments)
