"""The matrix's columns. Each exports a model, checks what the result holds, and gives a function.

That function runs the saved result on an image. A way that can only convert gives None.
"""

import io
from contextlib import nullcontext
from typing import NamedTuple

import pytest
import torch

import deform_compat
from deform_compat.export import force_decomposition, lower
from tests.export import onnx_files, runtimes
from tests.export.matrix.layers import (
    AGGREGATION,
    ATTENTION,
    AUTOGRAD_FUNCTION,
    CONV2D,
    FIXES_SIZES,
    tolerance,
)
from tests.export.models import image, needs_jit


def always(traits):
    return True


def never(traits):
    return False


def under_torch_export(traits):
    return FIXES_SIZES not in traits


class Way(NamedTuple):
    export: object  # It takes the model and its row's traits.
    marks: tuple
    has_free_sizes: object = always  # It takes a row's traits.


def onnx_file(exporter, model, opset, traits):
    has_free_sizes = exporter is onnx_files.legacy or under_torch_export(traits)
    return exporter(model, opset, dynamic=has_free_sizes)


def onnx(exporter, opset):
    def export(model, traits):
        file = onnx_file(exporter, model, opset, traits)
        assert onnx_files.count(file, "DeformConv") == (CONV2D in traits and opset >= 19)
        return onnx_files.runner(file)

    return export


def onnx_functions(exporter, opset):
    def export(model, traits):
        with deform_compat.export.as_functions():
            file = onnx_file(exporter, model, opset, traits)
        nodes = int(ATTENTION in traits or AGGREGATION in traits)
        assert len(file.functions) == nodes
        stock = onnx_files.runner(file)

        def run(x):
            output, ran = onnx_files.run_with_library(file, {"x": x})
            assert len(ran) == nodes
            torch.testing.assert_close(output, stock(x), **tolerance(traits))
            return output

        return run

    return export


def assert_needs(namespaces, traits, is_forced):
    expected = {"torchvision"} if CONV2D in traits and not is_forced else set()
    assert namespaces - {"aten", "prim", "higher_order"} == expected


def saved_and_loaded(module, saver):
    file = io.BytesIO()
    saver.save(module, file)
    file.seek(0)
    return saver.load(file)


def trace(is_forced):
    def export(model, traits):
        with force_decomposition() if is_forced else nullcontext():
            traced = torch.jit.trace(model, image(model), check_trace=False)
        loaded = saved_and_loaded(traced, torch.jit)
        kinds = [node.kind() for node in loaded.inlined_graph.nodes()]
        assert_needs({kind.partition("::")[0] for kind in kinds}, traits, is_forced)
        return loaded

    return export


def program_of(model, strict=False, has_free_sizes=True):
    sizes = (dict.fromkeys((0, 2, 3), torch.export.Dim.DYNAMIC),) if has_free_sizes else None
    return torch.export.export(model, (image(model),), dynamic_shapes=sizes, strict=strict)


def namespaces_of(program):
    nodes = [node for part in program.graph_module.modules() for node in part.graph.nodes]
    return {getattr(node.target, "namespace", "aten") for node in nodes}


def program(strict=False, is_forced=False, is_lowered=False):
    def export(model, traits):
        # With gradients on, a strict export would trace an autograd function's backward too.
        gradients = torch.set_grad_enabled(not (strict and AUTOGRAD_FUNCTION in traits))
        with gradients, force_decomposition() if is_forced else nullcontext():
            exported = program_of(model, strict, under_torch_export(traits))
        if is_lowered:
            exported = lower(exported)
        assert_needs(namespaces_of(exported), traits, is_forced or is_lowered)
        return exported.module()

    return export


def fx(model, traits):
    return torch.fx.symbolic_trace(model)


def lowered_fx(model, traits):
    lowered = lower(torch.fx.symbolic_trace(model), image(model))
    assert "deform" not in lowered.code
    assert "dcn_v2" not in lowered.code
    return lowered


def from_a_program(convert):
    return lambda model, traits: convert(lower(program_of(model, has_free_sizes=False)))


def core_ml(lowered):
    assert runtimes.core_ml_operations(lowered)


def openvino_from_onnx(model, traits):
    return runtimes.in_openvino(onnx_files.legacy(model, 17))


_LATER = pytest.mark.exports  # These take too long for CI, or need another runtime.
_EXPORT = pytest.mark.skipif(torch.__version__ < "2.9", reason="torch.export is too young")

WAYS = {
    "legacy_onnx_17": Way(onnx(onnx_files.legacy, 17), (_LATER,)),
    "legacy_onnx_19": Way(onnx(onnx_files.legacy, 19), (_LATER,)),
    "legacy_onnx_functions": Way(onnx_functions(onnx_files.legacy, 17), (_LATER,)),
    "default_onnx_18": Way(onnx(onnx_files.default, 18), (_LATER,), under_torch_export),
    "default_onnx_20": Way(onnx(onnx_files.default, 20), (_LATER,), under_torch_export),
    "default_onnx_functions": Way(
        onnx_functions(onnx_files.default, 20), (_LATER,), under_torch_export
    ),
    "trace": Way(trace(is_forced=False), (_LATER, needs_jit)),
    "forced_trace": Way(trace(is_forced=True), (_LATER, needs_jit)),
    "program": Way(program(), (_LATER, _EXPORT), under_torch_export),
    "strict_program": Way(program(strict=True), (_LATER, _EXPORT), under_torch_export),
    "forced_program": Way(program(is_forced=True), (_LATER, _EXPORT), under_torch_export),
    "forced_strict_program": Way(
        program(strict=True, is_forced=True), (_LATER, _EXPORT), under_torch_export
    ),
    "lowered_program": Way(program(is_lowered=True), (_LATER, _EXPORT), under_torch_export),
    "fx": Way(fx, ()),
    "lowered_fx": Way(lowered_fx, (_LATER,)),
    "openvino_from_onnx": Way(openvino_from_onnx, (_LATER,)),
    "openvino": Way(from_a_program(runtimes.in_openvino), (_LATER,), never),
    "executorch": Way(from_a_program(runtimes.in_executorch), (_LATER,), never),
    "core_ml": Way(from_a_program(core_ml), (_LATER,), never),
}

# For a layer with none of these traits, the way does exactly what another one does.
DIFFERS_ONLY_FOR = {
    "legacy_onnx_19": {CONV2D},
    "default_onnx_20": {CONV2D},
    "forced_program": {CONV2D},
    "forced_strict_program": {CONV2D},
    "lowered_program": {CONV2D},
    "default_onnx_functions": {ATTENTION, AGGREGATION},
}
