"""The kind `module`: the weights of a user's own PyTorch module.

A file holds the weights and no code, so it computes nothing until it is given its module again.
"""

import copy
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from attention_core.errors import InputError, excerpt
from attention_core.models.network import Network
from attention_core.models.own_module import built_module, intake_of
from attention_core.models.protocol import Code, Intake, Tensors
from attention_core.numbers.links import LINKS, linked

if TYPE_CHECKING:
    import torch


class ModuleModel(Network):
    """This model runs a user's module. `link` is one that only the endpoint applies."""

    kind: ClassVar[str] = "module"
    compute = "float32"  # a module may make float32 tensors of its own
    heads = None

    def __init__(
        self, dim: int, tensors: Tensors, link: str = "none", code: "torch.nn.Module | None" = None
    ) -> None:
        self.dim, self.tensors, self.link, self._code = dim, tensors, link, code

    @classmethod
    def of(cls, source: Code, dim: int | None = None) -> Self:
        """Build the module, and keep the weights that it comes with."""
        code = built_module(source)
        return cls(intake_of(code, dim).dim, tensors_of(code), code=code)

    @classmethod
    def from_file(cls, architecture: Any, tensors: Tensors) -> Self:
        dim, link = architecture.get("dim"), architecture.get("link", "none")
        if type(dim) is not int or dim < 1 or link not in LINKS:
            raise InputError(
                f"a module's architecture has dim and link, not {excerpt(architecture)}"
            )
        return cls(dim, tensors, link)

    def described(self) -> dict[str, Any]:
        return {"dim": self.dim, "link": self.link}

    @property
    def has_code(self) -> bool:
        return self._code is not None

    @property
    def code(self) -> "torch.nn.Module":
        """The module, holding these weights."""
        if self._code is None:
            raise InputError(
                "this file holds the weights of a module of your own, and not its code: "
                "give --architecture FILE.py:FUNCTION"
            )
        return self._code

    def wiped(self) -> Self:
        """Return the architecture alone: nothing that training has changed is left in it."""
        code = copy.deepcopy(self.code).requires_grad_(False)
        for parameter in code.parameters():
            parameter.zero_()
        for part in code.modules():
            getattr(part, "reset_running_stats", lambda: None)()
        return type(self)(self.dim, tensors_of(code), code=code)

    def answer_shape(self, length: int) -> tuple[int, ...]:
        return tuple(self.batch_outputs(np.ones((2, length, self.dim))).shape[1:])

    @cached_property
    def intake(self) -> Intake:
        return intake_of(self.code, self.dim)

    def with_code(self, source: Code) -> Self:
        code = built_module(source)
        import torch

        try:
            code.load_state_dict({name: torch.tensor(x) for name, x in self.tensors.items()})
        except RuntimeError as error:
            cause = " ".join(str(error).split())[:300]
            raise InputError(f"the weights do not fit that module: {cause}") from None
        return type(self)(self.dim, self.tensors, self.link, code)

    def disclosed(self) -> dict[str, Any]:
        return {"architecture": self.code}  # `attack` wipes its weights first

    def to_torch(self) -> "torch.nn.Module":
        from attention_core.models import torch_layer

        code, link = copy.deepcopy(self.code), self.link
        if link != "none":
            code.register_forward_hook(lambda _, inputs, scores: torch_layer.linked(scores, link))
        return code.requires_grad_(True)

    def batch_outputs(self, sequences: NDArray[Any]) -> NDArray[Any]:
        import torch

        code = self.code
        try:
            with torch.no_grad():
                outputs = code(torch.tensor(sequences).float()).numpy()
        except Exception as error:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
            raise InputError(f"on shape {sequences.shape} the module raised {cause}") from None
        return linked(outputs, self.link)


def tensors_of(module: "torch.nn.Module") -> dict[str, NDArray[Any]]:
    return {name: np.array(tensor.numpy()) for name, tensor in module.state_dict().items()}
