"""The attacks: pure mathematics, with no network, files or printing.

Public: the names in `__all__`, and the steps in the `__all__` of `attacks.paper`.
"""

from attacks.conversation import AttackFailure, NoMoreQueries, Recovery, Reply, Round, Target

__all__ = ["AttackFailure", "NoMoreQueries", "Recovery", "Reply", "Round", "Target"]
