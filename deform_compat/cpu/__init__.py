"""The CPU kernel: C++ inner loops in kernel/, planned and called from Python.

Read kernel/README.h first. It maps the files, defines the words that both languages use, such as
job, stage, run, tile, chunk and round, and draws the layouts.

onnxruntime/ builds the same kernel into a library for ONNX Runtime.
"""
