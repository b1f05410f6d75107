"""Search spaces: the settings that a study varies, and their distributions."""

import itertools
import math
import re
from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any

from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)

from cutline.errors import CutlineError
from cutline.training.config import Recipe, format_toml_value
from cutline.training.recipe_loader import RecipeLayers, is_key_used, resolve_key
from cutline.training.settings import Overrides, Settings, parse_value, split_overrides
from cutline.utils.parameter_names import format_parameter

_RANGE_PATTERN = re.compile(r"\s*([\d.eE+_-]*\d)\s*\.\.\s*([\d.eE+_-]+)\s*")
_MIN_LOG_SCALE_RATIO = 10


class SearchSpace:
    def __init__(self, distributions: dict[str, BaseDistribution]) -> None:
        self.distributions = distributions

    @staticmethod
    def from_settings(settings_type: type[Settings], fixed_keys: Container[str]) -> "SearchSpace":
        """Search every field of `settings_type` that is not in `fixed_keys`.

        A field must be a bool, a Literal of strings, or a number with `ge` and `le` bounds. A float
        with a positive lower bound is sampled on a log scale.
        """
        schemas = settings_type.model_json_schema()["properties"]
        return SearchSpace(
            {key: _create_distribution(schemas[key]) for key in schemas if key not in fixed_keys}
        )

    @property
    def size(self) -> float:
        """The number of combinations, which is infinite if any distribution is continuous."""
        grids = map(_list_values, self.distributions.values())
        return math.prod(len(values) or math.inf for values in grids)

    def iterate_combinations(self) -> Iterator[dict[str, Any]]:
        for values in itertools.product(*map(_list_values, self.distributions.values())):
            yield dict(zip(self.distributions, values, strict=True))

    def decode_settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        """Convert Optuna's sampled `parameters` to setting values."""
        return dict(parameters)


class RecipeSearchSpace(SearchSpace):
    """Recipe keys, each with a range `LOW..HIGH` or comma-separated choices."""

    def __init__(self, ranges: Overrides, recipe_layers: RecipeLayers) -> None:
        self.ranges = {
            resolve_key(key): str(text) for key, text in split_overrides(ranges, "search").items()
        }
        super().__init__({key: _parse_distribution(key, text) for key, text in self.ranges.items()})
        for key, distribution in self.distributions.items():
            for value in _list_bounds_or_choices(distribution):
                recipe_layers.check_value(key, value)

    def decode_settings(self, parameters: Mapping[str, Any]) -> dict[str, Any]:
        return {
            key: parse_value(value) if isinstance(value, str) else value
            for key, value in parameters.items()
        }

    def select_initial_values(self, recipe: Recipe) -> dict[str, Any]:
        """Return the values of `recipe` that lie inside the search space."""
        initial_values: dict[str, Any] = {}
        for key, distribution in self.distributions.items():
            value = recipe.get_value(key)
            if isinstance(distribution, CategoricalDistribution):
                if format_toml_value(value) in distribution.choices:
                    initial_values[key] = format_toml_value(value)
            elif isinstance(value, int | float):
                low, high = _list_bounds_or_choices(distribution)
                initial_values |= {key: value} if low <= value <= high else {}
        return initial_values


def get_default_ranges(recipe: Recipe, is_architecture_fixed: bool) -> dict[str, str]:
    """Return ranges for the most influential keys, widened to include the values of `recipe`."""
    if not recipe.training.epochs:
        rate = recipe.self_critical.rate
        ranges = {"self_critical.rate": (rate / 4, rate * 4), "self_critical.temperature": (0.2, 1)}
    else:
        ranges = {
            "training.rate": (recipe.training.rate / 4, recipe.training.rate * 4),
            "training.weight_decay": (0.01, 1.5),
            "regularisation.dropout": (0, 0.3),
            "regularisation.label_smoothing": (0, 0.2),
        }
        if recipe.bridge.kind != "linear":
            ranges |= {
                "regularisation.feature_dropout": (0, 0.6),
                "regularisation.feature_noise": (0, 1.2),
                "regularisation.region_dropout": (0, 0.8),
            }
        if not (is_architecture_fixed or recipe.decoder.name):
            ranges["decoder.layers"] = 1, 3
    return {
        key: f"{min(low, recipe.get_value(key))}..{max(high, recipe.get_value(key))}"
        for key, (low, high) in ranges.items()
        if is_key_used(key, recipe.model.kind)
    }


def _create_distribution(schema: dict[str, Any]) -> BaseDistribution:
    """Convert the JSON schema of one field."""
    if schema["type"] == "integer":
        return IntDistribution(schema["minimum"], schema["maximum"])
    if schema["type"] == "number":
        return FloatDistribution(schema["minimum"], schema["maximum"], log=schema["minimum"] > 0)
    return CategoricalDistribution(schema.get("enum", (True, False)))


def _parse_distribution(key: str, text: str) -> BaseDistribution:
    if not (bounds := _RANGE_PATTERN.fullmatch(text)):
        choices = parse_value(f"[{text}]")
        if not isinstance(choices, list):
            choices = [parse_value(choice.strip()) for choice in text.split(",")]
        if not choices:
            raise CutlineError(f"{format_parameter('search')} has no choices for {key}.")
        # Optuna stores only scalars, and a choice may be a list or a table.
        return CategoricalDistribution(list(dict.fromkeys(map(format_toml_value, choices))))
    try:
        low, high = map(float, bounds.groups())
        is_log_scale = low > 0 and high / low >= _MIN_LOG_SCALE_RATIO
        if Recipe.is_integer_key(key):
            return IntDistribution(int(bounds[1]), int(bounds[2]), log=is_log_scale)
        return FloatDistribution(low, high, log=is_log_scale)
    except ValueError:
        number_type = "integers" if Recipe.is_integer_key(key) else "numbers"
        raise CutlineError(
            f"{format_parameter('search')} needs two {number_type} for {key}, lower first, "
            f"not '{text}'."
        ) from None


def _list_values(distribution: BaseDistribution) -> Sequence[Any]:
    """Return every value of a discrete distribution, or none for a continuous one."""
    if isinstance(distribution, IntDistribution):
        return range(distribution.low, distribution.high + 1)
    return distribution.choices if isinstance(distribution, CategoricalDistribution) else ()


def _list_bounds_or_choices(distribution: BaseDistribution) -> list[Any]:
    if isinstance(distribution, IntDistribution | FloatDistribution):
        return [distribution.low, distribution.high]
    return [parse_value(choice) for choice in _list_values(distribution)]
