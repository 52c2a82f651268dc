"""Traces and exports a model, and runs the files in a Python that does not have us switched on."""

from __future__ import annotations

import os
import subprocess
import sys
from collections.abc import Callable

import onnxruntime
import torch
from torch import Tensor, nn

from recipes.comparison import relative_error, report, require

_LIMIT = 1e-4
_LOAD = "import torch; torch.save(torch.jit.load('traced.pt')(torch.load('x.pt')), 'y.pt')"


class _Whole(nn.Module):
    """The function as a module that owns the model's parameters, as the exporters need."""

    def __init__(self, model: nn.Module, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.model = model
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


@torch.no_grad()
def compare_exports(
    model: nn.Module, function: Callable[[Tensor], Tensor], example: Tensor
) -> None:
    """``function`` runs the model. Each file is made from ``example``, and run on another input."""
    whole = _Whole(model, function).eval()
    fresh = torch.randn_like(example)
    expected = whole(fresh)

    def check(what: str, output: Tensor) -> None:
        error = relative_error(output, expected)
        require(error < _LIMIT, f"{what}: output {error:.0e}")

    if hasattr(torch.jit, "trace"):
        torch.jit.save(torch.jit.trace(whole, example, check_trace=False), "traced.pt")
        torch.save(fresh, "x.pt")
        without_us = {**os.environ, "DEFORM_COMPAT": "0"}
        subprocess.run([sys.executable, "-c", _LOAD], env=without_us, check=True)
        check("traced, saved and loaded", torch.load("y.pt"))
    else:
        report("skipped", "this torch has no torch.jit.trace")
    torch.onnx.export(whole, (example,), "model.onnx", input_names=["x"], dynamo=False)
    (output,) = onnxruntime.InferenceSession("model.onnx").run(None, {"x": fresh.numpy()})
    check("in ONNX Runtime", torch.from_numpy(output))
