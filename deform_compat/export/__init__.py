"""Deformable models as standard operators, for runtimes that know nothing of them.

``lower`` rewrites a graph that you hand to it, and hooks nothing. The exporters need no call of
ours, because ``patch()`` and the ``with`` blocks of blocks.py hook them as follows.

When
    The first patch or block installs the hooks, and the last one to end undoes them (hooks.py). We
    import no exporter. One that is loaded is hooked at once, and any other right after the program
    imports it. If a hook fails, the user gets a warning, and ``deform-compat info`` names what is
    lost. exporters.py lists the private names that the hooks depend on.

``torch.onnx.export(dynamo=False)``, in onnx_legacy.py
    Hook: its registry gets a symbolic function for each deformable operator. A symbolic of the
    user's wins over ours.
    Undo: each becomes a symbolic that raises the exporter's own error for an unknown operator.

``torch.onnx.export(dynamo=True)``, in onnx_default.py
    Hook: its step ``decompose_with_registry`` is wrapped, to apply our decompositions first.
    Undo: the step is put back. If someone has wrapped it since, ours stays but does nothing.

Torch-TensorRT, in tensorrt.py
    Hook: its table of decompositions gets ours, for each operator that has none there.
    Undo: the entries that are still ours are deleted.

``torch.jit.trace`` and the ONNX exporter that is built on it, in foreign_functions.py
    Hook: a project's autograd function around one of our extensions gets an ``apply`` that lets
    the tracer see inside. Under ``extensions``, rebinding/ does this to each function that it
    finds. A block does it to those that exist when it begins.
    Undo: that ``apply`` is deleted, and each module that had a name for it gets the original back.

Only inside ``force_decomposition()``, in torchvision_calls.py
    Hook: torch's object for torchvision's operator gets a class that decomposes it for a tracer.
    Undo: it gets its own class back.

Only inside ``as_functions()``, in functions/
    Hook: the last step of each ONNX exporter is wrapped, to add our functions to the file.
    Undo: the step is put back.

``torch.export`` and ``torch.fx`` are not hooked. dispatch/path.py decides what their graphs hold.
"""

from deform_compat.cpu.onnxruntime import onnxruntime_library
from deform_compat.export.blocks import as_functions, force_decomposition
from deform_compat.export.lowering import lower

__all__ = ["as_functions", "force_decomposition", "lower", "onnxruntime_library"]

# help() names a function by its module, so give it the public one.
as_functions.__module__ = __name__
force_decomposition.__module__ = __name__
lower.__module__ = __name__
onnxruntime_library.__module__ = __name__
