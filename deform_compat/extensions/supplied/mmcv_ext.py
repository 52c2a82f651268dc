"""``mmcv._ext``: the deformable operators, and the others that common detectors call."""

from collections.abc import Callable
from typing import NoReturn

from deform_compat.extensions.entry_points import mmcv
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.extensions.refusals import refusing

expose_all(globals(), mmcv.BY_NAME, mmcv.WITHOUT_STARTS)


def __getattr__(name: str) -> Callable[..., NoReturn]:
    """mmcv asserts at import that all of its operators exist, and each release has more."""
    if name.startswith("_"):  # Python and its tools ask for names such as ``__path__``.
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return refusing(__name__, name)
