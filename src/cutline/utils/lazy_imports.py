"""Module attributes that are imported on first use, so no command loads another's libraries."""

import importlib
from collections.abc import Callable, Mapping
from typing import Any


def create_lazy_accessors(
    module_name: str, source_modules: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return a module's `__getattr__` and `__dir__`.

    `source_modules` maps each attribute to the module under `cutline` that defines it. An attribute
    that maps to its own name is that module.
    """

    def get_attribute(name: str) -> Any:
        if name not in source_modules:
            raise AttributeError(f"module '{module_name}' has no attribute '{name}'")
        module = importlib.import_module(f"cutline.{source_modules[name]}")
        return module if source_modules[name] == name else getattr(module, name)

    return get_attribute, lambda: list(source_modules)
