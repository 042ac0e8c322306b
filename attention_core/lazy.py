"""Package exports that load on first use, so that `--help` does not pay for numpy."""

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any

_CORE = "attention_core."  # a name may also come from there


def lazy_exports(
    package: str, homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, from the submodule that defines each name."""

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        home = homes[name]
        return getattr(import_module(home if home.startswith(_CORE) else f"{package}.{home}"), name)

    return load, lambda: sorted(homes)
