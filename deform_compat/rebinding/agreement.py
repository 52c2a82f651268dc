"""Ours against the function that it replaces: for the numbers, and on an accelerator for speed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from deform_compat.checking.comparison import compare
from deform_compat.dispatch import autotune
from deform_compat.dispatch.autograd import apply_to_ordinary
from deform_compat.dispatch.execute import needs_grad
from deform_compat.dispatch.routing import choose, load_backend
from deform_compat.extensions.adapters import Named
from deform_compat.operators.attention import ATTENTION
from deform_compat.operators.backend import Rounding, run_forward
from deform_compat.operators.base import Call, by_name, converted, differentiable
from deform_compat.operators.draw import random_grad
from deform_compat.process.import_hook import one_line, warn
from deform_compat.rebinding.arguments import TENSORS, Variant, read, write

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


def is_faster(original: Function, given: Named, call: Call, known: dict[Hashable, bool]) -> bool:
    """Timed on the first call of each kind. Where no trial can run, the original keeps the call."""
    call = call._replace(training=needs_grad(call.tensors))
    kind = autotune.kind_of(call)
    if kind not in known and autotune.can_time(call):
        known.setdefault(kind, _race(original, given, call))
    return known.get(kind, False) and not torch.are_deterministic_algorithms_enabled()


def _race(original: Function, given: Named, call: Call) -> bool:
    def leaf(tensor: Tensor) -> Tensor:
        return tensor.detach().requires_grad_(call.training and tensor.requires_grad)

    given, call = {**given, **{name: leaf(given[name]) for name in TENSORS}}, converted(call, leaf)
    backend = load_backend(ATTENTION, choose(call, None, may_measure=True).backend)

    def ours() -> None:  # below the count, which a trial must not change
        if call.training:
            _backward(apply_to_ordinary(backend, None, call, *call.tensors), call.tensors)
        else:
            run_forward(backend, call, keep=False)

    def theirs() -> None:
        _backward(original(**given), [given[name] for name in TENSORS])

    # These hooks hide the trial from a checkpoint's.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor):
        contenders = {ATTENTION.name: lambda: [ours], original.__qualname__: lambda: [theirs]}
        our_time, their_time = autotune.race(contenders, call.input).values()
    return our_time < their_time


def _backward(output: Tensor, tensors: Sequence[Tensor]) -> None:
    if output.requires_grad:
        leaves = [tensor for tensor in tensors if tensor.requires_grad]
        torch.autograd.grad(output, leaves, torch.ones_like(output))
