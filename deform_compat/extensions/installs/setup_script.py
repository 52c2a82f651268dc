"""Gets a ``setup.py`` as far as its builds, on a machine without CUDA."""

from __future__ import annotations

import functools
import os
import sys
from contextlib import ExitStack
from pathlib import Path
from types import ModuleType

from deform_compat.process.failures import one_line
from deform_compat.process.modules import Namespace, frames_from, restore


def wrap(builder: ModuleType, undo: ExitStack) -> None:
    """``builder`` is ``torch.utils.cpp_extension``."""
    script = _globals_of_the_running_script()
    if script is None:
        return
    from deform_compat.extensions.installs import build_step

    build_step.wrap(builder.BuildExtension, undo)
    path = Path(script["__file__"]).absolute()
    is_deceived = _would_stop_for_want_of_cuda(builder, path)
    if is_deceived:
        _claim_to_have_cuda(builder, script, undo)
    _wrap_cuda_extension(builder, path.parent, is_deceived, undo)


def _globals_of_the_running_script() -> Namespace | None:
    """pip runs the file's text with ``exec``, so only its ``__file__`` tells what it is."""
    for frame in frames_from(sys._getframe()):
        file_name = os.path.basename(str(frame.f_globals.get("__file__")))
        if file_name == "setup.py" and frame.f_globals.get("__name__") == "__main__":
            return frame.f_globals
    return None


def _would_stop_for_want_of_cuda(builder: ModuleType, script: Path) -> bool:
    """A script that has a build for the CPU must get the truth, since that build may work."""
    import torch

    from deform_compat.extensions import rule
    from deform_compat.extensions.sources import python_files, tree

    if not python_files.insists_on_cuda(str(script)):
        return False
    # Most of these scripts take FORCE_CUDA in place of a GPU, and their build may then work.
    is_forced = os.getenv("FORCE_CUDA") == "1" and "FORCE_CUDA" in tree.text_of(script)
    if builder.CUDA_HOME is not None and (is_forced or torch.cuda.is_available()):
        return False
    return rule.has_a_known_extension(script.parent)


def _claim_to_have_cuda(builder: ModuleType, script: Namespace, undo: ExitStack) -> None:
    import torch

    real = torch.cuda.is_available

    @functools.wraps(real)
    def is_available() -> bool:
        return sys._getframe(1).f_globals is script or real()

    torch.cuda.is_available = is_available
    undo.callback(restore, torch.cuda, "is_available", is_available, real)
    if builder.CUDA_HOME is None:
        nowhere = os.path.join(os.devnull, "no-cuda")
        vars(builder)["CUDA_HOME"] = nowhere
        undo.callback(restore, builder, "CUDA_HOME", nowhere, None)


def _wrap_cuda_extension(
    builder: ModuleType, project: Path, is_deceived: bool, undo: ExitStack
) -> None:
    """``CUDAExtension`` raises at once if there is no toolkit. We put that off until its build."""
    from deform_compat.extensions import rule
    from deform_compat.extensions.installs.build_step import UnbuildableExtension
    from deform_compat.extensions.sources import python_files

    real = builder.CUDAExtension

    @functools.wraps(real)
    def cuda_extension(
        name: str, sources: list[str], *arguments: object, **keywords: object
    ) -> object:
        if is_deceived:
            return UnbuildableExtension(name, sources, "it needs a GPU and the CUDA toolkit")
        try:
            return real(name, sources, *arguments, **keywords)
        except OSError as error:
            if python_files.place_that_copes(OSError, project) is not None:
                raise
            if not rule.has_a_known_extension(project):
                raise
            return UnbuildableExtension(name, sources, one_line(error))

    vars(builder)["CUDAExtension"] = cuda_extension
    undo.callback(restore, builder, "CUDAExtension", cuda_extension, real)
