"""One forward and backward of a model, which leaves no trace."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from deform_compat.operators.draw import Draw
from deform_compat.testing.differences import Results
from deform_compat.testing.results import leaves_of
from deform_compat.testing.snapshot import Snapshot, reachable


class Run:
    def __init__(self, layer_names: dict[int, str]) -> None:
        self._snapshot = Snapshot()
        self._layer_names = layer_names  # it fills these in
        self._models: dict[str, nn.Module] = {}  # by what their parameters' names begin with

    def results(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Results:
        with self._snapshot:
            for name, owner in _owners_of(model):
                self._keep(name, owner)
            if not isinstance(
                model, nn.Module
            ):  # a function may call a model that it has not named
                hook = nn.modules.module.register_module_forward_pre_hook(self._keep_if_new)
                self._snapshot.enter_context(hook)
            args, kwargs, inputs = self._copied(args, kwargs)
            outputs = dict(leaves_of(model(*args, **kwargs), "output"))
            _backward([one for one in outputs.values() if isinstance(one, Tensor)])
            for prefix, module in self._models.items():
                inputs.update(module.named_parameters(prefix))
            gradients = {
                f"gradient of {k}": t.grad for k, t in inputs.items() if t.grad is not None
            }
            return Results(_on_the_cpu(outputs), _on_the_cpu(gradients))

    def _keep(self, name: str, owner: object) -> None:
        for path, module in self._snapshot.keep(owner):
            if id(module) not in self._layer_names:
                prefix = (name + path).lstrip(".")
                prefix += f" {len(self._models)}" * (prefix in self._models)
                self._models[prefix] = module
                for layer_name, layer in module.named_modules(prefix=prefix):
                    self._layer_names.setdefault(id(layer), layer_name)

    def _keep_if_new(self, module: nn.Module, inputs: object) -> None:
        if id(module) not in self._layer_names:
            self._keep(type(module).__name__, module)

    def _copied(self, args: Any, kwargs: Any) -> tuple[Any, Any, dict[str, Tensor]]:
        """The model may write into its arguments. Also gives the leaves behind the copies."""
        given, copies, leaves = {"args": args, "kwargs": kwargs}, dict[int, object](), {}
        seen: dict[int, object] = {}
        for path, value in reachable(given, "input", seen):
            if isinstance(value, (nn.Module, torch.Generator)):
                self._keep(path, value)
                copies.update((id(part), part) for _, part in reachable(value, path, {}))
            elif isinstance(value, Tensor) and id(value) not in copies:
                self._keep(path, value)
                leaves[path] = value.detach().requires_grad_(value.requires_grad)
                copies[id(value)] = leaves[path].clone()
        args, kwargs = copy.deepcopy((args, kwargs), copies)
        return args, kwargs, leaves


def _owners_of(model: Any) -> Iterator[tuple[str, object]]:
    """What may have state: a model, a method's object, or the models that a function names."""
    if isinstance(model, functools.partial):
        yield from _owners_of(model.func)
        named = {**{f"argument {k}": one for k, one in enumerate(model.args)}, **model.keywords}
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        named = {**variables.globals, **variables.nonlocals}
    else:
        yield "", model.__self__ if inspect.ismethod(model) else model
        return
    yield from (
        (k, one) for k, one in named.items() if isinstance(one, (nn.Module, torch.Generator))
    )


def _backward(outputs: list[Tensor]) -> None:
    dense = [one.to_dense() for one in outputs if one.requires_grad]
    grads = [Draw(n, t.device)(t.shape, t.dtype) * t.isfinite() for n, t in enumerate(dense)]
    if dense:  # reentrant checkpoints work only this way
        torch.autograd.backward(dense, grads)


def _on_the_cpu(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: one.detach().to_dense().to("cpu", copy=True) if isinstance(one, Tensor) else one
        for name, one in values.items()
    }
