"""Package exports that load on first use, so that `--help` does not pay for numpy."""

import ast
import inspect
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, names: list[str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Make a package's `__getattr__` and `__dir__`, from its `__name__` and `__all__`.

    Each name is imported as the package's source says under `if TYPE_CHECKING`.
    """

    def load(name: str) -> Any:
        if name in names:
            for node in ast.walk(ast.parse(inspect.getsource(import_module(package)))):
                if isinstance(node, ast.ImportFrom) and any(x.name == name for x in node.names):
                    return getattr(import_module(str(node.module)), name)
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    return cache(load), lambda: sorted(names)
