"""Puts off the auto-patch until a program imports something that it concerns.

This is the first step of the story in patching/__init__.py. Every Python process in the environment
pays for what runs at start-up, and each module costs a third of a millisecond. So this one loads
only names.py. Installed ``.pth`` files call ``start``, so that function must keep its name.
"""

import os
import sys

from deform_compat.names import CUDA_AS, EXTENSION_ENDINGS, FOREIGN, OFF, WATCH, WORDS, Foreign

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def _waker_of(row: Foreign) -> str:
    """An extension wakes us as soon as its package does: "mmcv" stands for "mmcv._ext"."""
    if row.action == WATCH:
        return row.ending
    return row.ending.partition(".")[0]


# The import of a module wakes the auto-patch if its whole name is here, or the last part of it.
# The last part counts because projects keep extensions inside their own packages.
WAKERS = {_waker_of(row) for row in FOREIGN}


class _Request:
    """One call of ``start``, with DEFORM_COMPAT as it was at that time."""

    def __init__(self, marker_path: "str | None", on_by_default: bool, variable: str) -> None:
        self.marker_path = marker_path
        self.on_by_default = on_by_default
        self.variable = variable


_waiting: "list[_Request]" = []
_markers_seen: "set[str]" = set()


def start(marker_path: "str | None" = None, on_by_default: bool = False) -> None:
    """Asks for the auto-patch, for ``deform_compat.pth``, ``deform_compat.auto`` and ``run``.

    Args:
        marker_path: where the marker of ``deform-compat enable`` is, if there is one.
        on_by_default: whether to patch if neither the variable nor the marker says on or off.
    """
    if marker_path is not None:
        if marker_path in _markers_seen:
            return  # site.addsitedir() has run the .pth file again, perhaps after unpatch().
        _markers_seen.add(marker_path)
    variable = os.environ.get("DEFORM_COMPAT", "")
    _waiting.append(_Request(marker_path, on_by_default, variable))
    if _is_too_late_to_sleep() or _may_need_a_warning(variable):
        wake()
    elif _ALARM not in sys.meta_path:
        sys.meta_path.insert(0, _ALARM)


def _is_too_late_to_sleep() -> bool:
    """Whether the program already uses this package, or has already imported a waker."""
    return "deform_compat.settings.state" in sys.modules or not WAKERS.isdisjoint(sys.modules)


def _may_need_a_warning(variable: str) -> bool:
    """A rough test, which spares the usual forms of the variable the import of the real parser."""
    words = variable.lower().replace(",", " ").split()
    has_unusual_word = any(word not in WORDS and not word.startswith(CUDA_AS) for word in words)
    may_name_two_backends = variable.count("=") > 1
    may_be_both_on_and_off = len(words) > 1 and any(word in OFF for word in words)
    return has_unusual_word or may_name_two_backends or may_be_both_on_and_off


def wake() -> None:
    """Carries out the requests that are waiting. With none, it imports nothing."""
    requests = _waiting.copy()
    _waiting.clear()  # This comes first, so that the imports below do not set off the alarm.
    for request in requests:
        _carry_out(request)


def _carry_out(request: _Request) -> None:
    from deform_compat.settings import environment, state

    words = environment.asked_for(request.marker_path, request.variable)
    settings = None
    if words is not None:
        settings = words.settings
    elif request.on_by_default:
        settings = state.Settings()
    if settings is not None:
        from deform_compat.patching import switch

        switch.patch_on_import(settings)


class _Alarm:
    """An import finder that calls ``wake`` when a waker is imported. Afterwards it does nothing."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: "ModuleType | None" = None
    ) -> "ModuleSpec | None":
        if not _waiting:
            return None
        last_part = name.rpartition(".")[2]
        if name not in WAKERS and last_part not in WAKERS and not name.endswith(EXTENSION_ENDINGS):
            return None
        earlier_finders = list(sys.meta_path)
        wake()
        # Waking puts finders at the front of sys.meta_path, which this import has already passed.
        # The one that it puts at the end must wait its turn.
        in_front = sys.meta_path[: sys.meta_path.index(self)] if self in sys.meta_path else []
        new_finders = [finder for finder in in_front if finder not in earlier_finders]
        for finder in new_finders:
            spec = finder.find_spec(name, path, target)
            if spec is not None:
                return spec
        return None


_ALARM = _Alarm()
