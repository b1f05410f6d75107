from typing import Annotated, Literal

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from pydantic import Field

from cutline import CutlineError
from cutline.training.settings import Settings
from cutline.training.tuning.search_space import SearchSpace


class ExampleSettings(Settings):
    layers: Annotated[int, Field(ge=1, le=3)] = 2
    rate: Annotated[float, Field(ge=0.001, le=0.1)] = 0.01
    pooling: Literal["mean", "max"] = "mean"
    bias: bool = True


@pytest.mark.parametrize("overrides", [["Layers = 3", "bias=False"], {"layers": 3, "bias": False}])
def test_parse_overrides_returns_only_the_overridden_keys(overrides):
    assert ExampleSettings.parse_overrides(overrides, "Example") == {"layers": 3, "bias": False}


@pytest.mark.parametrize(
    ("override", "message"),
    [("depth=1", "Example has no setting 'depth'"), ("layers=9", "layers='9'.*3")],
)
def test_parse_overrides_error_names_the_key(override, message):
    with pytest.raises(CutlineError, match=message):
        ExampleSettings.parse_overrides(override, "Example")


def test_search_space_follows_the_field_types_and_bounds():
    assert SearchSpace.from_settings(ExampleSettings, ["pooling"]).distributions == {
        "layers": IntDistribution(1, 3),
        "rate": FloatDistribution(0.001, 0.1, log=True),
        "bias": CategoricalDistribution((True, False)),
    }
