"""One forward and backward of a model, which leaves the model as it was."""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from deform_compat.core import private
from deform_compat.operators.draw import Draw
from deform_compat.settings import state
from deform_compat.testing.differences import Results
from deform_compat.testing.leaves import leaves_of
from deform_compat.testing.observers import RunObserver
from deform_compat.testing.reachable import Found, reachable
from deform_compat.testing.snapshot import Snapshot


class ModelCall(NamedTuple):
    model: Callable[..., object]
    args: tuple[object, ...]
    kwargs: dict[str, object]


def run_once(call: ModelCall, observer: RunObserver) -> Results:
    """The observer sees each deformable call of the run."""
    earlier_observer = state.observer
    state.observer = observer
    try:
        with Snapshot() as snapshot:
            return _Run(snapshot, observer.layer_names).results_of(call)
    finally:
        state.observer = earlier_observer


class _Run:
    """Hands each part of the model to the snapshot before it can change, and names its layers."""

    def __init__(self, snapshot: Snapshot, layer_names: dict[int, str]) -> None:
        self._snapshot = snapshot
        self._layer_names = layer_names  # By the id of the module. The observer reads them.
        self._models: dict[str, nn.Module] = {}  # By the prefix of their parameters' names.
        self._inputs: dict[str, Tensor] = {}  # Their gradients are compared, as parameters' are.

    def results_of(self, call: ModelCall) -> Results:
        self._keep_model(call.model)
        first_node_number = private.next_node_number()
        model, args, kwargs = self._with_copied_arguments(call)
        outputs = {leaf.path: leaf.value for leaf in leaves_of(model(*args, **kwargs), "output")}
        tensors = [output for output in outputs.values() if isinstance(output, Tensor)]
        self._backward(tensors, first_node_number)
        for path, output in outputs.items():
            if isinstance(output, Tensor):
                outputs[path] = _copy_on_the_cpu(output)
        return Results(outputs, self._gradients())

    def _keep_model(self, model: Callable[..., object]) -> None:
        for name, owner in _owners_of_state(model):
            self._keep(name, owner)
            if isinstance(owner, Tensor) and owner.is_leaf:
                self._inputs[name] = owner
        if not isinstance(model, nn.Module):
            # A function may call a module that we have not found. This hook sees it just in time.
            hook = nn.modules.module.register_module_forward_pre_hook(self._keep_if_new)
            self._snapshot.enter_context(hook)

    def _keep(self, name: str, owner: object) -> None:
        for path, module in self._snapshot.keep(owner):
            if id(module) in self._layer_names:
                continue  # It is a layer of a model that we know.
            prefix = (name + path).lstrip(".")
            if prefix in self._models:  # Two models have the same name.
                prefix += f" {len(self._models)}"
            self._models[prefix] = module
            for layer_name, layer in module.named_modules(prefix=prefix):
                self._layer_names.setdefault(id(layer), layer_name)

    def _keep_if_new(self, module: nn.Module, inputs: object) -> None:
        if id(module) not in self._layer_names:
            self._keep(type(module).__name__, module)

    def _with_copied_arguments(self, call: ModelCall) -> ModelCall:
        """The model may write into its arguments."""
        # What deepcopy is to use in place of each of these objects, by the object's id.
        substitutes: dict[int, object] = {}
        arguments = {"args": call.args, "kwargs": call.kwargs}
        for path, value in reachable(arguments, "input", seen={}):
            if isinstance(value, (nn.Module, torch.Generator)):
                self._keep(path, value)  # These are not copied, but put back afterwards.
                for part in reachable(value, path, seen={}):
                    substitutes[id(part.value)] = part.value
            elif isinstance(value, Tensor) and id(value) not in substitutes:
                substitutes[id(value)] = self._copy_of_input(path, value)
        args = copy.deepcopy(call.args, substitutes)
        kwargs = copy.deepcopy(call.kwargs, substitutes)
        return ModelCall(call.model, args, kwargs)

    def _copy_of_input(self, path: str, tensor: Tensor) -> Tensor:
        """A new leaf gets the gradient. The model gets its clone, which it may write into."""
        leaf = tensor.detach().requires_grad_(tensor.requires_grad)
        self._inputs[path] = leaf
        self._keep(path, leaf)
        clone = leaf.clone()
        vars(clone).update(vars(tensor))  # Some projects hang attributes on a tensor.
        return clone

    def _backward(self, outputs: list[Tensor], first_node_number: int) -> None:
        """``first_node_number`` is the number that autograd gave to this run's first node."""
        roots = [output.to_dense() for output in outputs if output.requires_grad]
        if not roots:
            return
        grads = [_random_grad(root, seed) for seed, root in enumerate(roots)]
        reaches_the_users_graph = False
        for node in _nodes_behind(roots):
            if hasattr(node, "variable"):  # It writes the grad of a leaf, which may be new to us.
                self._keep("", node.variable)
            elif node._sequence_nr() < first_node_number:
                reaches_the_users_graph = True
        try:
            # Reentrant checkpoints would refuse torch.autograd.grad.
            torch.autograd.backward(roots, grads, retain_graph=reaches_the_users_graph)
        except RuntimeError as error:
            # A training step has run its own backward, whose gradients we then compare.
            if not _is_about_a_freed_graph(error):
                raise

    def _gradients(self) -> dict[str, Tensor]:
        leaves = dict(self._inputs)
        for prefix, module in self._models.items():
            leaves.update(module.named_parameters(prefix))
        return {
            f"gradient of {name}": _copy_on_the_cpu(leaf.grad)
            for name, leaf in leaves.items()
            if leaf.grad is not None
        }


def _owners_of_state(model: object) -> Iterator[Found]:
    """The model itself, a method's object, or what a function can get at."""
    if isinstance(model, functools.partial):
        yield from _owners_of_state(model.func)
        positional = {f"argument {place}": value for place, value in enumerate(model.args)}
        yield from _owners_among({**positional, **model.keywords})
    elif inspect.isfunction(model):
        variables = inspect.getclosurevars(model)
        yield from _owners_among({**variables.globals, **variables.nonlocals})
    elif inspect.ismethod(model):
        yield Found("", model.__self__)
    else:
        yield Found("", model)


def _owners_among(variables: Mapping[str, object]) -> Iterator[Found]:
    """The variables that are tensors, generators or optimizers, and the modules inside any."""
    seen: dict[int, object] = {}
    for name, variable in variables.items():
        if isinstance(variable, (Tensor, torch.Generator, torch.optim.Optimizer)):
            yield Found(name, variable)
        for found in reachable(variable, name, seen):
            if isinstance(found.value, nn.Module):
                yield found


def _random_grad(output: Tensor, seed: int) -> Tensor:
    """It is the same in each run, and zero where the output is not finite."""
    return Draw(seed, output.device)(output.shape, output.dtype) * output.isfinite()


def _nodes_behind(outputs: list[Tensor]) -> set[Any]:
    """All the nodes of autograd's graph that a backward from these outputs would run."""
    nodes = set()
    pending = [output.grad_fn for output in outputs]
    while pending:
        node = pending.pop()
        if node is not None and node not in nodes:
            nodes.add(node)
            pending.extend(earlier for earlier, _ in node.next_functions)
    return nodes


def _is_about_a_freed_graph(error: RuntimeError) -> bool:
    """torch gives this error no type of its own, so there is only its message to go by."""
    return "a second time" in str(error)


def _copy_on_the_cpu(tensor: Tensor) -> Tensor:
    return tensor.detach().to_dense().to("cpu", copy=True)
