"""Whether Triton can run on a device at all."""

from __future__ import annotations

import functools
import importlib
import os
import re

import torch

_OLDEST_TRITON = (3, 5)  # earlier ones do not compile the kernels' named tuples
_OLDEST_GPU, _OLDEST_BFLOAT16_GPU = (7, 0), (8, 0)  # NVIDIA's compute capabilities


def unmet_requirements(device: torch.device, dtype: torch.dtype) -> list[str]:
    """Loads Triton only if nothing else stands in the way."""
    if device.type != "cuda" and not (device.type == "cpu" and os.getenv("TRITON_INTERPRET")):
        return ["it needs CUDA tensors, or CPU tensors and TRITON_INTERPRET=1"]
    if dtype == torch.float64:
        return ["it has no float64 kernels"]
    if problem := triton_problem():
        return [problem]
    if is_interpreted():
        wrong = dtype == torch.bfloat16
        return ["Triton's interpreter computes bfloat16 wrongly"] if wrong else []
    if device.type == "cpu":
        return ["CPU tensors need TRITON_INTERPRET=1, set before Triton is imported"]
    return list(_gpu_problems(device, dtype))


@functools.cache
def triton_problem() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST_TRITON:
            return f"it needs Triton {_dotted(_OLDEST_TRITON)} or later, found {version}"
        importlib.import_module("deform_compat.cuda.kernels.sampling")
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "triton":
            return "Triton is not installed"
        return f"Triton does not load ({type(error).__name__}: {error})"
    return None


@functools.cache
def is_interpreted() -> bool:
    """Triton decides this as the kernels load. The variable may have changed since."""
    import triton

    from deform_compat.cuda.kernels.conv import conv_forward

    return not isinstance(conv_forward, triton.JITFunction)


@functools.cache
def _gpu_problems(device: torch.device, dtype: torch.dtype) -> tuple[str, ...]:
    """On GPUs this old the compiler may end the process, so the probe must not try them."""
    if not torch.cuda.is_available():
        return ("torch finds no GPU",)
    found = capability(device)
    needed = _OLDEST_BFLOAT16_GPU if dtype == torch.bfloat16 else _OLDEST_GPU
    if found < needed:
        return (f"it needs compute capability {_dotted(needed)} here, found {_dotted(found)}",)
    return ()


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """NVIDIA's. Anything else counts as new."""
    is_nvidia = device.type == "cuda" and torch.cuda.is_available() and not torch.version.hip
    return torch.cuda.get_device_capability(device) if is_nvidia else (9, 0)


def lacks_tensor_cores(device: torch.device) -> bool:
    """To Triton, that is: it uses none below compute capability 8.0, as on a V100 or a T4."""
    return capability(device) < (8, 0)


def _dotted(version: tuple[int, ...]) -> str:
    return ".".join(map(str, version))


def backward_mode(grad: torch.Tensor) -> tuple[bool, bool]:
    """The last fields of a ``Specialization``."""
    return torch.are_deterministic_algorithms_enabled(), capability(grad.device) >= (9, 0)
