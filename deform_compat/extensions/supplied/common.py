"""Stands in for any extension whose entry points are all among the common ones."""

from typing import NoReturn

from deform_compat.extensions import version
from deform_compat.extensions.entry_points import catalogue
from deform_compat.extensions.entry_points.exposing import expose_all
from deform_compat.process.import_hook import when_imported

# The finder announces the version only if no DCNv3 is installed. One may be, and fail to load.
if __name__ == "DCNv3":
    when_imported("pkg_resources", version.announce)

expose_all(globals(), *catalogue.DEFORMABLE)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for an "
        f"extension, supplied because no other {__name__} was found when it was imported."
    )
