"""The slow imports and warm-up that the fork server of `cli_process` does once."""

import gc
import importlib
import pkgutil

import cv2
import fast_tracing  # noqa: F401
import peft  # noqa: F401
import torch
from transformers import AutoProcessor  # noqa: F401

import cutline
from cutline.onnx_graphs.tracing import trace_module

for module in pkgutil.walk_packages(cutline.__path__, "cutline."):
    if module.name != "cutline.__main__":
        importlib.import_module(module.name)
cv2.setNumThreads(0)
torch.set_num_threads(1)  # a pool of threads would not survive the fork
trace_module(torch.nn.Linear(2, 2), {"inputs": torch.zeros(1, 2)}, ["outputs"])
gc.freeze()  # so that no child copies these objects by collecting them
