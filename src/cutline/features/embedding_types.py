"""The ways in which an image's tokens become one embedding."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cutline.errors import CutlineError
from cutline.features.similarity import Vectors
from cutline.utils.parameter_names import format_parameter

ENCODER_TYPES = ("summary", "mean")
PROJECTOR_TYPES = ("bridge-summary", "bridge-mean")


def parse_embedding_type(embedding: str, choices: Sequence[str], model_name: str) -> str:
    if (embedding_type := embedding.lower().replace("_", "-")) not in choices:
        raise CutlineError(
            f"{model_name} does not support {format_parameter('embedding', embedding)}. "
            f"Choose from: {', '.join(choices)}."
        )
    return embedding_type


def pool_tokens(tokens: NDArray[Any], embedding_type: str) -> Vectors:
    """Reduce [batch, tokens, width] to [batch, width]. Token 0 is the summary token."""
    if embedding_type.endswith("summary"):
        return tokens[:, 0].astype(np.float32)
    return np.asarray((tokens[:, 1:] if embedding_type == "mean" else tokens).mean(1, np.float32))
