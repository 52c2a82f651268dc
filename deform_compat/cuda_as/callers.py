"""Tells the project's code from an installed library's, and both from torch's.

If everyone heard that CUDA is available, then pinned data loaders, optimizers, ``fork_rng``,
autocast and ``torch.compile`` would all reach for it, and so would transformers and mmengine.
"""

from __future__ import annotations

import functools
import os
import sysconfig
from enum import IntEnum
from pathlib import PurePath
from types import FrameType

from deform_compat.process.modules import Namespace

# These drive devices themselves, and must see each as it is.
_TORCHS_OWN = {"torch", "torchvision", "triton", "torch_npu", "torch_xla", "deform_compat"}
# These packages and modules count as the project even when they are installed.
_PROJECTS = {
    "__main__",
    "__mp_main__",  # A spawned worker imports the script under this name.
    "basicsr",  # It leaves layers out of a model without CUDA.
    "detectron2",  # Its trainer refuses to start.
    "mmcv.runner.dist_utils",  # It divides by the number of GPUs.
}
_FOLDERS_OF_INSTALLS = {"site-packages", "dist-packages"}


class Caller(IntEnum):
    """Each kind of caller is redirected in all that the kinds before it are, and in more."""

    TORCH = 0
    LIBRARY = 1
    PROJECT = 2


def kind_of(caller: FrameType, called: str) -> Caller:
    """``called`` is the name of the function that this frame calls."""
    namespace = caller.f_globals
    # Dynamo makes calls on behalf of the code that it compiles, as in ``function(*arguments)``.
    # Where it asks for itself, as in ``torch.cuda.is_available()``, the name is in its code.
    is_dynamo = str(namespace.get("__name__")).startswith("torch._dynamo.")
    if is_dynamo and called not in caller.f_code.co_names:
        namespace = _globals_being_compiled() or namespace
    name = str(namespace.get("__name__"))
    # Under ``python -m torch.distributed.run``, only the spec has the module's true name.
    true_name = getattr(namespace.get("__spec__"), "name", name)
    return _kind_of(name, true_name, str(namespace.get("__file__")))


@functools.cache
def _kind_of(name: str, true_name: str, file: str) -> Caller:
    if true_name.partition(".")[0] in _TORCHS_OWN:
        return Caller.TORCH
    if os.path.basename(file) == "setup.py":
        return Caller.LIBRARY  # It asks in order to choose what to compile.
    if name in _PROJECTS or name.partition(".")[0] in _PROJECTS or not _is_installed(file):
        return Caller.PROJECT
    return Caller.LIBRARY


def _globals_being_compiled() -> Namespace | None:
    from torch._dynamo import symbolic_convert

    this_thread = getattr(symbolic_convert, "tls", None)  # torch 2.1 has none.
    outermost = getattr(this_thread, "current_tx", None)
    if outermost is None:
        return None
    namespace: Namespace = outermost.output.current_tx.f_globals  # It may be an inlined function's.
    return namespace


def _is_installed(file: str) -> bool:
    path = PurePath(file)
    is_pythons_own = path.is_relative_to(sysconfig.get_path("stdlib"))
    return is_pythons_own or not _FOLDERS_OF_INSTALLS.isdisjoint(path.parts)
