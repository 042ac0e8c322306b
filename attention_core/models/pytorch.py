"""PyTorch is the extra `layers`. Whatever needs it asks here first."""

from importlib.util import find_spec

from attention_core.errors import InputError


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise InputError(
            f"{purpose} needs PyTorch, which is the extra `layers`: "
            "run pip install '.[layers]' in the project's folder"
        )
