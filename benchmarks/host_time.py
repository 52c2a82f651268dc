"""The host's time for a tiny call on the triton back end, with a stand-in for the GPU's driver.

The tensors are on the CPU. Triton does all that it would do, up to the launch itself.
"""

import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import torch
from triton.compiler import CompiledKernel

sys.path.append(str(Path(__file__).resolve().parents[1]))

import deform_compat
from deform_compat.cuda import backend
from tests.cuda import offline
from tests.support.calls import as_leaves, run

TINY = {"batch": 2, "size": 2}
LAYERS = {
    "64": {**TINY, "in_channels": 8, "out_channels": 8},
    "aggregate": {**TINY, "channels": 32},
    "attention": {"batch": 2, "queries": 2, "heads": 1, "levels": [(1, 1)] * 4},
}


def do_nothing(*args: object) -> None:
    pass


def no_reasons(*args: object, **kwargs: object) -> list[str]:
    return []


def microseconds(task: Callable[[], object]) -> float:
    task()  # The first call compiles.
    calls = 100
    best_seconds = min(timeit.repeat(task, number=calls, repeat=15))
    return best_seconds / calls * 1e6


def times(layer: str) -> str:
    call = as_leaves(offline.layer_call(layer, "float16", **LAYERS[layer]))
    function = getattr(deform_compat, call.operator.name)
    # The arguments are worked out once, so that doing so is not timed.
    args, kwargs = run(call, lambda *args, **kwargs: (args, kwargs))
    leaves = [tensor for tensor in call.tensors if tensor.requires_grad]
    grad = call.input.new_ones(call.output_shape)
    with torch.no_grad():
        forward = microseconds(lambda: function(*args, **kwargs))
    both = microseconds(lambda: torch.autograd.grad(function(*args, **kwargs), leaves, grad))
    return f"{call.operator.name:18} forward {forward:5.0f} us, with the backward {both:5.0f} us"


def main() -> None:
    torch.set_num_threads(1)
    deform_compat.patch(backend="triton")
    with (
        mock.patch.object(offline.triton.runtime.driver, "_active", offline.StandInDriver("sm_90")),
        mock.patch.multiple(CompiledKernel, _init_handles=do_nothing, run=do_nothing),
        mock.patch.multiple(backend, unmet_requirements=no_reasons, probe=no_reasons),
    ):
        for layer in LAYERS:
            print(times(layer))


if __name__ == "__main__":
    main()
