"""The table of model kinds. A new kind is one module, and one row here."""

from attention_core.errors import InputError, excerpt
from attention_core.models.attention import AttentionModel
from attention_core.models.distilled import DistilledModel
from attention_core.models.heads import Model
from attention_core.models.layer import LayerModel
from attention_core.models.own.black_box import BlackBox
from attention_core.models.own.module import ModuleModel
from attention_core.models.protocol import AnyModel
from attention_core.models.transformer import TransformerModel

KINDS: dict[str, type[AnyModel]] = {
    "attention": AttentionModel,
    "transformer": TransformerModel,
    "layer": LayerModel,
    "module": ModuleModel,
    "distilled": DistilledModel,
}


def kind_named(name: object) -> type[AnyModel]:
    spelled = str(name).strip().lower()
    if spelled not in KINDS:
        raise InputError(f"kind must be {' or '.join(KINDS)}, not {excerpt(name)}")
    return KINDS[spelled]


def checked_model(source: object) -> AnyModel:
    """Refuse what is not a model of a kind in the table, so that it is never taken for one."""
    if isinstance(source, BlackBox):  # it is not in the table, since no file can hold it
        return source
    kind = kind_named(source.kind) if hasattr(source, "kind") else None
    if kind is None or not isinstance(source, kind):
        raise InputError(f"expected a model or the path of one, not {excerpt(source)}")
    return source


def one_number_model(model: AnyModel, purpose: str) -> Model:
    if not isinstance(model, Model):
        raise InputError(f"{purpose} needs an attention model or a Transformer, not a {model.kind}")
    return model
