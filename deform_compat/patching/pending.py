"""An auto-patch that waits for ``import torchvision``. It imports no torch."""

from deform_compat.core import settings
from deform_compat.core.import_hook import when_imported
from deform_compat.core.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

is_armed = False
_cancels: "list[Callable[[], None]]" = []


def arm(wanted: Settings) -> None:
    """Leaves alone a patch that is in place or already waiting.

    The settings and the extensions take effect at once, since they need no torchvision.
    """
    global is_armed
    if settings.current is not settings.DEFAULTS:
        return
    is_armed = True
    put_in_force(wanted)
    _cancels.append(when_imported("torch", _prepare_rescue))
    _cancels.append(when_imported("torchvision", _complete))


def disarm() -> None:
    """Stops the wait. The settings stay as they are."""
    global is_armed
    is_armed = False
    while _cancels:
        _cancels.pop()()


def put_in_force(wanted: Settings) -> None:
    had_extensions, settings.current = settings.current.extensions, wanted
    if wanted.extensions or had_extensions:
        from deform_compat.extensions import finder

        (finder.arm if wanted.extensions else finder.disarm)()


def _prepare_rescue() -> None:
    """torchvision imports torch first, so this is early enough."""
    from deform_compat.patching import rescue

    _cancels.append(rescue.watch())


def _complete() -> None:
    try:
        from deform_compat.patching.switch import complete_auto_patch

        complete_auto_patch()
    finally:
        if is_armed:  # it failed, so is_patched() must not say otherwise
            disarm()
            put_in_force(settings.DEFAULTS)
