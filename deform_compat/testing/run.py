"""One forward and backward of a model, which leaves no trace."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from deform_compat.core import private
from deform_compat.operators.draw import Draw
from deform_compat.testing.differences import Results
from deform_compat.testing.results import leaves_of
from deform_compat.testing.snapshot import Snapshot, reachable


class Run:
    def __init__(self, layer_names: dict[int, str]) -> None:
        self._snapshot = Snapshot()
        self._layer_names = layer_names  # it fills these in
        self._models: dict[str, nn.Module] = {}  # by what their parameters' names begin with
        self._leaves: dict[str, Tensor] = {}  # whose gradients are compared

    def results(self, model: Callable[..., Any], args: Any, kwargs: Any) -> Results:
        with self._snapshot:
            for name, owner in _owners_of(model):
                self._keep(name, owner)
                if isinstance(owner, Tensor) and owner.is_leaf:
                    self._leaves[name] = owner
            if not isinstance(model, nn.Module):  # it may call a model that it does not name
                hook = nn.modules.module.register_module_forward_pre_hook(self._keep_if_new)
                self._snapshot.enter_context(hook)
            first_node = private.next_node_number()
            args, kwargs = self._copied(args, kwargs)
            outputs = dict(leaves_of(model(*args, **kwargs), "output"))
            self._backward([one for one in outputs.values() if isinstance(one, Tensor)], first_node)
            for prefix, module in self._models.items():
                self._leaves.update(module.named_parameters(prefix))
            gradients = {f"gradient of {name}": leaf.grad for name, leaf in self._leaves.items()}
            found = {name: one for name, one in gradients.items() if one is not None}
            return Results(_on_the_cpu(outputs), _on_the_cpu(found))

    def _backward(self, outputs: list[Tensor], first_node: int) -> None:
        dense = [one.to_dense() for one in outputs if one.requires_grad]
        grads = [Draw(n, t.device)(t.shape, t.dtype) * t.isfinite() for n, t in enumerate(dense)]
        reaches_the_users_graph = False
        for node in _nodes_behind(dense):
            if hasattr(node, "variable"):  # a leaf, perhaps of no model that we know
                self._keep("", node.variable)
            elif node._sequence_nr() < first_node:
                reaches_the_users_graph = True
        if not dense:
            return
        try:
            # Reentrant checkpoints work only this way.
            torch.autograd.backward(dense, grads, retain_graph=reaches_the_users_graph)
        except RuntimeError as error:
            if "a second time" not in str(error):  # a training step has run its own backward
                raise

    def _keep(self, name: str, owner: object) -> None:
        for path, module in self._snapshot.keep(owner):
            if id(module) not in self._layer_names:
                prefix = (name + path).lstrip(".")
                if prefix in self._models:  # two models of one name
                    prefix += f" {len(self._models)}"
                self._models[prefix] = module
                for layer_name, layer in module.named_modules(prefix=prefix):
                    self._layer_names.setdefault(id(layer), layer_name)

    def _keep_if_new(self, module: nn.Module, inputs: object) -> None:
        if id(module) not in self._layer_names:
            self._keep(type(module).__name__, module)

    def _copied(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """The model may write into its arguments."""
        copies: dict[int, Any] = {}
        for path, value in reachable({"args": args, "kwargs": kwargs}, "input", {}):
            if isinstance(value, (nn.Module, torch.Generator)):
                self._keep(path, value)
                copies.update((id(part), part) for _, part in reachable(value, path, {}))
            elif isinstance(value, Tensor) and id(value) not in copies:
                self._leaves[path] = value.detach().requires_grad_(value.requires_grad)
                self._keep(path, self._leaves[path])
                copies[id(value)] = self._leaves[path].clone()
                vars(copies[id(value)]).update(vars(value))
        return copy.deepcopy((args, kwargs), copies)


def _owners_of(model: Any) -> Iterator[tuple[str, object]]:
    """What may have state: a model, a method's object, or what a function can get at."""
    if isinstance(model, functools.partial):
        yield from _owners_of(model.func)
        named = {**{f"argument {k}": one for k, one in enumerate(model.args)}, **model.keywords}
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        named = {**variables.globals, **variables.nonlocals}
    else:
        yield "", model.__self__ if inspect.ismethod(model) else model
        return
    seen: dict[int, object] = {}
    for name, variable in named.items():
        if isinstance(variable, (Tensor, torch.Generator, torch.optim.Optimizer)):
            yield name, variable
        found = reachable(variable, name, seen)
        yield from ((path, one) for path, one in found if isinstance(one, nn.Module))


def _nodes_behind(outputs: list[Tensor]) -> set[Any]:
    nodes, pending = set[Any](), [output.grad_fn for output in outputs]
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [earlier for earlier, _ in node.next_functions]
    return nodes


def _on_the_cpu(values: dict[str, Any]) -> dict[str, Any]:
    return {
        name: one.detach().to_dense().to("cpu", copy=True) if isinstance(one, Tensor) else one
        for name, one in values.items()
    }
