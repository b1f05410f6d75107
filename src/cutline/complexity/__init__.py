"""Visual complexity: measure it in images, and learn to predict it from captions or ratings."""

from typing import TYPE_CHECKING

from cutline.utils.lazy_imports import create_lazy_accessors

if TYPE_CHECKING:
    from cutline.complexity.learning import learn
    from cutline.complexity.measurement import measure
    from cutline.complexity.prediction import predict

__all__ = ["learn", "measure", "predict"]

__getattr__, __dir__ = create_lazy_accessors(
    __name__,
    {
        "learn": "complexity.learning",
        "measure": "complexity.measurement",
        "predict": "complexity.prediction",
    },
)
