"""What the rest of the project may ask of the papers' models, which answer with one number."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, Protocol, Self

from attention_core.numbers.decimals import Numbers

if TYPE_CHECKING:
    from attention_core.evaluation.exact import ExactModel
    from attention_core.evaluation.floats import FloatModel


@dataclass(frozen=True)
class Layout:
    """A kind's weights by name, which are also its constructor's arguments.

    A shape has a letter per axis: d for a token's features, and M for the neurons.
    """

    per_head: Mapping[str, str]  # these arrays have one more axis in front, for the heads
    shared: Mapping[str, str] = field(default_factory=dict)
    optional: tuple[str, ...] = ()  # zero where a file leaves them out


class Model(Protocol):
    """Attention heads, and whatever turns their averages of the tokens into an output."""

    kind: ClassVar[str]
    layout: ClassVar[Layout]
    W: Numbers  # (H, d, d)
    b: Numbers  # (H, d)
    offset: Numbers

    @property
    def dim(self) -> int: ...

    @property
    def heads(self) -> int: ...

    @property
    def width(self) -> int | None:
        """The number of neurons, if it has any."""

    @property
    def has_bias(self) -> bool: ...

    @property
    def value_maps(self) -> Numbers:
        """(H, d, M): what each head passes on of a token."""

    @property
    def unique_values(self) -> Numbers | None:
        """The value weights, (H, d), if the function fixes them. Only those can be compared."""

    def weights(self) -> dict[str, Numbers]:
        """The arrays of `layout` that a file must hold."""

    def canonical(self) -> Self:
        """The same function with equal heads merged and silent heads dropped."""

    def in_floats(self, dtype: str = "float64") -> "FloatModel": ...

    def exactly(self) -> "ExactModel": ...
