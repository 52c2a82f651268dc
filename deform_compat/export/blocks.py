"""The two ``with`` blocks that change what an export writes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from deform_compat.dispatch import export_choices
from deform_compat.export import hooks


@contextmanager
def force_decomposition() -> Iterator[None]:
    """Makes an export write standard operators in place of each deformable one.

    An ONNX file then has no ``DeformConv`` node, with either exporter from opset 11. A program
    from ``torch.export`` or ``torch.jit.trace`` has no operator of torchvision's, so it loads
    without that package. Only a scripted part of the model keeps that operator there.

    It acts in the calling thread, with or without ``patch()``. The graph keeps the shapes of its
    inputs and outputs. In a layer's ``[N, C, H, W]``, all but ``C`` may be dynamic.

    Import the model before the block begins, if it has an autograd function around an extension,
    as mmcv and InternImage do.

    Returns:
        A context manager, which gives nothing to ``as``. Blocks may nest.

    Raises:
        RuntimeError: from an export with ``dynamo=False`` in the block, if the opset is below 11,
            or if a layer's channels, stride, padding or dilation are not constant.

    Examples:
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
        hooks.install_for_block(hooks.FOR_DECOMPOSITION, undo)
        with export_choices.choosing(export_choices.forced):
            yield


@contextmanager
def as_functions() -> Iterator[None]:
    """Makes ``torch.onnx.export`` write attention and aggregation as ONNX functions.

    Each function's body is the decomposition, so the file runs in any ONNX Runtime. A session that
    has registered ``onnxruntime_library()`` runs our CPU kernel in its place. Convolutions are
    written as they are without this block. OpenVINO cannot read the file.

    It acts in the calling thread, with or without ``patch()``. It reaches supplied extensions, and
    under ``fast`` a project's own copy of attention. Import the model before the block begins, and
    export the model itself, since an ExportedProgram holds the decomposition already.

    Returns:
        A context manager, which gives nothing to ``as``. Blocks may nest.

    Raises:
        RuntimeError: from an export in the block, if the opset is below 15 with ``dynamo=False``
            or below 18 with ``dynamo=True``, or if a layer's channels or heads are dynamic.

    Examples:
        The export needs the packages ``onnx`` and ``onnxscript``, and writes a file.

        >>> import torch, deform_compat
        >>> class Layer(torch.nn.Module):
        ...     def forward(self, value, locations, weights):
        ...         return deform_compat.deform_attention(value, [(4, 4)], locations, weights)
        >>> samples = (1, 5, 2, 1, 3)
        >>> inputs = (torch.rand(1, 16, 2, 8), torch.rand(*samples, 2), torch.rand(samples))
        >>> with deform_compat.export.as_functions():  # doctest: +SKIP
        ...     program = torch.onnx.export(Layer().eval(), inputs, "layer.onnx", verbose=False)
        >>> [function.name for function in program.model_proto.functions]  # doctest: +SKIP
        ['DeformAttention_0']
    """
    with ExitStack() as undo:
        hooks.install_for_block(hooks.FOR_FUNCTIONS, undo)
        with export_choices.choosing(export_choices.functions):
            yield
