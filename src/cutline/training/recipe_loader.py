"""Loading of recipes: TOML files and overrides, merged in order of precedence."""

import difflib
import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError

from cutline.data.dataset import StrPath
from cutline.data.tables import read_text
from cutline.errors import CutlineError
from cutline.features.extractor import DEFAULT_ENCODER_SETTINGS
from cutline.models.model_directory import RECIPE_FILE, ModelDirectory
from cutline.training.config import Recipe, format_toml_value
from cutline.training.settings import (
    Overrides,
    format_validation_error,
    parse_value,
    split_overrides,
)
from cutline.utils.input_guard import record_inputs
from cutline.utils.parameter_names import format_parameter
from cutline.utils.parsing import parse_toml

_BUILTIN_DIRECTORY = Path(__file__).parent / "recipes"
_TIER_TABLES = ("by_size", "with_template", "with_columns", "with_text")
_RECIPE_KEYS = [
    f"{section}.{name}"
    for section, field in Recipe.model_fields.items()
    if field.annotation
    for name in field.annotation.model_fields
]
# The keys that define the architecture. A run that starts from a parent model inherits them.
_ARCHITECTURE_KEY_PREFIXES = (
    *(f"encoder.{name}" for name in ("name", "size", "grid", "merges")),
    *(f"text.{name}" for name in ("read", "size", "layers", "recognizer")),
    *("bridge.", "vocabulary.", "decoder.", "model.kind", "adapter."),
)
# The keys that a kind of model reads, apart from those of a compact model.
_SHARED_KEY_PREFIXES = (
    "model.",
    "training.seed",
    *(f"encoder.{name}" for name in ("name", "size", "grid", "merges", "precision")),
)
_KEY_PREFIXES_BY_KIND = {
    "retrieval": _SHARED_KEY_PREFIXES,
    "adapter": (
        *_SHARED_KEY_PREFIXES,
        *("adapter.", "training.", "self_critical."),
        *(f"regularisation.{name}" for name in ("dropout", "label_smoothing", "consensus")),
    ),
}
_ALIASES = {"default": "compact"}


@dataclass(frozen=True)
class RecipeLayers:
    """In rising precedence: the compact recipe, the kind's, the parent's, the named, overrides."""

    description: str
    layers: tuple[dict[str, Any], ...]
    inherited_values: Mapping[str, Any]
    """The parent model's architecture, by key. It cannot be overridden."""
    overridden_keys: frozenset[str] = frozenset()
    uses_template_tiers: bool = False
    uses_column_tiers: bool = False

    @classmethod
    def load(
        cls,
        name: StrPath | None = None,
        overrides: Overrides = (),
        parent: ModelDirectory | None = None,
    ) -> Self:
        """Load the built-in recipe or TOML file `name`, and validate it with `overrides`."""
        named_layer = _read_recipe_file(str(name)) if name else {}
        values = _parse_overrides(overrides)
        kind = _find_requested_kind(named_layer, values)
        layers = [{"encoder": dict(DEFAULT_ENCODER_SETTINGS)}, _read_recipe_file("compact")]
        layers.append(_read_recipe_file(kind) if kind in _KEY_PREFIXES_BY_KIND else {})
        inherited_values = {}
        if parent:
            layers.append(_read_model_recipe(parent))
            parent_recipe = cls("", tuple(layers), {}).resolve(math.inf)
            inherited_values = {
                key: parent_recipe.get_value(key)
                for key in _RECIPE_KEYS
                if key.startswith(_ARCHITECTURE_KEY_PREFIXES)
                and (parent.config.kind == "compact" or not key.startswith("encoder."))
            }
        loaded = cls(str(named_layer.get("about", "")), (*layers, named_layer), inherited_values)
        if kind:
            loaded._check_not_inherited("model.kind", kind)
        return loaded.with_overrides(values)

    def with_chosen_kind(self, kind: str, variant: str = "") -> Self:
        """Use the built-in recipe `variant` or `kind`, with refitting, below the overrides."""
        name = variant or kind
        layer = {} if name == "compact" else _read_recipe_file(name)
        layer["model"] = {"kind": kind, "refit": "auto"}
        return replace(self, layers=(*self.layers[:2], layer, *self.layers[3:]))

    def with_overrides(self, overrides: Overrides) -> Self:
        """Add `overrides` as the top layers, and validate the result at every dataset size."""
        values = _parse_overrides(overrides)
        for key, value in values.items():
            self._check_not_inherited(key, value)
        added_layers = (
            _create_layer(*pair) for pair in {**values, **self.inherited_values}.items()
        )
        updated = replace(
            self,
            layers=(*self.layers, *added_layers),
            overridden_keys=self.overridden_keys | set(values),
        )
        for caption_count in (*updated.tier_sizes, math.inf):
            for use_ocr, use_template, use_columns in itertools.product((False, True), repeat=3):
                variant = replace(
                    updated, uses_template_tiers=use_template, uses_column_tiers=use_columns
                )
                kind = variant.resolve(caption_count, use_ocr).model.kind
        for key in values:
            if not is_key_used(key, kind):
                raise CutlineError(f"{key} has no effect with model.kind='{kind}'.")
        return updated

    def check_value(self, key: str, value: Any) -> None:
        """Raise CutlineError if `value` is invalid for `key` whatever the other settings are."""
        self._check_not_inherited(key, value)
        try:
            Recipe.model_validate(_create_layer(key, value))
        except ValidationError as error:
            if any(details["type"] != "missing" for details in error.errors()):
                raise CutlineError(f"Recipe setting {format_validation_error(error)}") from None

    def _check_not_inherited(self, key: str, value: Any) -> None:
        value = tuple(value) if isinstance(value, list) else value
        if (inherited_value := self.inherited_values.get(key, value)) != value:
            raise CutlineError(
                f"{key} cannot change from {inherited_value!r} to {value!r}: it is inherited from "
                f"the model in {format_parameter('from_model')}."
            )

    @property
    def tier_sizes(self) -> list[int]:
        """The `up_to_captions` of every tier table, ascending."""
        tiers = (
            tier for layer in self.layers for name in _TIER_TABLES for tier in layer.get(name, [])
        )
        return sorted({tier["up_to_captions"] for tier in tiers})

    @property
    def has_template_tiers(self) -> bool:
        return any(layer.get("with_template") for layer in self.layers)

    def resolve(self, caption_count: float, use_ocr: bool = False) -> Recipe:
        """Merge the layers for a dataset with `caption_count` training captions.

        In each layer, the smallest `by_size` tier that fits overrides the layer's own values. So
        do then, if they are in use, the smallest tiers of the other tables that fit.
        """
        use_columns = self.uses_column_tiers and not use_ocr
        is_used = True, self.uses_template_tiers, use_columns, use_ocr
        table_names = list(itertools.compress(_TIER_TABLES, is_used))
        merged: dict[str, dict[str, Any]] = {}
        for layer in self.layers:
            tiers: list[dict[str, Any]] = [
                min(
                    (
                        tier
                        for tier in layer.get(name, [])
                        if caption_count <= tier["up_to_captions"]
                    ),
                    key=lambda tier: tier["up_to_captions"],
                    default={},
                )
                for name in table_names
            ]
            for table in (layer, *tiers):
                for section, values in table.items():
                    if section not in ("about", *_TIER_TABLES, "up_to_captions"):
                        _merge_section(merged, section, values)
        try:
            return Recipe.model_validate(merged)
        except ValidationError as error:
            raise CutlineError(f"Recipe setting {format_validation_error(error)}") from None


