"""Hooks each exporter once it has loaded, for as long as anyone needs the hooks.

The package's docstring says what each hook is.
"""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deform_compat.export import decomposition
from deform_compat.export.exporters import EXPORTERS, Exporter
from deform_compat.export.foreign_functions import open_all_to_tracers
from deform_compat.process.import_hook import when_imported
from deform_compat.process.locks import Lock

_lock = Lock()
_users = 0  # The patch is one, and so is each force_decomposition() block.
_unhook = ExitStack()  # It closes when the last user has gone.
_failures: dict[str, str] = {}  # The error of each hook that failed, by its exporter's feature.


def install(undo: ExitStack) -> None:
    """The hooks stay until every caller's ``undo`` has closed."""
    global _users
    with _lock:
        _users += 1
        undo.callback(_release)
        if _users == 1:
            for exporter in EXPORTERS:
                for module in exporter.modules:
                    _attach_when_imported(exporter, module)


def _attach_when_imported(exporter: Exporter, module: str) -> None:
    def attach() -> None:
        try:
            exporter.attach(sys.modules[module], _unhook)
        except Exception as error:
            _failures[exporter.feature] = f"{type(error).__name__}: {error}"
            raise  # The import hook turns it into a warning.

    stop_waiting = when_imported(module, attach)
    _unhook.callback(stop_waiting)


def _release() -> None:
    global _users
    with _lock:
        _users -= 1
        if _users == 0:
            _failures.clear()
            _unhook.close()


@contextmanager
def force_decomposition() -> Iterator[None]:
    """Makes ``torch.onnx.export`` write standard operators in place of ``DeformConv``.

    Use it for a runtime that lacks that node, or gets it wrong. It serves both exporters from
    opset 11, in the calling thread, with or without ``patch()``. The file keeps the shapes of its
    inputs and outputs. In a layer's ``[N, C, H, W]``, all but ``C`` may be dynamic.
    ``torch.export`` and ``torch.jit.trace`` still record torchvision's operator.

    Import the model before the block begins, if it has an autograd function around an extension,
    as mmcv and InternImage do.

    Returns:
        A context manager, which gives nothing to ``as``. Blocks may nest.

    Raises:
        RuntimeError: from an export with ``dynamo=False`` in the block, if the opset is below 11,
            or if a layer's channels, stride, padding or dilation are not constant.

    Example:
        The last steps need the packages ``onnx`` and ``onnxscript``, and write a file.

        >>> import torch, torchvision, deform_compat
        >>> layer = torchvision.ops.DeformConv2d(4, 6, kernel_size=3, padding=1).eval()
        >>> inputs = (torch.rand(1, 4, 8, 8), torch.rand(1, 18, 8, 8))
        >>> def export(path):
        ...     with deform_compat.export.force_decomposition():
        ...         torch.onnx.export(layer, inputs, path, opset_version=19, verbose=False)
        >>> export("layer.onnx")  # doctest: +SKIP
        >>> import onnx  # doctest: +SKIP
        >>> nodes = onnx.load("layer.onnx").graph.node  # doctest: +SKIP
        >>> any(node.op_type == "DeformConv" for node in nodes)  # doctest: +SKIP
        False
    """
    with ExitStack() as undo:
        install(undo)
        with _lock:
            open_all_to_tracers(_unhook)
        with decomposition.forcing():
            yield


def lost_features() -> list[str]:
    """One line for each installed exporter that we cannot hook. It imports none of them."""
    lost = []
    for exporter in EXPORTERS:
        if exporter.feature in _failures:
            lost.append(f"{exporter.feature}: {_failures[exporter.feature]}")
        elif exporter.is_installed() and not exporter.has_hooked_name():
            missing = f"{exporter.modules[0]}.{exporter.hooked_name}"
            lost.append(f"{exporter.feature}: this version has no {missing}")
    return lost
