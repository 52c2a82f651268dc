"""Puts off the auto-patch until a program imports something that it concerns.

Every Python process in the environment pays for what runs at start-up, and each module costs a
third of a millisecond. So this one needs only the names. Installed ``.pth`` files import it.
"""

import os
import sys

from deform_compat.names import FOREIGN, OFF, WATCH, WORDS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any

# A module's whole name or its last part, since projects keep extensions inside their packages.
WAKERS = {row.ending if row.action == WATCH else row.ending.partition(".")[0] for row in FOREIGN}
_waiting: "list[tuple[str | None, bool, str]]" = []
_markers_seen: "set[str]" = set()


def start(marker_path: "str | None" = None, on_by_default: bool = False) -> None:
    """Called by ``deform_compat.pth``, ``deform_compat.auto`` and ``deform-compat run``."""
    if marker_path in _markers_seen:  # site.addsitedir() reruns the file, perhaps after unpatch()
        return
    if marker_path is not None:
        _markers_seen.add(marker_path)
    variable = os.environ.get("DEFORM_COMPAT", "")
    _waiting.append((marker_path, on_by_default, variable))
    # Anything but the usual form is read at once, so that a mistake gets its warning.
    words = variable.lower().replace(",", " ").split()
    in_use = "deform_compat.settings.state" in sys.modules or not WAKERS.isdisjoint(sys.modules)
    may_disagree = variable.count("=") > 1 or (len(words) > 1 and not set(OFF).isdisjoint(words))
    if in_use or may_disagree or not set(WORDS).issuperset(words):
        wake()
    elif _Alarm not in sys.meta_path:  # type: ignore[comparison-overlap]
        sys.meta_path.insert(0, _Alarm)


def wake() -> None:
    requests = _waiting.copy()
    _waiting.clear()
    for marker_path, on_by_default, variable in requests:
        from deform_compat.settings import environment, state

        words = environment.asked_for(marker_path, variable)
        settings = words.settings if words else state.Settings() if on_by_default else None
        if settings is not None:
            from deform_compat.patching import switch

            switch.patch_on_import(settings)


class _Alarm:
    """An import finder that finds nothing itself."""

    @classmethod
    def find_spec(cls, name: str, path: "Any" = None, target: "Any" = None) -> "ModuleSpec | None":
        if not _waiting or not (name in WAKERS or name.rpartition(".")[2] in WAKERS):
            return None
        earlier = list(sys.meta_path)
        wake()
        # This import has already passed the places that the new finders took.
        for finder in [finder for finder in sys.meta_path if finder not in earlier]:
            if spec := finder.find_spec(name, path, target):
                return spec
        return None
