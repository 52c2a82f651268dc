"""``as_functions()``: attention and aggregation as functions in an ONNX file.

Each layer becomes one node in the domain ``deform_compat``, and the file holds a function of the
same name whose body is the decomposition. A stock runtime runs that body. A session that has our
library (cpu/onnxruntime/) runs our kernel, which reads the layer from the node's attributes.

    nodes.py     Each node's name and attributes. The library depends on both.
    bodies.py    Makes a function's body, by a small export of its own.
    legacy.py    Writes the nodes and the functions with ``dynamo=False``.
    default.py   Writes them with ``dynamo=True``.

Optimisers inline any function that they see, so ours are added when the exporter has finished.
"""
