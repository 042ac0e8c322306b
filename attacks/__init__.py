"""The attacks: pure mathematics, with no network, files or printing.

Public: the names in `__all__`, and the steps in the `__all__` of `attacks.paper`.
"""

from typing import TYPE_CHECKING

from attention_core.lazy import lazy_exports

if TYPE_CHECKING:
    from attacks.conversation import AttackFailure, NoMoreQueries, Recovery, Reply, Round, Target

__all__ = ["AttackFailure", "NoMoreQueries", "Recovery", "Reply", "Round", "Target"]

__getattr__, __dir__ = lazy_exports(__name__, __all__)