def list_builtin_recipes() -> list[str]:
    return sorted([*_ALIASES, *(path.stem for path in _BUILTIN_DIRECTORY.glob("*.toml"))])


def is_key_used(key: str, kind: str) -> bool:
    if kind == "compact":
        return not key.startswith("adapter.")
    return key.startswith(_KEY_PREFIXES_BY_KIND[kind])


def resolve_key(key: str) -> str:
    """Expand a short key: `epochs` is `training.epochs`, and `encoder` is `encoder.name`."""
    for full_key in (key, f"training.{key}", f"{key}.name", f"{key}.kind", f"{key}.read"):
        if full_key in _RECIPE_KEYS:
            return full_key
    matches = [full_key for full_key in _RECIPE_KEYS if key == full_key.partition(".")[2]]
    # `layers` is the decoder's and `kind` the bridge's, although other sections have them too.
    matches = [key for key in matches if not key.startswith(("text.", "model."))] or matches
    if len(matches) != 1:
        raise _create_unknown_key_error(key)
    return matches[0]


def _parse_overrides(overrides: Overrides) -> dict[str, Any]:
    return {
        resolve_key(key): value if isinstance(overrides, Mapping) else parse_value(value)
        for key, value in split_overrides(overrides, "settings").items()
    }


def _find_requested_kind(named_layer: dict[str, Any], values: dict[str, Any]) -> str:
    """Setting a key of [adapter] implies that kind. Return "" if nothing names a kind."""
    section = named_layer.get("model")
    kind = values.get("model.kind", section.get("kind") if isinstance(section, dict) else None)
    has_adapter_key = "adapter" in named_layer or any(key.startswith("adapter.") for key in values)
    return str(kind or ("adapter" if has_adapter_key else ""))


