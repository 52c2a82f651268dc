"""Ours against the function that it replaces."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.backend import Rounding
from deform_compat.operators.base import Call, by_name, converted, differentiable
from deform_compat.operators.draw import random_grad
from deform_compat.process.import_hook import one_line
from deform_compat.rebinding.arguments import Variant, write


def first_fault(check: Callable[[], Sequence[str]]) -> str | None:
    faults: list[str] = []

    def run() -> None:
        try:
            faults.extend(check())
        except Exception as error:
            faults.append(one_line(error))

    # A new thread has none of the caller's modes: autocast, no_grad, checkpointing, compilation.
    thread = threading.Thread(target=run)
    thread.start()
    thread.join()
    return next(iter(faults), None)


def of_attention(original: Any, names: Sequence[str], variant: Variant, layout: str) -> list[str]:
    """In the output and the gradients, on levels that are not square, and across their edges."""
    sample = ATTENTION.sample(points=(2, 4, 3) if "num_points_list" in names else 4)
    call = converted(sample, lambda t: t.requires_grad_(t.is_floating_point()))
    written = write(call, variant, layout)
    return differences(call, original(**{name: written[name] for name in names}), backward=True)


def differences(call: Call, output: Tensor, backward: bool) -> list[str]:
    if output.shape != call.output_shape or output.dtype != call.input.dtype:
        return [f"its output is {output.dtype} in shape {tuple(output.shape)}"]
    results, grad = {"output": output.detach()}, random_grad(call) if backward else None
    if backward:
        leaves = {name: by_name(call)[name] for name in differentiable(call)}
        results.update(zip(leaves, torch.autograd.grad(output, list(leaves.values()), grad)))
    with torch.no_grad():
        found = compare(call, results, grad, Rounding(positions=True))
    return [str(difference) for difference in found if not difference.ok]
