"""What the victim and the client share. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from attention_core.lazy import lazy_exports

if TYPE_CHECKING:
    from attention_core.data.answers import Answers
    from attention_core.data.queries import Queries
    from attention_core.errors import InputError, Refusal
    from attention_core.models.attention import AttentionModel
    from attention_core.models.files import load_model, save_model
    from attention_core.models.layer import LayerModel
    from attention_core.models.random import random_model
    from attention_core.models.rounded import evaluate
    from attention_core.models.transformer import TransformerModel
    from attention_core.numbers.decimals import Numbers
    from attention_core.numbers.precision import Precision

__all__ = [
    "Answers",
    "AttentionModel",
    "InputError",
    "LayerModel",
    "Numbers",
    "Precision",
    "Queries",
    "Refusal",
    "TransformerModel",
    "evaluate",
    "load_model",
    "random_model",
    "save_model",
]

__getattr__, __dir__ = lazy_exports(__name__, __all__)
