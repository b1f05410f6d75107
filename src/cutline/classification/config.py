"""The settings of each kind of ensemble member, with the defaults and ranges that a search uses."""

from typing import Annotated, Literal

from pydantic import Field

from cutline.classification.ensemble import HEAD, PIXELS
from cutline.training.settings import Settings

Balance = Annotated[float, Field(ge=0.0, le=1.0)]
Units = Annotated[int, Field(ge=5, le=100)]


class HeadSettings(Settings):
    """A ridge classifier on encoder tokens, with two optional components that read pixels."""

    regions: Literal["middle", "halves", "mean", "none"] = "middle"
    """The patch tokens pooled beside the summary token: the upper and lower halves of the middle
    columns, the upper and lower halves of the image, the whole image, or none."""
    penalty: Annotated[float, Field(ge=0.1, le=30.0)] = 2.0
    """The ridge penalty."""
    balance: Balance = 0.7
    """The exponent of the inverse class frequency that weights each example."""
    spots: bool = True
    """Whether to use the spot classifier and the mark network."""
    colours: bool = True
    """Whether to use the color network."""


class PixelSettings(Settings):
    """An MLP on 32 by 32 pixels."""

    fit: Literal["resized", "padded"] = "resized"
    """Whether the image is stretched to a square, or keeps its aspect ratio and is zero-padded."""
    colour: Literal["colour", "packed", "grey"] = "colour"
    """Each pixel's inputs: three channels, one 24-bit RGB number, or the luma."""
    part: Literal["whole", "top", "alternate"] = "whole"
    """The input pixels: all, the upper half, or a checkerboard."""
    layers: Annotated[int, Field(ge=1, le=3)] = 2
    """The number of hidden layers."""
    units1: Units = 100
    """The size of the first hidden layer."""
    units2: Units = 100
    """The size of the second hidden layer."""
    units3: Units = 100
    """The size of the third hidden layer."""
    rate: Annotated[float, Field(ge=0.001, le=0.05)] = 0.01
    """The peak learning rate."""
    balance: Balance = 0.5
    """The exponent of the inverse class frequency that weights each example."""


SETTINGS_BY_KIND: dict[str, type[Settings]] = {HEAD: HeadSettings, PIXELS: PixelSettings}
