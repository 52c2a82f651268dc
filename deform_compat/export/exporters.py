"""The exporters that we hook, and the private name that each hook depends on."""

from __future__ import annotations

import sys
from collections.abc import Callable
from contextlib import ExitStack
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from deform_compat.export import onnx_default, onnx_legacy, tensorrt
from deform_compat.export.functions import default, legacy


class Exporter(NamedTuple):
    feature: str  # What the user loses if the hook fails.
    package: str  # The exporter cannot run without it.
    modules: tuple[str, ...]  # Each place where a release has had the hooked name, newest first.
    hooked_name: str
    attach: Callable[[ModuleType, ExitStack], None]  # Hooks the module until the stack closes.

    def is_installed(self) -> bool:
        return sys.modules.get(self.package) is not None or find_spec(self.package) is not None

    def has_hooked_name(self) -> bool:
        return any(_has_name(module, self.hooked_name) for module in self.modules)


EXPORTERS = (
    Exporter(
        feature="ONNX export with dynamo=False",
        package="torch",
        modules=(
            "torch.onnx._internal.torchscript_exporter.registration",
            "torch.onnx._internal.registration",
        ),
        hooked_name="registry",
        attach=onnx_legacy.attach,
    ),
    Exporter(
        feature="ONNX export with dynamo=True, below opset 19 or under force_decomposition()",
        package="onnxscript",
        modules=("torch.onnx._internal.exporter._fx_passes",),
        hooked_name="decompose_with_registry",
        attach=onnx_default.attach,
    ),
    Exporter(
        feature="deformable layers inside Torch-TensorRT engines",
        package="torch_tensorrt",
        modules=("torch_tensorrt.dynamo.lowering",),
        hooked_name="TORCH_TRT_DECOMPOSITIONS",
        attach=tensorrt.attach,
    ),
)

# These are hooked only inside ``as_functions()``.
FUNCTION_WRITERS = (
    Exporter(
        feature="as_functions() with dynamo=False",
        package="torch",
        modules=(
            "torch.onnx._internal.torchscript_exporter.onnx_proto_utils",
            "torch.onnx._internal.onnx_proto_utils",
        ),
        hooked_name="_add_onnxscript_fn",
        attach=legacy.attach,
    ),
    Exporter(
        feature="as_functions() with dynamo=True",
        package="onnxscript",
        modules=("torch.onnx._internal.exporter._compat",),
        hooked_name="export_compat",
        attach=default.attach,
    ),
)


def _has_name(module: str, name: str) -> bool:
    """Goes by the source of a module that is not loaded: importing Torch-TensorRT needs a GPU."""
    if module in sys.modules:
        return hasattr(sys.modules[module], name)
    source = _source_file_of(module)
    return source is not None and name.encode() in source.read_bytes()


def _source_file_of(module: str) -> Path | None:
    """Goes down one package at a time, since ``find_spec`` would import a module's parents."""
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        if spec is None:
            return None
        spec = PathFinder.find_spec(part, spec.submodule_search_locations or [])
    if spec is None or spec.origin is None:
        return None
    return Path(spec.origin)
