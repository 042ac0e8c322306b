"""The table of model kinds. A new kind is one module, and one row here."""

from attention_core.errors import InputError, excerpt
from attention_core.models.attention import AttentionModel
from attention_core.models.protocol import Model
from attention_core.models.transformer import TransformerModel

KINDS: dict[str, type[Model]] = {
    "attention": AttentionModel,
    "transformer": TransformerModel,
}


def kind_named(name: object) -> type[Model]:
    spelled = str(name).strip().lower()
    if spelled not in KINDS:
        raise InputError(f"kind must be {' or '.join(KINDS)}, not {excerpt(name)}")
    return KINDS[spelled]


def checked_model(source: object) -> Model:
    """Refuse what is not a model of a kind in the table, so that it is never taken for one."""
    kind = kind_named(source.kind) if hasattr(source, "kind") else None
    if kind is None or not isinstance(source, kind):
        raise InputError(f"expected a model or the path of one, not {excerpt(source)}")
    return source
