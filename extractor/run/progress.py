"""How a run tells its caller what it is doing. This base class stays silent."""

from attention_core.models.protocol import AnyModel


class Progress:
    def note(self, text: str) -> None:
        """A sentence for the user, such as the method chosen or the cost."""

    def update(self, stage: str, done: int, total: int) -> None:
        """How far a stage has come. It may be called often, and from any thread.

        A stage is a few words for the user. Anything after a slash names its step, for programs.
        """

    def checkpoint(self, queries: int, copy: AnyModel) -> None:
        """The attack's best copy after so many of its own queries."""
