"""The CPU kernel as a library of ONNX Runtime operators. It needs neither Python nor torch.

The library runs the nodes that ``as_functions()`` writes, which export/functions/nodes.py defines.

    api.h            The part of ONNX Runtime's C interface that we use.
    node.h           Reads a node's attributes and tensors.
    attention.h      Checks an attention node, and makes the kernel's job for it.
    aggregate.h      The same for an aggregation.
    sums.cpp         Runs a job on the runtime's threads. It is compiled for each instruction set.
    processor.h      Picks one of those.
    operators.cpp    Registers the operators. Start here.
"""

from pathlib import Path

from deform_compat.cpu import builds


def onnxruntime_library() -> str:
    """Gives the path of the library that runs our CPU kernel inside ONNX Runtime.

    A session that has registered it runs our kernel for the nodes that ``as_functions()`` wrote.
    The library needs ONNX Runtime 1.17 or later, and neither Python nor torch. So you may copy the
    one file to a program in C++ on the same kind of system.

    Returns:
        The path to pass to ``SessionOptions.register_custom_ops_library``.

    Raises:
        FileNotFoundError: if this package was installed without its CPU kernel.

    Examples:
        >>> import deform_compat
        >>> library = deform_compat.export.onnxruntime_library()
        >>> import onnxruntime  # doctest: +SKIP
        >>> options = onnxruntime.SessionOptions()  # doctest: +SKIP
        >>> options.register_custom_ops_library(library)  # doctest: +SKIP
        >>> session = onnxruntime.InferenceSession("model.onnx", options)  # doctest: +SKIP
    """
    path = Path(builds.__file__).with_name(builds.file_name(builds.ONNXRUNTIME))
    if not path.is_file():
        raise FileNotFoundError(
            f"{path.name} was not built when deform_compat was installed. Reinstall with `pip "
            f"install -v` to see the compiler's errors. The ONNX file runs without it too."
        )
    return str(path)
