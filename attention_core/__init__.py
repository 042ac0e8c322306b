"""What the victim and the client share. Only the names in `__all__` are public."""

from typing import TYPE_CHECKING

from attention_core.lazy import lazy_exports

if TYPE_CHECKING:
    from attention_core.errors import InputError, Refusal
    from attention_core.evaluation import evaluate
    from attention_core.model_files import load_model, save_model
    from attention_core.models import AttentionModel, TransformerModel
    from attention_core.numbers import Numbers
    from attention_core.precision import Precision
    from attention_core.queries import Queries
    from attention_core.random_models import random_model

__all__ = [
    "AttentionModel",
    "InputError",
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

__getattr__, __dir__ = lazy_exports(
    __name__,
    {
        "AttentionModel": "models",
        "InputError": "errors",
        "Numbers": "numbers",
        "Precision": "precision",
        "Queries": "queries",
        "Refusal": "errors",
        "TransformerModel": "models",
        "evaluate": "evaluation",
        "load_model": "model_files",
        "random_model": "random_models",
        "save_model": "model_files",
    },
)
