"""PyTorch is the extra `layers`. Whatever needs it asks here first."""

from importlib.util import find_spec

from attention_core.errors import InputError, excerpt


def require_torch(purpose: str) -> None:
    if find_spec("torch") is None:
        raise InputError(
            f"{purpose} needs PyTorch, which is the extra `layers`: "
            "run pip install '.[layers]' in the project's folder"
        )


def checked_device(name: str | None) -> str:
    """Return the name of a PyTorch device that can compute here. The default is the CPU."""
    name = str(name or "cpu").strip().lower()
    if name != "cpu":
        require_torch("--device")
        import torch

        try:
            torch.ones(1, dtype=torch.float64, device=name).sum().item()
        except Exception as error:  # each kind of device has errors of its own
            cause = str(error).strip().partition("\n")[0].partition(". ")[0][:200]
            raise InputError(f"--device {excerpt(name)} cannot be used here: {cause}") from None
    return name
