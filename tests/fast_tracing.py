"""Trace each architecture once in a test run, and without torch's avoidable overheads."""

import functools
import gc
import logging
import os
from unittest import mock

from torch.onnx._internal.exporter._registration import ONNXRegistry

from cutline.onnx_graphs import templates
from cutline.utils.cached_artifacts import get_or_build_directory

TEMPLATE_CACHE_VARIABLE = "CUTLINE_TEST_TEMPLATE_CACHE"


def get_or_build_shared_directory(*arguments):
    """Keep templates in the run's cache, even for a test that has a cache of its own."""
    with mock.patch.dict(os.environ, CUTLINE_CACHE=os.environ[TEMPLATE_CACHE_VARIABLE]):
        return get_or_build_directory(*arguments)


gc.set_threshold(100_000)  # as the command does
templates.get_or_build_directory = get_or_build_shared_directory
ONNXRegistry.from_torchlib = staticmethod(functools.cache(ONNXRegistry.from_torchlib))
# torch formats every graph for this logger if it has a handler, and pytest gives it two.
logging.getLogger("torch.__trace").addHandler = lambda handler: None
