"""Runs a model forward and backward with the patch and without, and reports the difference."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import deform_compat
from deform_compat.settings.words import FLAGS

# In float32. A sample that rounding moves across a pixel's edge gets another slope.
_OUTPUT_LIMIT, _GRADIENT_LIMIT = 1e-4, 1e-2
# A random network may all but ignore its deformable layers, and would then prove nothing.
_LEAST_EFFECT, _SHARE_OF_EFFECT = 1e-5, 1e-2

torch.manual_seed(0)


def report(status: str, text: str) -> None:
    with open(os.environ["RECIPE_ROWS"], "a") as rows:
        print(f"{status:<8}{text}", file=rows)


def require(holds: object, text: str) -> None:
    report("ok" if holds else "FAILED", text)


def clone(name: str) -> Path | None:
    """One that a check reads, though the recipe does not need it."""
    path = Path(os.environ["RECIPE_CLONES"], name)
    if not path.is_dir():
        report("skipped", f"{path} is missing")
    return path if path.is_dir() else None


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


def compare(
    what: str,
    model: nn.Module,
    run: Callable[[], Any],
    *reference: AbstractContextManager[Any],
    counted: bool = True,
) -> None:
    """``run`` gives tensors in any nesting. ``reference`` puts upstream's form in our place.

    Pooling has no back end, so its calls are not ``counted``.
    """
    offsets = [p for name, p in model.eval().named_parameters() if "offset" in name]
    with torch.no_grad():
        unmoved = _output(run)
    for parameter in offsets:  # they start at zero, or at whole pixels, which hides swapped axes
        spread = 0.7 if parameter.dim() == 1 else 0.1 * parameter[0].numel() ** -0.5
        parameter.data += spread * torch.randn_like(parameter)
    ours, calls = _results(model, offsets, run)
    with unpatched(), ExitStack() as stack:
        for manager in reference:
            stack.enter_context(manager)
        theirs, leaked = _results(model, offsets, run)
    leaked.pop("native", None)  # torchvision's kernel, through a name imported under the patch
    output, *gradients = [float((a - b).norm() / b.norm()) for a, b in zip(ours, theirs)]
    effect = float((theirs[0] - unmoved).norm() / theirs[0].norm())
    close = output <= min(_OUTPUT_LIMIT, effect * _SHARE_OF_EFFECT)
    close &= effect > _LEAST_EFFECT and all(error <= _GRADIENT_LIMIT for error in gradients)
    require(
        close and bool(calls) == counted and not leaked,
        f"{what}: output {output:.0e} (offsets move it by {effect:.0e}), "
        f"gradients {gradients[0]:.0e}, of the offset layers "
        f"{gradients[1]:.0e}; calls {calls}" + (f", in the reference {leaked}" if leaked else ""),
    )


@contextmanager
def unpatched() -> Iterator[None]:
    deform_compat.unpatch()
    yield
    deform_compat.patch(**{flag: flag in os.environ["DEFORM_COMPAT"] for flag in FLAGS})


def _results(
    model: nn.Module, offsets: list[nn.Parameter], run: Callable[[], Any]
) -> tuple[list[Tensor], dict[str, int]]:
    model.zero_grad()
    before = deform_compat.stats()
    output = _output(run)
    output.backward(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)))
    calls = {name: n - before.get(name, 0) for name, n in deform_compat.stats().items()}
    gradients = [_joined([p.grad for p in chosen]) for chosen in (model.parameters(), offsets)]
    return [output.detach(), *gradients], {name: n for name, n in calls.items() if n}


def _output(run: Callable[[], Any]) -> Tensor:
    torch.manual_seed(0)
    return _joined(run())


def _joined(nest: Any) -> Tensor:
    if isinstance(nest, Tensor):
        return nest.flatten()
    parts = nest.values() if isinstance(nest, dict) else nest
    return torch.cat([_joined(part) for part in parts if part is not None])
