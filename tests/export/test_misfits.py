"""A saved graph that is run on sizes that do not fit one another gives an error or NaN."""

import io

import pytest
import torch

import deform_compat
from deform_compat.dispatch.functions import FUNCTIONS
from deform_compat.export import lower
from tests.dispatch.entries import Model
from tests.export.onnx_files import WITHOUT_DYNAMO, onnxruntime
from tests.extensions.helpers import needs_jit
from tests.support.processes import slow


def traced(model, axes):
    return torch.jit.trace(model, model.inputs, check_trace=False)


def lowered(model, axes):
    def function(tensors):
        return model.forward(*[tensors[n] for n in range(len(model.inputs))])

    graph = lower(torch.fx.symbolic_trace(function), (model.inputs,))
    return lambda *tensors: graph(tensors)


def legacy_onnx(model, axes):
    file = io.BytesIO()
    names = {"input_names": list(axes), "dynamic_axes": axes}
    torch.onnx.export(model, model.inputs, file, opset_version=17, **names, **WITHOUT_DYNAMO)
    return runner(file.getvalue(), axes)


def default_onnx(model, axes):
    pytest.importorskip("onnxscript", reason="onnxscript is not installed")
    shapes = [dict.fromkeys(free, torch.export.Dim.AUTO) for free in axes.values()]
    options = {"input_names": list(axes), "dynamic_shapes": (tuple(shapes),), "verbose": False}
    program = torch.onnx.export(model, model.inputs, opset_version=18, dynamo=True, **options)
    return runner(program.model_proto.SerializeToString(), axes)


def runner(file, axes):
    session = onnxruntime.InferenceSession(file)
    return lambda *tensors: torch.from_numpy(
        session.run(None, {name: tensor.numpy() for name, tensor in zip(axes, tensors)})[0]
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("operator", FUNCTIONS.values(), ids=lambda one: one.short_name)
@pytest.mark.parametrize(
    "save", [pytest.param(traced, marks=needs_jit), lowered, legacy_onnx, slow(default_onnx)]
)
def test_each_free_axis_of_each_tensor(operator, save):
    deform_compat.patch()
    model = Model(operator.sample())
    axes = {
        name: {axis % t.dim(): f"{name}{axis}" for axis in operator.free_axes.get(name, ())}
        for name, t in zip(operator.names, model.inputs)
    }
    graph = save(model, axes)
    torch.testing.assert_close(graph(*model.inputs), model(*model.inputs))
    for place, tensor in enumerate(model.inputs):
        free = list(axes[operator.names[place]])
        wrongs = [tensor.narrow(axis, 0, 1) for axis in free]
        wrongs += [torch.cat([tensor, tensor], axis) for axis in free]
        wrongs += [tensor.transpose(*free[-2:])] if free else []  # with as many values
        for wrong in wrongs:
            try:
                output = graph(
                    *model.inputs[:place], wrong.contiguous(), *model.inputs[place + 1 :]
                )
            except Exception:
                continue
            assert output.isnan().all(), (place, wrong.shape)
