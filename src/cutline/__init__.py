"""Captions in your collection's own language.

Each command is a function of the same name, and is imported on first use.
"""

import os
from typing import TYPE_CHECKING

from cutline.utils.lazy_imports import create_lazy_accessors
from cutline.utils.version import __version__ as __version__

# ONNX Runtime and the hub's client read these once, on import, and other dependencies import them
# too. Only this module runs before those imports in every process, including a Ray worker.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

if TYPE_CHECKING:
    from cutline import classify, complexity
    from cutline.auditing.audit import audit
    from cutline.data.dataset import Dataset, Reading
    from cutline.data.images import load_picture
    from cutline.data.loading import read_dataset
    from cutline.demonstration.demo import demo
    from cutline.errors import CutlineError, PictureError
    from cutline.evaluation.evaluate import evaluate
    from cutline.evaluation.metrics.references import References
    from cutline.evaluation.results import Scores
    from cutline.evaluation.score import score
    from cutline.exporting.export import export
    from cutline.inference.caption import caption
    from cutline.inference.loading import load
    from cutline.inference.model import Caption, Model
    from cutline.inspection.embed import embed
    from cutline.inspection.inspect import inspect
    from cutline.reviewing.review import review
    from cutline.serving.serve import serve
    from cutline.sharing.push import push
    from cutline.training.overfit import overfit
    from cutline.training.recipe_loader import recipe_text, recipes
    from cutline.training.train import train
    from cutline.training.tuning.tune import tune
    from cutline.utils.cache_directory import cache

__all__ = [
    "Caption",
    "CutlineError",
    "Dataset",
    "Model",
    "PictureError",
    "Reading",
    "References",
    "Scores",
    "audit",
    "cache",
    "caption",
    "classify",
    "complexity",
    "demo",
    "embed",
    "evaluate",
    "export",
    "inspect",
    "load",
    "load_picture",
    "overfit",
    "push",
    "read_dataset",
    "recipe_text",
    "recipes",
    "review",
    "score",
    "serve",
    "train",
    "tune",
]

_SOURCE_MODULES = {
    "Caption": "inference.model",
    "CutlineError": "errors",
    "Dataset": "data.dataset",
    "Model": "inference.model",
    "PictureError": "errors",
    "Reading": "data.dataset",
    "References": "evaluation.metrics.references",
    "Scores": "evaluation.results",
    "audit": "auditing.audit",
    "cache": "utils.cache_directory",
    "caption": "inference.caption",
    "classify": "classify",
    "complexity": "complexity",
    "demo": "demonstration.demo",
    "embed": "inspection.embed",
    "evaluate": "evaluation.evaluate",
    "export": "exporting.export",
    "inspect": "inspection.inspect",
    "load": "inference.loading",
    "load_picture": "data.images",
    "overfit": "training.overfit",
    "push": "sharing.push",
    "read_dataset": "data.loading",
    "recipe_text": "training.recipe_loader",
    "recipes": "training.recipe_loader",
    "review": "reviewing.review",
    "score": "evaluation.score",
    "serve": "serving.serve",
    "train": "training.train",
    "tune": "training.tuning.tune",
}

__getattr__, __dir__ = create_lazy_accessors(__name__, _SOURCE_MODULES)
