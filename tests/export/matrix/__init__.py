"""Every operator and supplied layer, against every way to export.

``layers.py``       the rows: each layer, with each optional argument present and absent
``project.py``      stand-ins for projects' own autograd functions, which some of the rows call
``ways.py``         the columns: each way to export a model, and to run what comes out
``test_matrix.py``  crosses them

A new operator, layer or exporter needs one more row or column here.
"""
