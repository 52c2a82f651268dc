"""Autograd functions that refuse tensors off CUDA before they call a convolution's extension.

mmdet 1.x had the first. BasicSR, detectron2, DBNet, GLIP and many more have copies.
"""

import builtins
import inspect
from contextlib import ExitStack
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from deform_compat.checking.reference import expected_output
from deform_compat.core.torch_state import constant_under_dynamo
from deform_compat.dispatch.execute import needs_grad
from deform_compat.export import foreign_functions
from deform_compat.extensions import convolution
from deform_compat.extensions.adapters import Named, Row, adapter
from deform_compat.extensions.refusals import guarded
from deform_compat.operators.base import by_name
from deform_compat.operators.conv import CONV, CONV3D
from deform_compat.process import modules
from deform_compat.rebinding import agreement
from deform_compat.settings import state

_COMMON = "stride=1 padding=0 dilation=1 groups=1 deformable_groups=1"
_SIGNATURES = (
    f"input offset weight {_COMMON} im2col_step=64",
    f"input offset mask weight bias=None {_COMMON}",
    "input offset weight bias stride padding dilation group deformable_groups im2col_step",  # D3D's
)


def rebind_all(undo: ExitStack) -> None:
    for function, forward in modules.callers_of_extensions():
        if "apply" in vars(function) or "is_cuda" not in forward.__code__.co_names:
            continue
        _, *parameters = inspect.signature(forward).parameters.values()
        signature = " ".join(str(one.replace(annotation=one.empty)) for one in parameters)
        name = modules.name_of(function)
        notes = state.findings.setdefault(name, set())
        if signature in _SIGNATURES:
            defaults = {one.name: one.default for one in parameters}
            replacement = _replacement(name, function.apply, forward, defaults)
            foreign_functions.replace_apply(function, replacement, undo)
        else:
            notes.add(f"left: its parameters are ({signature})")
    foreign_functions.open_to_tracers(undo)


def _replacement(name: str, original: Any, forward: Any, defaults: Named) -> Any:
    notes = state.findings[name]
    # detectron2 has a forward off CUDA, on torchvision's operator, for one deformable group.
    infers_anywhere = "deform_conv2d" in forward.__code__.co_names
    calls_ours, verdicts = modules.calls_ours(forward), list[bool]()

    def read(*arguments: Any, **keywords: Any) -> Named:
        return {**defaults, **dict(zip(defaults, arguments)), **keywords}

    def ours(*arguments: Any, **keywords: Any) -> Tensor:
        return convolution.convolve(read(*arguments, **keywords))

    @constant_under_dynamo
    def agrees() -> bool:
        if not verdicts:
            fault = agreement.first_fault(lambda: _differences(forward, defaults))
            notes.add(f"left: it is no plain convolution ({fault})" if fault else state.TAKEN)
            verdicts.append(not fault)
        return verdicts[0]

    @constant_under_dynamo
    def note_its_own_call() -> None:
        notes.add("left for some calls: it has code of its own for their device")

    theirs = guarded(name, original, lambda: ours if agrees() else None)

    def replacement(*arguments: Any, **keywords: Any) -> Any:
        given = read(*arguments, **keywords)
        tensors = [t for t in given.values() if isinstance(t, Tensor)]
        serves = infers_anywhere and given["deformable_groups"] == 1 and not needs_grad(tensors)
        if serves or (getattr(given["input"], "is_cuda", False) and not calls_ours):
            note_its_own_call()
            return theirs(*arguments, **keywords)
        return (ours if agrees() else original)(*arguments, **keywords)

    return replacement


class _AsIfOnCuda(Tensor):
    __torch_function__ = torch.nn.Parameter.__torch_function__  # type: ignore[assignment]
    is_cuda = True  # type: ignore[assignment]


class _ReferenceExtension:
    def __init__(self, rows: dict[str, Row]) -> None:
        self.rows = rows

    def __getattr__(self, name: str) -> Any:
        def body(given: Named) -> Tensor:
            output = expected_output(convolution.request_of(given, False).call).float()
            return given.get("output", output).copy_(output)  # type: ignore[no-any-return]

        row = self.rows["modulated_" * ("modulated" in name) + "deform_conv_forward"]
        return adapter(__name__, name, body, row[1])


def _differences(forward: Any, defaults: Named) -> list[str]:
    """Runs their forward past its guard, with the reference in place of its extension."""

    def is_extension(name: str) -> bool:
        found = forward.__globals__.get(name, vars(builtins).get(name))
        return found is None or (isinstance(found, ModuleType) and name not in ("torch", "math"))

    layer = {"stride": 2, "padding": 3, "dilation": 2, "groups": 2}
    operator = CONV3D if "group" in defaults else CONV
    extension = _ReferenceExtension(convolution.BUFFERED if operator is CONV else convolution.D3D)
    call = operator.sample(**layer, offset_groups=4, **{k: k in defaults for k in CONV.optional})
    tensors = {name: tensor.as_subclass(_AsIfOnCuda) for name, tensor in by_name(call).items()}
    names = dict.fromkeys(filter(is_extension, forward.__code__.co_names), extension)
    copy = FunctionType(forward.__code__, forward.__globals__ | names, closure=forward.__closure__)
    given = {**layer, "group": 2, "deformable_groups": 4, "im2col_step": 64, **tensors}
    output = copy(FunctionCtx(), **{name: given.get(name, one) for name, one in defaults.items()})
    return agreement.differences(call, output, backward=False)
