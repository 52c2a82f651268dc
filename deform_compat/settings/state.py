"""All that the patch knows of itself, as variables of this module."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from deform_compat.process.locks import Lock

if TYPE_CHECKING:
    from torch import Tensor


class Settings:
    """The arguments of ``patch()``, whose docstring explains them.

    An instance is never changed, and each ``patch()`` makes a new one. dispatch/repeats.py relies
    on that: it remembers routes under the instance's identity.
    """

    def __init__(
        self,
        *,
        fast: bool = False,
        backend: str | None = None,
        verify: bool = False,
        extensions: bool = False,
        report: bool = False,
        strict: bool = False,
        cuda_as: str | None = None,
    ) -> None:
        self.fast = fast
        self.backend = backend
        self.verify = verify
        self.extensions = extensions
        self.report = report
        self.strict = strict
        self.cuda_as = cuda_as


class Scope:
    """The whole process, or one ``patched()`` block."""

    def __init__(self) -> None:
        self.settings: Settings | None = None  # None means that the patch is off.
        # The flags that the program itself has turned off, whatever the environment asks for.
        self.switched_off: frozenset[str] = frozenset()
        self.counted_before: dict[str, int] = {}  # ``stats()`` subtracts this from ``counts``.


class Observer:
    """Follows the calls of one run of a model, for ``assert_model_matches``.

    Calls and back ends are defined in higher layers, so only its subclasses can name their types.
    """

    is_checking = False  # Whether functions that we took over are compared with their originals.

    def backend_for(self, call: Any, forced: str | None) -> str | None:
        """The back end to force on a call, in place of the one that the settings force."""
        return forced

    def see_call(self, backend: Any, call: Any, output: Tensor) -> Tensor:
        """Gives the output that the model is to get."""
        return output

    def note_problem(self, problem: str) -> None:
        """Hears of a problem that was found outside ``see_call``."""


DEFAULTS = Settings()

# The switch. Only patching/ changes these.
scopes = [Scope()]  # The process's comes first, then each open block's. The last one is in force.
settings = DEFAULTS  # Those of the last scope, or DEFAULTS while the patch is off.
installed = False  # Whether torchvision's function and operator lead to us.
reporting = False  # Whether calls go into the report.
reported = DEFAULTS  # The latest settings under which ``report`` or ``strict`` was on.

# What has happened so far.
counts: dict[str, int] = {}  # Forward calls per back end, over the life of the process.
dealt_with: set[object] = set()  # What has been logged or verified since the last patch().
counting = Lock()  # It guards those two.
was_reached = False  # Whether any call has reached us, even one that was only exported.
mismatches: list[str] = []  # Those that ``verify`` found, and no failing test has answered for.
findings: dict[str, set[str]] = {}  # For each foreign function that we saw, what became of it.
TAKEN = "taken over"  # The finding for a function whose calls we run.

# Callbacks that a higher layer sets, and a lower one calls.
on_extension_forward: Callable[[], None] | None = None  # It is set while ``extensions`` is on.
observer: Observer | None = None
