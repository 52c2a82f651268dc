"""Ours against the function that it replaces."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import by_name, converted, differentiable
from deform_compat.operators.draw import random_grad
from deform_compat.process.import_hook import one_line, warn
from deform_compat.rebinding.arguments import Variant, read, write

Function = Callable[..., Tensor]


def agrees(
    original: Function, names: Sequence[str], variant: Variant, channels_first: bool
) -> bool:
    """On a tiny call, in the output and the gradients."""
    faults: list[str] = []

    def run() -> None:
        try:
            faults.extend(_differences(original, names, variant, channels_first))
        except Exception as error:
            faults.append(one_line(error))

    # A new thread has none of the caller's modes: autocast, no_grad, checkpointing, compilation.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    if faults:
        warn(
            f"{original.__module__}.{original.__qualname__} does not agree with deform_attention "
            f"({faults[0]}), so it keeps its calls."
        )
    return not faults


def _differences(
    original: Function, names: Sequence[str], variant: Variant, channels_first: bool
) -> list[str]:
    points = (2, 4, 3) if "num_points_list" in names else 4
    call = converted(
        ATTENTION.sample(points=points), lambda t: t.requires_grad_(t.is_floating_point())
    )
    written, grad = write(call, variant, channels_first), random_grad(call)
    given = {name: written[name] for name in names}
    output = original(**given)
    if output.shape != grad.shape or output.dtype != grad.dtype:
        return [f"its output is {output.dtype} in shape {tuple(output.shape)}"]
    leaves = {name: by_name(call)[name] for name in differentiable(call)}
    found = torch.autograd.grad(output, list(leaves.values()), grad)
    results = {"output": output.detach(), **dict(zip(leaves, found))}
    with torch.no_grad():
        differences = compare(read(given, channels_first).call, results, grad, Rounding())
    return [str(difference) for difference in differences if not difference.ok]
