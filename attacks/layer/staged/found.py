"""What a staged route ends with."""

from dataclasses import dataclass

from attacks.conversation import AttackFailure, NetworkRecovery
from attacks.layer.reading import Reading
from attention_core.models.layer import LayerModel

_WEAKNESS = "Other probes may get more from this endpoint than the staged route's do."


@dataclass(frozen=True)
class StagedCopy:
    copy: LayerModel
    misfit: float
    floor: float  # the true weights' misfit
    activation_error: float | None
    doubt: AttackFailure | None

    def recovery(self, reading: Reading) -> NetworkRecovery:
        """The run never concludes that the endpoint resisted."""
        diagnostics = {
            "route": "staged",
            "misfit": self.misfit,
            "error_of_the_answers": self.floor,
            "link": "none",
            "weak_attack": _WEAKNESS,
        }
        return NetworkRecovery(
            self.copy, self.activation_error, self.doubt, reading.noise, None, (), diagnostics
        )
