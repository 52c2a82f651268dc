"""Finds out what kind of process this is, and how it is ending. It imports no torch."""

from __future__ import annotations

import os
import sys

# These packages import torch on the way to starting other processes, or for ends of their own.
_TOOLS = ("torch", "multiprocessing", "deform_compat", "accelerate", "deepspeed")

_IMPORTING_PROCESS = os.getpid()


def is_forked() -> bool:
    return os.getpid() != _IMPORTING_PROCESS


def is_worker() -> bool:
    """Whether this process is a fork, or was started by ``multiprocessing``."""
    if is_forked():
        return True
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def should_run_a_model() -> bool:
    """Whether it is worth a message if no call reaches us in this process."""
    return "torch" in sys.modules and not is_worker() and not _is_tool()


def _is_tool() -> bool:
    """Whether this is torchrun, one of Inductor's compilers, a fork server or our own command."""
    script = vars(sys.modules.get("__main__", object))
    if script.get("__name__") == "__mp_main__":  # A fork server imports the script by this name.
        return True
    # A console script, such as torchrun, imports a function called main from its package.
    module_of_main = str(getattr(script.get("main"), "__module__", ""))
    if module_of_main.partition(".")[0] in _TOOLS:
        return True
    script_path = str(script.get("__file__"))
    torch_folders = getattr(sys.modules["torch"], "__path__", ())
    return any(script_path.startswith(folder + os.sep) for folder in torch_folders)


def label() -> str:
    """Tells this process from the others of its job, as in "rank 3, DataLoader worker 1".

    It is empty for a process that is neither a rank nor a worker.
    """
    parts = []
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        parts.append(f"rank {distributed.get_rank()}")
    elif "RANK" in os.environ:
        parts.append(f"rank {os.environ['RANK']}")

    data = sys.modules.get("torch.utils.data")
    loader_worker = None if data is None else data.get_worker_info()
    if loader_worker is not None:
        parts.append(f"DataLoader worker {loader_worker.id}")
    elif is_worker():
        parts.append(f"process {os.getpid()}")
    return ", ".join(parts)


def uncaught_error() -> BaseException | None:
    """The exception that is ending the program. Python leaves it in ``sys``, for debuggers."""
    traceback = getattr(sys, "last_traceback", None)
    if traceback is None:
        return None
    # An interactive prompt and pytest leave an exception there too, and then go on.
    is_interactive = hasattr(sys, "ps1")
    was_caught = traceback.tb_frame.f_back is not None
    if is_interactive or was_caught:
        return None
    return sys.last_value
