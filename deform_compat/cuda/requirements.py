"""Whether Triton can run on a device at all, and what the GPU offers it."""

from __future__ import annotations

import functools
import importlib
import os
import re

import torch

_OLDEST_TRITON = (3, 5)  # Earlier releases do not compile the kernels' named tuples.

# These are NVIDIA's compute capabilities.
_OLDEST_GPU = (7, 0)
_FIRST_WITH_BFLOAT16 = (8, 0)
_FIRST_WITH_TENSOR_CORES = (8, 0)  # A V100 or a T4 has some, but Triton does not use them.
_FIRST_WITH_VECTOR_ATOMICS = (9, 0)
_NEW_GPU = (9, 0)


def unmet_requirements(device: torch.device, dtype: torch.dtype) -> list[str]:
    """The reasons why the kernels cannot run. Triton is loaded only if nothing else is unmet."""
    may_be_interpreted = device.type == "cpu" and bool(os.getenv("TRITON_INTERPRET"))
    if device.type != "cuda" and not may_be_interpreted:
        return ["it needs CUDA tensors, or CPU tensors and TRITON_INTERPRET=1"]
    if dtype == torch.float64:
        return ["it has no float64 kernels"]
    if problem := triton_problem():
        return [problem]
    if is_interpreted():
        if dtype == torch.bfloat16:
            return ["Triton's interpreter computes bfloat16 wrongly"]
        return []
    if device.type == "cpu":
        return ["CPU tensors need TRITON_INTERPRET=1, set before Triton is imported"]
    if problem := _gpu_problem(device, dtype):
        return [problem]
    return []


@functools.cache
def triton_problem() -> str | None:
    """Why the installed Triton cannot be used, or None if it can."""
    try:
        version = importlib.import_module("triton").__version__
        if _major_and_minor(version) < _OLDEST_TRITON:
            return f"it needs Triton {_dotted(_OLDEST_TRITON)} or later, found {version}"
        importlib.import_module("deform_compat.cuda.kernels.sampling")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        return f"Triton does not load ({type(error).__name__}: {error})"
    return None


@functools.cache
def is_interpreted() -> bool:
    """Triton decides this as the kernels load, and TRITON_INTERPRET may have changed since."""
    import triton

    from deform_compat.cuda.kernels.conv import conv_forward

    return not isinstance(conv_forward, triton.JITFunction)


@functools.cache
def _gpu_problem(device: torch.device, dtype: torch.dtype) -> str | None:
    """On a GPU that is too old the compiler may end the process, so the probe must not try it."""
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    found = capability(device)
    needed = _FIRST_WITH_BFLOAT16 if dtype == torch.bfloat16 else _OLDEST_GPU
    if found < needed:
        return f"it needs compute capability {_dotted(needed)} here, found {_dotted(found)}"
    return None


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """The compute capability of an NVIDIA GPU. Any other device counts as a new GPU."""
    is_nvidia = device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else _NEW_GPU


def lacks_tensor_cores(device: torch.device) -> bool:
    return capability(device) < _FIRST_WITH_TENSOR_CORES


def has_vector_atomics(device: torch.device) -> bool:
    """Whether one atomic addition can take several neighbouring floats."""
    return capability(device) >= _FIRST_WITH_VECTOR_ATOMICS


def _major_and_minor(version: str) -> tuple[int, ...]:
    numbers = re.findall(r"\d+", version)
    return tuple(int(number) for number in numbers[:2])


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(str(number) for number in version)
