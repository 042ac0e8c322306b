"""The `extractor` command: its commands, their flags, and what they print."""

from typing import TYPE_CHECKING

from attention_core.lazy import lazy_exports

if TYPE_CHECKING:
    from extractor.cli.commands import app, main

__all__ = ["app", "main"]

__getattr__, __dir__ = lazy_exports(__name__, __all__)
