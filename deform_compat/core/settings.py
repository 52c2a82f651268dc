"""The settings in force. The auto-patch loads this before torch, so it imports nothing."""


class Settings:
    """The arguments of ``patch()``. Never changed once made."""

    __slots__ = ("backend", "extensions", "fast", "verify")

    def __init__(
        self,
        fast: bool = False,
        backend: "str | None" = None,
        verify: bool = False,
        extensions: bool = False,
    ) -> None:
        self.fast = fast
        self.backend = backend
        self.verify = verify
        self.extensions = extensions


DEFAULTS = Settings()
current = DEFAULTS
