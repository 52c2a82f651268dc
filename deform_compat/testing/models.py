"""``assert_model_matches``."""

from __future__ import annotations

import copy
import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from deform_compat.checking import verify
from deform_compat.checking.tolerances import kink_distance, model_tolerance
from deform_compat.core.device import device_named
from deform_compat.operators.base import differentiable
from deform_compat.operators.draw import Draw
from deform_compat.patching.switch import patched
from deform_compat.report import findings
from deform_compat.settings import state

_MANY_KINKS = 1e-2  # of a layer's samples
_NEGLIGIBLE = 1e-3  # of the largest gradient; less may be all rounding, as a bias's before a norm


def assert_model_matches(model: nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Runs ``model(*args, **kwargs)`` as things are set up, and with the float64 reference.

    Each deformable layer is held to its dtype's tolerance. Then the outputs are compared, and the
    gradients of all parameters and inputs that require one. Buffers, gradients and the global
    random states are restored afterwards.
    """
    __tracebackhide__ = True  # for pytest
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    with _Layers(model) as layers:
        actual = _results(model, args, kwargs)
    now = state.settings
    if not layers.allowed:
        advice = findings.advice(now)
        raise AssertionError("\n  ".join(["the model made no deformable call", *advice]))
    if layers.problem:
        raise AssertionError(layers.problem)
    with patched(fast=now.fast, extensions=now.extensions, backend="reference", verify=False):
        expected = _results(model, args, kwargs)
    gradients = [t for name, t in expected.items() if name.startswith("gradient") and t.numel()]
    floor = _NEGLIGIBLE * max([_size(gradient) for gradient in gradients], default=0)
    for name in {**actual, **expected}:
        is_gradient = name.startswith("gradient")
        if name not in actual or name not in expected or actual[name].shape != expected[name].shape:
            raise AssertionError(f"the {name} is missing or has another shape on the reference")
        ours, theirs, allowed = actual[name], expected[name], layers.allowed * 10**is_gradient
        error = torch.where((ours == theirs) | (ours.isnan() & theirs.isnan()), 0, ours - theirs)
        scale = max(_size(theirs.nan_to_num(0, 0, 0)), floor * is_gradient, 1e-300)
        if not (_size(error) <= allowed * scale or (is_gradient and layers.has_kinks)):
            raise AssertionError(
                f"the {name} is off by {_size(error) / scale:.2g} (tolerance {allowed:.2g}), "
                f"though each deformable layer is right for its own inputs"
            )


class _Layers(ExitStack):
    """Checks each deformable call as it is made, and knows which module made it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.problem: str | None = None
        self.allowed, self.has_kinks = 0.0, False
        self._inside, self._backward = ["the model"], torch.is_grad_enabled()
        for name, module in model.named_modules():
            if name and not isinstance(module, getattr(torch.jit, "ScriptModule", ())):
                enter = module.register_forward_pre_hook(lambda *_, n=name: self._inside.append(n))
                self.enter_context(enter)
                self.enter_context(module.register_forward_hook(self._leave, always_call=True))
        self.callback(setattr, state, "observer", state.observer)
        state.observer = self._check

    def _leave(self, *_: Any) -> None:
        self._inside.pop()

    def _check(self, backend: Any, call: Any, output: Tensor) -> None:
        rounding, training = backend.rounding(call), call._replace(training=True)
        self.allowed = max(self.allowed, model_tolerance(call, rounding))
        # An extension's forward cannot tell whether a backward follows.
        wanted = differentiable(call) if self._backward and not backend.reasons(training) else ()
        if not self.problem and (problem := verify.problem_with(backend, call, output, wanted)):
            self.problem = f"{self._inside[-1]} is the first layer that differs: {problem}"
        # Untrained attention samples at whole pixels, where rounding picks the slope.
        for crop in call.operator.crops(call) if wanted and output.numel() else ():
            for near in call.operator.kinks(crop.call, kink_distance(call, rounding)).values():
                self.has_kinks |= bool(near.float().mean() > _MANY_KINKS)


def _results(model: nn.Module, args: Any, kwargs: Any) -> dict[str, Tensor]:
    given = dict(_tensors_in({"args": args, "kwargs": kwargs}, "input", set()))
    leaves = {k: t.detach().requires_grad_(t.requires_grad) for k, t in given.items()}
    # The model may write into its arguments.
    clones = {id(given[name]): leaf.clone() for name, leaf in leaves.items()}
    args, kwargs = copy.deepcopy((args, kwargs), clones)
    with _restored(model, given):
        found = dict(_tensors_in(model(*args, **kwargs), "output", set()))
        outputs = [t for t in found.values() if t.requires_grad]
        grads = [Draw(n, t.device)(t.shape, t.dtype) * t.isfinite() for n, t in enumerate(outputs)]
        if outputs:  # reentrant checkpoints work only this way
            torch.autograd.backward(outputs, grads)
        for name, tensor in (*model.named_parameters(), *leaves.items()):
            if tensor.grad is not None:
                found[f"gradient of {name}"] = tensor.grad.to_dense()
        return {name: t.detach().cpu().to(torch.float64, copy=True) for name, t in found.items()}


@contextmanager
def _restored(model: nn.Module, inputs: Mapping[str, Tensor]) -> Iterator[None]:
    """Its gradients and buffers, and every random state."""
    with ExitStack() as undo:
        for device in {t.device for t in (*model.parameters(), *inputs.values())}:
            if hasattr(module := device_named(device.type).module, "set_rng_state"):
                undo.callback(module.set_rng_state, module.get_rng_state(device), device)
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        for parameter in model.parameters():
            undo.callback(setattr, parameter, "grad", parameter.grad)
            parameter.grad = None
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                undo.callback(setattr, module, name, buffer)
                setattr(module, name, buffer.clone())
        yield


def _tensors_in(value: Any, path: str, seen: set[int]) -> Iterator[tuple[str, Tensor]]:
    """In containers, and in the attributes of other objects, such as a detector's results."""
    if id(value) in seen or callable(value):
        return
    seen.add(id(value))
    if isinstance(value, Tensor):
        yield path, value
    elif isinstance(value, np.ndarray) and value.dtype.kind in "fiub" and path.startswith("output"):
        yield path, torch.tensor(value.tolist())
    else:
        parts = value if isinstance(value, Mapping) else getattr(value, "__dict__", {})
        for key, part in enumerate(value) if isinstance(value, (list, tuple)) else parts.items():
            yield from _tensors_in(part, f"{path}.{key}", seen)


def _size(values: Tensor) -> float:
    return float(values.square().mean().sqrt()) if values.numel() else 0.0
