"""All that the patch knows of itself. ``patching/switch.py`` changes it; the rest only count."""

from deform_compat.process.locks import Lock


class Settings:
    """The arguments of ``patch()``. Never changed once made."""

    __slots__ = ("backend", "extensions", "fast", "report", "verify")

    def __init__(
        self,
        fast: bool = False,
        backend: "str | None" = None,
        verify: bool = False,
        extensions: bool = False,
        report: bool = False,
    ) -> None:
        self.fast, self.backend, self.verify = fast, backend, verify
        self.extensions, self.report = extensions, report


class Scope:
    """The process, or one ``patched()`` block."""

    def __init__(self) -> None:
        self.settings: Settings | None = None  # None is unpatched
        self.counted_before: dict[str, int] = {}


DEFAULTS = Settings()

scopes = [Scope()]  # in the order in which they began; the last one is in force
settings = DEFAULTS  # that scope's
installed = False  # whether torchvision's function and operator lead here
reporting = False  # whether calls go into the report
reported = DEFAULTS  # the latest settings under which they did
always_reporting = False  # asked for from outside the program, whose own patch() cannot undo it

counts: "dict[str, int]" = {}  # forward calls per back end, over the life of the process
counting = Lock()
dealt_with: "set[object]" = set()  # what has been logged or verified since the last patch()
epoch = 0  # rises with anything that may change a route, once the change is made
findings: "dict[str, set[str]]" = {}  # for each foreign function that we saw, what became of it
TAKEN = "taken over"
