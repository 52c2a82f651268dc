"""Every way from a call to a kernel. Each takes a call, and gives its output."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils._pytree import tree_map_only
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from deform_compat import testing
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.settings import state
from tests.support.calls import run

needs_whole_graphs = pytest.mark.skipif(
    torch.__version__ < "2.2", reason="this torch cannot capture torchvision's operator"
)


class Tagged(torch.Tensor):
    """A subclass that only has the default ``__torch_function__``."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as DTensor and quantised tensors are."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        like = {"dtype": inner.dtype, "device": inner.device, "strides": inner.stride()}
        self = cls._make_wrapper_subclass(cls, inner.shape, **like)
        self.inner = inner
        return self

    def __repr__(self):
        return f"Wrapper({self.inner})"

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda tensor: tensor.inner, (args, kwargs or {}))
        return tree_map_only(torch.Tensor, cls, operator(*args, **kwargs))


class Model(torch.nn.Module):
    """The call as a function of its tensors, in a form that every tracer can follow."""

    def __init__(self, call):
        super().__init__()
        self.function = next(f for f, owner in FUNCTIONS.items() if owner is call.operator)
        positional, self.keywords = run(call, lambda *args, **kwargs: (args, kwargs))
        self.inputs = tuple(value for value in positional if torch.is_tensor(value))
        self.rest = [None if torch.is_tensor(value) else [value] for value in positional]

    def forward(self, *tensors):
        tensors = list(tensors)
        arguments = [tensors.pop(0) if value is None else value[0] for value in self.rest]
        return self.function(*arguments, **self.keywords)


def of_first(call):
    return lambda first: run(call.with_tensors([first, *call.tensors[1:]]))


def dispatcher_operator(call):
    call = call._replace(fast=call.fast or state.settings.fast)
    return call.operator.overload(*call.tensors, *call.operator.options_of(call))


def subclass(call):
    output = of_first(call)(call.input.as_subclass(Tagged))
    assert type(output) is Tagged
    return output.as_subclass(torch.Tensor)


def wrapper_subclass(call):
    return of_first(call)(Wrapper(call.input.detach())).inner


def dispatch_mode(call):
    with FlopCounterMode(display=False):
        return run(call)


def function_mode(call):
    with torch.device("meta"):
        return run(call)


def vmap(call):
    return torch.vmap(of_first(call))(call.input[None])[0]


def checkpointed(call):
    return checkpoint(of_first(call), call.input, use_reentrant=False)


def compiled(call, backend="aot_eager"):
    torch._dynamo.reset()
    model = Model(call)
    return torch.compile(model, backend=backend)(*model.inputs)


def asserted(call):
    outputs = []

    def function(*args, **kwargs):
        outputs.append(Model(call).function(*args, **kwargs))
        return outputs[0]

    run(call, lambda *args, **kwargs: testing.assert_matches_reference(function, *args, **kwargs))
    return outputs[0]


def func_vjp(call):
    return torch.func.vjp(of_first(call), call.input)[0]


def forward_mode(call):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(call.input, torch.ones_like(call.input))
        return forward_ad.unpack_dual(of_first(call)(dual)).primal


def exported(call, strict=False):
    torch._dynamo.reset()
    model = Model(call)
    program = torch.export.export(model, model.inputs, strict=strict)
    assert "deform_compat" not in program.graph_module.code
    return program.module()(*model.inputs)


def exported_strictly(call):
    return exported(call, strict=True)


def make_fx(call):
    from torch.fx.experimental.proxy_tensor import make_fx

    model = Model(call)
    graph = make_fx(model)(*model.inputs)
    assert "deform_compat" not in graph.code
    return graph(*model.inputs)


def traced(call):
    if not hasattr(torch.jit, "trace"):
        pytest.skip("this torch has no torch.jit.trace")
    model = Model(call)
    return torch.jit.trace(model, model.inputs, check_trace=False)(*model.inputs)


# These reach the back ends, and are differentiable.
ROUTED = [run, dispatcher_operator, subclass, dispatch_mode, function_mode, vmap, compiled]
ROUTED_FORWARD = [*ROUTED, wrapper_subclass, asserted, checkpointed]
DECOMPOSED = [func_vjp, forward_mode]
SAVED = [
    pytest.param(exported, marks=needs_whole_graphs),
    pytest.param(exported_strictly, marks=needs_whole_graphs),
    make_fx,
    traced,
]
