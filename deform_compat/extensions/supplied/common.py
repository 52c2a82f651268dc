"""Stands in for an extension that has only some of the common functions."""

from typing import NoReturn

from deform_compat.extensions import common, version
from deform_compat.extensions.adapters import define
from deform_compat.process.import_hook import when_imported

if __name__ == "DCNv3":  # the finder could not know beforehand that an installed one would fail
    when_imported("pkg_resources", version.announce)

define(globals(), **common.ROWS)


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for an "
        f"extension, supplied because no other {__name__} was found when it was imported."
    )
