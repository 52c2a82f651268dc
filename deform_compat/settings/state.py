"""All that the patch knows of itself. ``patching/switch.py`` changes it; the rest only count."""

from collections.abc import Callable
from typing import Any

from deform_compat.process.locks import Lock


class Settings:
    """The arguments of ``patch()``. Never changed once made."""

    fast = verify = extensions = report = strict = False
    backend: "str | None" = None

    def __init__(self, **given: object) -> None:
        vars(self).update(given)


class Scope:
    """The process, or one ``patched()`` block."""

    def __init__(self) -> None:
        self.settings: Settings | None = None  # None is unpatched
        self.switched_off: frozenset[str] = frozenset()  # by the program, whatever is asked outside
        self.counted_before: dict[str, int] = {}


class Observer:
    """Follows the calls of one run of a model, for ``assert_model_matches``.

    Calls and back ends are defined in higher layers, so only its subclasses can name their types.
    """

    is_checking = False  # whether functions that we took over are compared with their originals

    def backend_for(self, call: Any, forced: "str | None") -> "str | None":
        """The back end to force on a call, in place of that of the settings."""
        return forced

    def see_call(self, backend: Any, call: Any, output: Any) -> Any:
        """Gives the output that the model is to get."""
        return output

    def note_problem(self, problem: str) -> None:
        """For one that was found outside ``see_call``."""


DEFAULTS = Settings()

scopes = [Scope()]  # in the order in which they began; the last one is in force
settings = DEFAULTS  # that scope's
installed = False  # whether torchvision's function and operator lead here
reporting = False  # whether calls go into the report
reported = DEFAULTS  # the latest settings under which they did

counts: dict[str, int] = {}  # forward calls per back end, over the life of the process
counting = Lock()
dealt_with: set[object] = set()  # what has been logged or verified since the last patch()
findings: dict[str, set[str]] = {}  # for each foreign function that we saw, what became of it
TAKEN = "taken over"
was_reached = False  # by any call, an exported one too
mismatches: list[str] = []  # those that verify found, and no failing test has answered for
on_extension_forward: "Callable[[], None] | None" = None  # while extensions are on
observer: "Observer | None" = None
