"""A layer's arrays by their role, as in `parts.up.weight`, so that code need not spell names."""

from typing import Generic, TypeVar

from attention_core.models.architecture import (
    CLS,
    DOWN,
    FINAL_NORM,
    HEAD,
    INPUT,
    NORM1,
    NORM2,
    OUT,
    POSITIONS,
    QKV,
    UP,
)

Array = TypeVar("Array")


class Part(Generic[Array]):
    """One matrix or norm. Reading or setting its weight or its bias goes to the layer's dict."""

    def __init__(self, arrays: dict[str, Array], stem: str) -> None:
        self._arrays, self.stem = arrays, stem

    @property
    def weight(self) -> Array:
        return self._arrays[self.stem + "weight"]

    @weight.setter
    def weight(self, array: Array) -> None:
        self._arrays[self.stem + "weight"] = array

    @property
    def bias(self) -> Array:
        return self._arrays[self.stem + "bias"]

    @bias.setter
    def bias(self, array: Array) -> None:
        self._arrays[self.stem + "bias"] = array

    @property
    def arrays(self) -> dict[str, Array]:
        """Its weight and its bias by name, as far as the layer has them."""
        return {name: x for name, x in self._arrays.items() if name.startswith(self.stem)}


class Parts(Generic[Array]):
    """Those of the layer whose names begin with `at`, and those around the layers."""

    def __init__(self, arrays: dict[str, Array], at: str = "") -> None:
        self.arrays, self.at = arrays, at
        self.qkv = Part(arrays, at + QKV)  # the rows of all queries, then all keys, then all values
        self.out = Part(arrays, at + OUT)
        self.up, self.down = Part(arrays, at + UP), Part(arrays, at + DOWN)  # around the neurons
        self.norm1, self.norm2 = Part(arrays, at + NORM1), Part(arrays, at + NORM2)
        self.input, self.positions = Part(arrays, INPUT), Part(arrays, POSITIONS)
        self.cls, self.final_norm = Part(arrays, CLS), Part(arrays, FINAL_NORM)
        self.head = Part(arrays, HEAD)
