"""Attaches to each exporter once it has loaded, without importing any of them."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from deform_compat.export import decomposition, onnx_default, onnx_legacy, tensorrt
from deform_compat.export.foreign_functions import open_all_to_tracers
from deform_compat.process.import_hook import when_imported
from deform_compat.process.locks import Lock


class _Seam(NamedTuple):
    feature: str
    package: str  # without it there is nothing to lose
    modules: tuple[str, ...]  # where the seam is, in one version or another
    name: str
    attach: Callable[[Any, ExitStack], None]


_ONNX = "torch.onnx._internal"
_SEAMS = (
    _Seam(
        "ONNX export with dynamo=False",
        "torch",
        (f"{_ONNX}.torchscript_exporter.registration", f"{_ONNX}.registration"),
        "registry",
        onnx_legacy.attach,
    ),
    _Seam(
        "ONNX export with dynamo=True, below opset 19 or under force_decomposition()",
        "onnxscript",
        (f"{_ONNX}.exporter._fx_passes",),
        "decompose_with_registry",
        onnx_default.attach,
    ),
    _Seam(
        "deformable layers inside Torch-TensorRT engines",
        "torch_tensorrt",
        ("torch_tensorrt.dynamo.lowering",),
        "TORCH_TRT_DECOMPOSITIONS",
        tensorrt.attach,
    ),
)

_lock = Lock()
_attached = ExitStack()
_users = 0  # the patch, and each force_decomposition() block
_failures: dict[str, str] = {}


def install(undo: ExitStack) -> None:
    """The hooks stay until every caller's ``undo`` has closed."""
    global _users
    with _lock:
        _users += 1
        undo.callback(_release)
        if _users == 1:
            for seam in _SEAMS:
                for module in seam.modules:
                    _watch(seam, module)


def _watch(seam: _Seam, module: str) -> None:
    def attach() -> None:
        try:
            seam.attach(sys.modules[module], _attached)
        except Exception as error:
            _failures[seam.feature] = f"{type(error).__name__}: {error}"
            raise  # the import hook makes it a warning

    _attached.callback(when_imported(module, attach))


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users == 0:
            _failures.clear()
            _attached.close()


@contextmanager
def force_decomposition() -> Iterator[None]:
    """ONNX files exported in this block hold standard operators in place of ``DeformConv``.

    It serves both exporters at every opset, with or without ``patch()``.
    """
    with ExitStack() as undo:
        install(undo)
        with _lock:
            open_all_to_tracers(_attached)
        undo.callback(decomposition.forced.reset, decomposition.forced.set(True))
        yield


def lost_features() -> list[str]:
    """One line for each installed exporter that we cannot attach to."""
    lost = []
    for seam in _SEAMS:
        is_installed = sys.modules.get(seam.package) or find_spec(seam.package)
        if seam.feature in _failures:
            lost.append(f"{seam.feature}: {_failures[seam.feature]}")
        elif is_installed and not any(_has(m, seam.name) for m in seam.modules):
            lost.append(f"{seam.feature}: this version has no {seam.modules[0]}.{seam.name}")
    return lost


def _has(module: str, name: str) -> bool:
    """Reads the source of a module that is not loaded: importing Torch-TensorRT needs a GPU."""
    if module in sys.modules:
        return hasattr(sys.modules[module], name)
    package, *parts = module.split(".")
    spec = find_spec(package)
    for part in parts:
        spec = spec and PathFinder.find_spec(part, spec.submodule_search_locations or [])
    return bool(spec and spec.origin and name.encode() in Path(spec.origin).read_bytes())
