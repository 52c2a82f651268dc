"""Tells an extension from an unrelated module that has the same name. It imports no torch."""

import os
import sys
from importlib.machinery import ModuleSpec

from deform_compat.names import SUPPLY, foreign
from deform_compat.process.modules import frames_from

# For each name that anyone may use, bytes that only the real library's file contains.
_PROOFS = {row.module: row.proof for row in foreign(SUPPLY) if row.proof}


def is_unrelated(spec: ModuleSpec) -> bool:
    """Whether an installed module only shares its name with one that we supply."""
    if _is_named_dcnv2(spec.name):
        # Many a layer's own file has this name, and so does the Deep & Cross Network.
        return spec.origin is None or not _holds_dcn_v2(spec)
    if spec.name not in _PROOFS:
        return False
    if spec.origin is None:  # It is a bare folder. One named DCN or D3D may be a clone.
        return spec.name == "_ext"
    return not _is_a_library_with(spec.origin, _PROOFS[spec.name])


def is_meant_as_a_class(name: str) -> bool:
    """Whether this import comes from a line such as ``from layers import DCNv2``.

    If ``layers`` has no such class, Python tries the name as a submodule. That must keep failing.
    Only the stack shows it: importlib's ``_handle_fromlist`` is nearer than any module's own code.
    """
    if not name.endswith(".DCNv2"):
        return False
    for frame in frames_from(sys._getframe()):
        if frame.f_code.co_name == "_handle_fromlist":
            return True
        if frame.f_code.co_name == "<module>":
            return False
    return False


def _is_named_dcnv2(name: str) -> bool:
    return name == "DCNv2" or name.endswith(".DCNv2")


def _holds_dcn_v2(package: ModuleSpec) -> bool:
    folders = package.submodule_search_locations or ()
    return any(os.path.isfile(os.path.join(folder, "dcn_v2.py")) for folder in folders)


def _is_a_library_with(path: str, proof: bytes) -> bool:
    if not path.endswith((".so", ".pyd")):
        return False
    try:
        with open(path, "rb") as library:
            return proof in library.read()
    except OSError:
        return False
