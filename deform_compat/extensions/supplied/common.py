"""Stands in for any extension that has only functions. Its spec may hold what its sources bind."""

from typing import NoReturn

from deform_compat.extensions import rule, version
from deform_compat.extensions.entry_points import catalogue
from deform_compat.process.import_hook import when_imported
from deform_compat.settings import state

# The finder announces the version only if no DCNv3 is installed. One may be, and fail to load.
if __name__ == "DCNv3":
    when_imported("pkg_resources", version.announce)

catalogue.fill(globals(), bindings=__spec__.loader_state)
if __spec__.loader_state is not None:
    state.findings.setdefault(__name__, set()).add(
        f"supplied {rule.described(__spec__.loader_state)}"
    )


def __getattr__(name: str) -> NoReturn:
    raise AttributeError(
        f"module {__name__!r} has no attribute {name!r}. It is deform_compat's stand-in for an "
        f"extension, supplied because no other {__name__} was found when it was imported."
    )
