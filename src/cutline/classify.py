"""Image classification: train a classifier, load it, predict with it and stress-test it."""

from typing import TYPE_CHECKING

from cutline.utils.lazy_imports import create_lazy_accessors

if TYPE_CHECKING:
    from cutline.classification.classifier import load
    from cutline.classification.predict import predict
    from cutline.classification.stress import stress
    from cutline.classification.train import train

__all__ = ["load", "predict", "stress", "train"]

__getattr__, __dir__ = create_lazy_accessors(
    __name__,
    {
        "load": "classification.classifier",
        "predict": "classification.predict",
        "stress": "classification.stress",
        "train": "classification.train",
    },
)