def _read_recipe_file(name: str) -> dict[str, Any]:
    is_builtin = name in list_builtin_recipes()
    path = _BUILTIN_DIRECTORY / f"{_ALIASES.get(name, name)}.toml" if is_builtin else Path(name)
    if not path.is_file():
        raise CutlineError(
            f"'{name}' is neither a file nor a recipe ({', '.join(list_builtin_recipes())})."
        )
    record_inputs([path])
    try:
        layer = parse_toml(read_text(path))
    except ValueError as error:
        raise CutlineError(f"{path} is not valid TOML: {error}.") from None
    for table_name in _TIER_TABLES:
        tiers = layer.get(table_name, [])
        if not isinstance(tiers, list) or not all(
            isinstance(tier, dict) and isinstance(tier.get("up_to_captions"), int) for tier in tiers
        ):
            raise CutlineError(
                f"{path}: each [[{table_name}]] table needs an integer up_to_captions."
            )
    return layer


def _read_model_recipe(model: ModelDirectory) -> dict[str, Any]:
    """A converted transformers checkpoint has no recipe file, so it gets that of `vit-gpt2`."""
    if model.config.has_onnx_graphs or model.config.adapter:
        return _read_recipe_file(str(model.get_file(RECIPE_FILE)))
    name, config = model.config.encoder.name, model.config.captioner
    sizes = {"width": config.hidden_size, "layers": config.num_layers, "heads": config.num_heads}
    recipe = RecipeLayers.load("vit-gpt2").resolve(math.inf)
    return recipe.with_updates(encoder={"name": name}, decoder={"name": name, **sizes}).model_dump()


def _create_unknown_key_error(key: str) -> CutlineError:
    full_keys = {
        spelling: full_key
        for full_key in reversed(_RECIPE_KEYS)
        for spelling in (full_key, full_key.partition(".")[2])
    }
    matches = difflib.get_close_matches(key, full_keys, n=1, cutoff=0.5)
    suggestion = f"Did you mean {full_keys[matches[0]]}? " if matches else ""
    return CutlineError(
        f"A recipe has no setting '{key}'. {suggestion}'cutline recipes compact' lists them."
    )


def _merge_section(merged: dict[str, dict[str, Any]], section: str, values: object) -> None:
    if not isinstance(values, dict):
        raise _create_unknown_key_error(section)
    for name in values:
        if f"{section}.{name}" not in _RECIPE_KEYS:
            raise _create_unknown_key_error(f"{section}.{name}")
    implied_values = {"least_steps": 0} if section == "training" and "epochs" in values else {}
    merged[section] = merged.get(section, {}) | implied_values | values


def _create_layer(key: str, value: Any) -> dict[str, Any]:
    section, _, name = key.partition(".")
    return {section: {name: str(value) if isinstance(value, Path) else value}}


def recipes() -> dict[str, str]:
    """List the built-in recipes.

    Returns:
        A one-line description of each recipe, by name.
    """
    return {
        name: f"Another name for {_ALIASES[name]}."
        if name in _ALIASES
        else RecipeLayers.load(name).description
        for name in list_builtin_recipes()
    }


def recipe_text(name: str) -> str:
    """Format a recipe as a complete TOML file, with a comment that describes each key.

    Args:
        name: A built-in recipe's name, or the path of a TOML file.

    Returns:
        TOML that trains the same model as `name`.

    Raises:
        CutlineError: The recipe does not exist or is invalid.
    """
    layers = RecipeLayers.load(name)
    base = layers.resolve(math.inf)
    text = (
        f"# {layers.description}\n\n{base.to_toml()}"
        "\n# With fewer captions, the smallest by_size table that fits overrides the above."
        "\n# So do then with_template if the captions follow one, and either with_text for OCR"
        "\n# or with_columns for a compact model with input columns.\n"
    )
    sizes = layers.tier_sizes
    by_size = (_format_tier("by_size", size, layers.resolve(size), base) for size in sizes)
    with_text = (
        _format_tier("with_text", size, layers.resolve(size, True), layers.resolve(size))
        for size in sizes
    )
    template_layers = replace(layers, uses_template_tiers=True)
    with_template = (
        _format_tier("with_template", size, template_layers.resolve(size), layers.resolve(size))
        for size in sizes
        if layers.has_template_tiers
    )
    column_layers = replace(layers, uses_column_tiers=True)
    with_columns = (
        _format_tier("with_columns", size, column_layers.resolve(size), layers.resolve(size))
        for size in sizes
        if base.model.kind == "compact"
    )
    return "".join([text, *by_size, *with_template, *with_columns, *with_text])


def _format_tier(table_name: str, size: int, recipe: Recipe, base: Recipe) -> str:
    """Format the values of `recipe` that differ from `base` as a tier table."""
    changed_keys = {key for key in _RECIPE_KEYS if recipe.get_value(key) != base.get_value(key)}
    if "training.epochs" in changed_keys:
        changed_keys.add("training.least_steps")  # setting only epochs would disable it
    return f"\n[[{table_name}]]\nup_to_captions = {size}\n" + "".join(
        f"{key} = {format_toml_value(recipe.get_value(key))}\n"
        for key in _RECIPE_KEYS
        if key in changed_keys
    )
