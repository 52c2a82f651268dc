"""Runs a model forward and backward with the patch and without, and reports the difference."""

from __future__ import annotations

import os
import runpy
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

import deform_compat
from deform_compat.names import CUDA_AS, FLAGS

# These are relative errors in float32. Gradients get more room, since a sample that rounding moves
# across a pixel's edge gets another slope.
_OUTPUT_LIMIT = 1e-4
_GRADIENT_LIMIT = 1e-2
# A random network may all but ignore its deformable layers, and would then prove nothing. So the
# offsets must move the output by this much, and the error must be only this share of that.
_LEAST_EFFECT = 1e-5
_SHARE_OF_EFFECT = 1e-2

torch.manual_seed(0)  # Every check imports this module before it draws its model.


class _Results(NamedTuple):
    output: Tensor
    gradients: Tensor  # Those of all the parameters.
    offset_gradients: Tensor  # Those of the layers that predict offsets.
    calls: dict[str, int]  # By back end.


def report(status: str, text: str) -> None:
    """Adds a row to what the runner prints."""
    with open(os.environ["RECIPE_ROWS"], "a") as rows:
        print(f"{status:<8}{text}", file=rows)


def require(holds: object, text: str) -> None:
    report("ok" if holds else "FAILED", text)


def clone(name: str) -> Path | None:
    """The path of a clone that a check reads, though the recipe does not need it."""
    path = Path(os.environ["RECIPE_CLONES"], name)
    if not path.is_dir():
        report("skipped", f"{path} is missing")
        return None
    return path


def import_as(script: str) -> None:
    """Runs a project's own script as far as its ``__main__`` block, which covers its imports."""
    runpy.run_path(script)


def image(height: int = 64, width: int = 96, batch: int = 1) -> Tensor:
    return torch.randn(batch, 3, height, width)


def awakened(model: nn.Module) -> nn.Module:
    """Redraws the kernels of a network whose signal dies away before it has been trained."""
    for name, parameter in model.named_parameters():
        if parameter.dim() == 4 and parameter.shape[1] > 1 and "offset" not in name:
            nn.init.kaiming_normal_(parameter, a=0.5)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.reset_parameters()
    return model


def switched_on(model: nn.Module) -> nn.Module:
    """mmdet's ResNet starts each block's last norm at zero, which hides its deformable layer."""
    for name, parameter in model.named_parameters():
        if name.endswith(("bn3.weight", "gn3.weight")):
            nn.init.constant_(parameter, 0.3)
    return model


def relative_error(found: Tensor, expected: Tensor) -> float:
    return float((found - expected).norm() / expected.norm())


def compare(
    what: str,
    model: nn.Module,
    run: Callable[[], object],
    *reference: AbstractContextManager[object],
    counted: bool = True,
    offset_layers: str = "offset",
) -> None:
    """Reports one row.

    Args:
        run: runs the model, and gives tensors in any nesting.
        reference: these put upstream's own form in our place, for the run without the patch.
        counted: whether a back end must have run. Pooling has none.
        offset_layers: a part of the name of each layer that predicts offsets.
    """
    model.eval()
    offsets = [parameter for name, parameter in model.named_parameters() if offset_layers in name]
    with torch.no_grad():
        unmoved = _output(run)
    _scatter(offsets)
    ours = _results(model, offsets, run)
    with unpatched(), ExitStack() as stack:
        for manager in reference:
            stack.enter_context(manager)
        theirs = _results(model, offsets, run)

    # A name that was imported under the patch still leads to us, and on to torchvision's kernel.
    leaked = {backend: count for backend, count in theirs.calls.items() if backend != "native"}
    effect = relative_error(unmoved, theirs.output)
    output_error = relative_error(ours.output, theirs.output)
    gradient_error = relative_error(ours.gradients, theirs.gradients)
    offset_error = relative_error(ours.offset_gradients, theirs.offset_gradients)
    is_close = (
        effect > _LEAST_EFFECT
        and output_error <= min(_OUTPUT_LIMIT, effect * _SHARE_OF_EFFECT)
        and gradient_error <= _GRADIENT_LIMIT
        and offset_error <= _GRADIENT_LIMIT
    )
    text = (
        f"{what}: output {output_error:.0e} (offsets move it by {effect:.0e}), gradients "
        f"{gradient_error:.0e}, of the offset layers {offset_error:.0e}; calls {ours.calls}"
    )
    if leaked:
        text += f", in the reference {leaked}"
    require(is_close and bool(ours.calls) == counted and not leaked, text)


@contextmanager
def unpatched() -> Iterator[None]:
    """Only ``cuda_as`` stays, since the reference cannot run without it either."""
    words = os.environ["DEFORM_COMPAT"]
    deform_compat.unpatch()
    if CUDA_AS in words:
        deform_compat.patch(**dict.fromkeys(FLAGS, False))
    yield
    deform_compat.patch(**{flag: flag in words for flag in FLAGS})


def _scatter(offsets: Iterable[nn.Parameter]) -> None:
    """Offsets start at zero or at whole pixels, which would hide swapped axes."""
    for parameter in offsets:
        is_a_bias = parameter.dim() == 1
        spread = 0.7 if is_a_bias else 0.1 * parameter[0].numel() ** -0.5
        parameter.data += spread * torch.randn_like(parameter)


def _results(model: nn.Module, offsets: list[nn.Parameter], run: Callable[[], object]) -> _Results:
    model.zero_grad()
    before = deform_compat.stats()
    output = _output(run)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    calls = {
        backend: count - before.get(backend, 0)
        for backend, count in deform_compat.stats().items()
        if count != before.get(backend, 0)
    }
    return _Results(
        output=output.detach(),
        gradients=_joined([parameter.grad for parameter in model.parameters()]),
        offset_gradients=_joined([parameter.grad for parameter in offsets]),
        calls=calls,
    )


def _output(run: Callable[[], object]) -> Tensor:
    torch.manual_seed(0)
    np.random.seed(0)
    return _joined(run())


def _joined(nest: object) -> Tensor:
    """All the values in nested lists, tuples and dicts of tensors, as one vector."""
    if isinstance(nest, Tensor):
        return nest.flatten()
    parts = nest.values() if isinstance(nest, dict) else nest
    assert isinstance(parts, Iterable)
    return torch.cat([_joined(part) for part in parts if part is not None])
