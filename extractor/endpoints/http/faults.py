"""How one request can go wrong. The text of a fault is already free of secrets."""


class Fault(Exception):
    """`text` continues a sentence that starts with the URL."""

    def __init__(self, text: str, status: int | None = None) -> None:
        super().__init__(text)
        self.status = status


class Transient(Fault):
    """Asking again may help."""


class Throttled(Transient):
    """The server is well, but asks for a pause."""


class Stalled(Transient):
    """The whole reply did not arrive in time."""


class Garbled(Transient):
    """A success status with a body that cannot be used."""


class WrongShape(Garbled):
    """Sound JSON of another form. In a first reply it points to wrong flags, not to bad luck."""


class Rejected(Fault):
    """Asking again would not help."""


class TooLarge(Rejected):
    """A smaller batch may pass."""
