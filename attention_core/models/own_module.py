"""A user's own PyTorch module, named as FILE.py:FUNCTION. This is the only code that runs theirs.

Only a name that the user typed or passed gets here, never one that was found in a stored file.
"""

import copy
import hashlib
import re
import runpy
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from attention_core.errors import InputError, excerpt
from attention_core.models.protocol import Code, Intake
from attention_core.models.pytorch import require_torch

if TYPE_CHECKING:
    import torch

_NAME = re.compile(r"(.+\.py)(?::(.*))?", re.IGNORECASE)
_LONGEST_TRIED = 64  # and any size that the module's own tensors have


def names_a_module(source: Any) -> bool:
    return callable(source) or (
        isinstance(source, str | Path) and bool(_NAME.fullmatch(str(source)))
    )


def built_module(source: Code) -> "torch.nn.Module":
    """Build a private copy of the module, in float32 on the CPU, with dropout off."""
    require_torch("a module of your own")
    import torch

    name = getattr(source, "__name__", "the function") if callable(source) else str(source)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)  # weights that the function leaves random are the same each time
            build = source if callable(source) else _function_in_file(str(source))
            module = build if isinstance(build, torch.nn.Module) else build()
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"{name} must return a torch.nn.Module, not {excerpt(module)}")
        return copy.deepcopy(module).cpu().float().eval()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{name} raised {type(error).__name__}: {error}") from None


def _function_in_file(source: str) -> Any:
    match = _NAME.fullmatch(source)
    if not (match and match[2]):
        raise InputError(f"name the function that builds the module, as in {source}:build")
    path = Path(match[1]).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"cannot read {match[1]}: there is no such file")
    if str(path.parent) not in sys.path:  # the file may import its neighbours
        sys.path.append(str(path.parent))
    function = runpy.run_path(str(path), run_name=f"_own_{path.stem}").get(match[2].strip())
    if not callable(function):
        raise InputError(f"{match[1]} has no function {excerpt(match[2])}")
    return function


def fingerprint_of(module: "torch.nn.Module") -> str:
    """Describe a module so that two architectures differ, and nothing shows of the weights."""
    shapes = [(name, tuple(tensor.shape)) for name, tensor in module.named_parameters()]
    digest = hashlib.sha256(repr(shapes).encode()).hexdigest()[:12]
    return f"a module with {sum(p.numel() for p in module.parameters()):,} weights ({digest})"


def intake_of(module: "torch.nn.Module", dim: int | None = None) -> Intake:
    """Find the shapes that a module takes, by trying the sizes that its own tensors have."""
    sizes = [n for tensor in module.state_dict().values() for n in reversed(tensor.shape)]
    lengths = sorted({*range(1, _LONGEST_TRIED + 1), *(n for n in sizes if n <= 512)})
    for tried in [dim] if dim else dict.fromkeys(n for n in sizes if n > 1):
        taken = [n for n in lengths if _takes(module, n, tried)]
        if taken == lengths:
            return Intake(tried)
        if taken and taken[-1] > 2 and taken[-1] - 1 in taken:
            return Intake(tried, None, taken[-1])
        if taken:  # one token may pass as well, by broadcasting
            return Intake(tried, taken[-1], taken[-1])
    shape = (2, 3, dim or next(iter(sizes), 1))
    try:
        _run(module, shape)
        cause = "it has no weights"
    except Exception as error:
        cause = f"on shape {shape} it raised {type(error).__name__}: {error}"
    raise InputError(f"the module must take one tensor of (count, length, dim), but {cause}")


def _takes(module: "torch.nn.Module", length: int, dim: int) -> bool:
    with suppress(Exception):
        _run(module, (2, length, dim))
        return True
    return False


def _run(module: "torch.nn.Module", shape: tuple[int, int, int]) -> None:
    import torch

    with torch.no_grad():
        outputs = module(torch.ones(shape))
    if not (isinstance(outputs, torch.Tensor) and outputs.shape[:1] == shape[:1]):
        raise TypeError("it must return one tensor, with one answer per sequence")
    if not outputs.is_floating_point():
        raise TypeError("it must return scores or probabilities, since labels have no gradient")
